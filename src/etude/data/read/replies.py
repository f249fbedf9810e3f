"""The layouts of rows that hold the replies to train on: whole texts, pairs, and labelled ones."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import takewhile
from typing import Any, Literal

from etude.data.images.placing import refuse_marks
from etude.data.leniency import excused, refuse
from etude.data.read.layouts import Reading, RowLayout, as_text, column_of, lookup, present, skipped
from etude.data.read.messages import (
    continued,
    decoded,
    gist,
    holds_messages,
    question_end,
    role_of,
    says_nothing,
)
from etude.episode import Message, Task
from etude.errors import InputError

Replies = Literal["one", "one or whole", "pairs", "labelled"]

_SIDES = ("chosen", "rejected")
# The columns that may hold a pair. The last three are ms-swift's.
_PAIRS = (
    _SIDES,
    ("chosen_response", "rejected_response"),
    ("response", "rejected_response"),
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
)
_LABELS = {
    True: "true 1 yes good up desirable 👍 pos positive correct chosen",
    False: "false 0 -1 no bad down undesirable 👎 neg negative incorrect rejected",
}
# Names of columns that cannot hold a prompt, and of those that surely do.
_ABOUT_THE_ROW = re.compile(
    r"(.*[\W_])?(u?u?id|idx|index|hash|source|origin|dataset|split|subset|category|lang(uage)?"
    r"|model|score|rating|margin|label|date|time|timestamp|license)"
)
_ASKING = re.compile(r"query|(user[\W_]?)?input|human|sys(tem)?([\W_]?(prompt|message))?|tools")


class WholeTextLayout(RowLayout):
    """A row that has a `text` and no prompt is trained on whole."""

    weighs = True

    @property
    def known_columns(self) -> set[str]:
        return super().known_columns | {"text"}

    def _tasks(self, reading: Reading) -> list[Task]:
        name = self.columns.get("text", "text")
        if "text" in self.columns:
            self._find(reading.row, "text")  # which refuses a column that the row lacks
        elif (
            "prompt" in self.columns
            or self._find(reading.row, "prompt")[1] is not None
            or self._find(reading.row, "completion")[1] is not None  # so the text is a question
        ):
            return super()._tasks(reading)
        if not present(text := lookup(reading.row, name)):
            return [] if "text" in self.columns else super()._tasks(reading)
        if holds_messages(text):
            raise InputError(f"'{name}' holds a conversation. Name the column 'messages'.")
        reading.take(name)
        for key, value in reading.row.items() if "text" not in self.columns else ():
            if _ASKING.fullmatch(column_of(key)) and present(value):
                refuse(
                    f"'{name}' would be trained on as a whole text, without '{key}'. Name the "
                    "prompt and the reply with data.columns.prompt and data.columns.completion, "
                    f"or set data.columns.text={name} to leave it out."
                )
        task = _whole(self, reading, "", as_text(text, name))
        marks = self._marks(reading, besides="label")  # which is a text's class
        if min(marks.values(), default=1) <= 0 and not excused(
            "a whole text is marked as not to be trained on."
        ):
            return skipped(reading, marks)
        return [replace(task, weight=self._weight(reading, marks, {}))]


def _whole(layout: RowLayout, reading: Reading, start: str, rest: str) -> Task:
    if layout.system or layout.tools:
        raise InputError(
            "the row is a whole text, which has no place for data.system or data.tools. Remove "
            "that, or give the row a 'prompt'."
        )
    if (gallery := layout._gallery(reading)) and gallery.images:
        raise InputError(
            "the row has an image, which only a prompt can hold. Add a 'prompt', such as "
            "'Describe it.', with the text as its reply."
        )
    refuse_marks([start + rest] if gallery else [])
    source = reading.take("data_source")
    return Task(
        start,
        reply={"role": "assistant", "content": rest},
        columns=reading.row,
        origin=reading.origin,
        source=str(source) if present(source) else None,
        whole=True,
    )


class PairLayout(RowLayout):
    """A row is one task, with the better reply, whose `rejected` has the worse."""

    @property
    def known_columns(self) -> set[str]:
        return super().known_columns | {*_SIDES, "chosen_response", "rejected_response"}

    def _column(self, reading: Reading, part: str, usual: str) -> str | None:
        if part in self.columns:
            return self._find(reading.row, part)[0]
        return next((key for key in reading.row if column_of(key) == usual), None)

    def _pair(self, reading: Reading) -> list[str]:
        """The columns of the two sides, if the row has both."""
        for usual in _PAIRS:
            found = (self._column(reading, *each) for each in zip(_SIDES, usual, strict=True))
            if len(names := [*filter(None, found)]) == 2:
                return names
        return []

    def _tasks(self, reading: Reading) -> list[Task]:
        if not (names := self._pair(reading)):
            raise InputError(
                "the row has no 'chosen' and 'rejected' to compare. Its columns are "
                f"{', '.join(map(repr, [*reading.row][:20]))}. Name them so, or set "
                "data.columns.chosen and data.columns.rejected. For dpo to sample its own pairs, "
                "set rewards."
            )
        sides = [_side(reading.take(name)) for name in names]
        if not all(map(present, sides)):
            reading.counts["half pairs"] += 1
            return []
        in_sides = self.columns.get("prompt") in names
        asks = self._has_column(reading.row, "prompt") or {"input", "system"} & reading.row.keys()
        if (in_sides or not asks) and not any(map(holds_messages, sides)):
            texts = [*map(as_text, sides, names)]
            if not in_sides:
                self._refuse_other_text(reading, texts, names[0])
            return self._whole_texts(reading, *texts)
        if whole := next(filter(_has_prompt, sides), None):  # the other may be only its last reply
            start = decoded(whole)[: question_end(decoded(whole))]
            sides = [s if _has_prompt(s) else start + _as_reply(s, names) for s in sides]
        own = [self._turns(reading, side, names) for side in sides]
        said = [_conversation(turns[-1]) if turns else [] for turns in own]
        if said[0] == said[1] or not all(said):
            reading.counts["ties" if all(said) else "half pairs"] += 1
            return []
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(*said, strict=False))])
        own = [[turn for turn in turns if len(turn.messages) >= shared] for turns in own]
        if not all(turns and len(turns[0].messages) == shared for turns in own):
            raise InputError(
                f"'{names[0]}' and '{names[1]}' must be the same up to a reply of the assistant's, "
                f"but their message {shared + 1} is not one in both."
            )
        if any(says_nothing(turn.reply or {}) for turns in own for turn in turns):
            reading.counts["half pairs"] += 1
            return []
        chosen, rejected = map(_as_one, own)
        return [replace(chosen, rejected=rejected)]

    def _turns(self, reading: Reading, side: Any, names: list[str]) -> list[Task]:
        """A task for each assistant turn, as if the row had only this side."""
        columns = {part: name for part, name in self.columns.items() if part != "completion"}
        part, name = "completion", "completion"
        column, prompt = self._find(reading.row, "prompt")
        if _has_prompt(side):
            part, name = "prompt", "messages"
            if prompt is not None and column not in names:
                side = _after_prompt(reading.take(column), decoded(side), column, names[0])
        elif holds_messages(prompt) and role_of(decoded(prompt)[-1]) == "assistant":
            raise InputError(
                f"'{column}' ends with a reply, so '{names[0]}' has nothing to answer. Name the "
                "prompt's column with data.columns.prompt."
            )
        elif prompt is None:
            self._prompt_is_missing(reading.row)
        elif not holds_messages(side):
            as_text(side, " or ".join(names))
        return self._plain(reading, {name: side}, columns | {part: name}, names)

    def _plain(
        self,
        reading: Reading,
        changed: Mapping[str, Any],
        columns: Mapping[Any, str],
        left_out: list[str],
        *,
        last_reply: bool = False,
    ) -> list[Task]:
        """As SFT would read the row with those changes."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        layout = replace(RowLayout(**own), columns=columns, every_turn=True, last_reply=last_reply)
        gone = {"label", *(name.lower() for name in left_out)}  # SFT skips a bad reply
        row = {key: value for key, value in reading.row.items() if key.lower() not in gone}
        inner = Reading(reading.origin, row | dict(changed))
        tasks = layout._tasks(inner)
        reading.used |= inner.used - changed.keys()
        reading.counts |= inner.counts
        reading.marks = inner.marks
        return [replace(task, columns=reading.row) for task in tasks]

    def _refuse_other_text(self, reading: Reading, sides: list[str], chosen: str) -> None:
        """Any text that the sides do not hold may be their prompt."""
        read = {*reading.used, *map(column_of, self.withheld)}
        for key, value in reading.row.items():
            name, text = column_of(key), value.strip() if isinstance(value, str) else ""
            other = holds_messages(value) or not all(text in side for side in sides)
            number = re.fullmatch(r"[-+\d.,eE]+", text)
            if other and not (name in read or number or _ABOUT_THE_ROW.fullmatch(name)):
                refuse(
                    f"the row has no 'prompt', and nothing reads '{key}'. If that is the prompt, "
                    f"set data.columns.prompt={key}. If each side is a whole text with its own "
                    f"prompt, set data.columns.prompt={chosen}."
                )

    def _whole_texts(self, reading: Reading, chosen: str, rejected: str) -> list[Task]:
        """The prompt is the words that both start with."""
        if chosen == rejected:
            reading.counts["ties"] += 1
            return []
        reading.counts["whole pairs"] += 1
        start = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        # Without its last word, which may go on, and the space that tokenizers join to that.
        start = re.sub(r"\s+\S*\Z", "", start) if re.search(r"\s", start) else start[:-1]
        better, worse = (_whole(self, reading, start, x[len(start) :]) for x in (chosen, rejected))
        return [replace(better, rejected=worse)]


def _side(value: Any) -> Any:
    """One message may stand without a list."""
    message = decoded(value)
    alone = isinstance(message, Mapping) and {"role", "from"} & message.keys()
    return [message] if alone else value


def _has_prompt(side: Any) -> bool:
    return holds_messages(side) and role_of(decoded(side)[0]) != "assistant"


def _as_reply(side: Any, names: list[str]) -> Any:
    if holds_messages(side):
        return decoded(side)
    return [{"role": "assistant", "content": as_text(side, " or ".join(names))}]


def _after_prompt(prompt: Any, side: list[Message], column: str, chosen: str) -> list[Message]:
    """A side that starts before its reply, with whatever of the prompt it does not repeat."""
    if holds_messages(prompt):
        whole = continued(decoded(prompt), side)
    else:
        text = " ".join(as_text(prompt, column).split())
        whole = side if any(text in gist(turn)[1] for turn in side) else None
    if not whole:
        refuse(
            f"the sides have a prompt of their own, which is not that in '{column}'. To use "
            f"theirs, set data.columns.prompt={chosen}."
        )
    return whole or side


def _as_one(turns: list[Task]) -> Task:
    return replace(turns[-1], earlier=(*turns[:-1],))


def _conversation(task: Task) -> list[Message]:
    return [*task.messages, task.reply or {}]


class LabelledLayout(PairLayout):
    """A reply and whether it is good. A pair stands for a good one and a bad one."""

    @property
    def known_columns(self) -> set[str]:
        return super().known_columns | {"label"}

    def _tasks(self, reading: Reading) -> list[Task]:
        if not (name := self._column(reading, "label", "label")):
            if self._pair(reading):
                return super()._tasks(reading)
            raise InputError(
                "the row has no 'label' to say whether its reply is good. Give it true or false, "
                "or set data.columns.label."
            )
        if not present(given := reading.take(name)):
            reading.counts["no label"] += 1
            return []
        word = as_text(given, name).strip().lower().removesuffix(".0")
        label = next((label for label, words in _LABELS.items() if word in words.split()), None)
        if label is None:
            raise InputError(
                f"'{name}' must be true or false, 1 or 0, or good or bad, not {given!r:.40}."
            )
        turns = self._plain(reading, {}, self.columns, [name], last_reply=True)
        return [_as_one([replace(turn, label=label) for turn in turns])] if turns else []


LAYOUTS: dict[Replies | None, type[RowLayout]] = {
    None: RowLayout,
    "one": RowLayout,
    "one or whole": WholeTextLayout,
    "pairs": PairLayout,
    "labelled": LabelledLayout,
}
# The parts of `data.columns` that only some of them read.
PARTS: dict[str, tuple[Replies | None, ...]] = {
    "completion": (None, "one", "one or whole", "labelled"),
    "text": ("one or whole",),
    "chosen": ("pairs", "labelled"),
    "rejected": ("pairs", "labelled"),
    "label": ("labelled",),
}
