"""The layouts of rows that hold the replies to train on: whole texts, pairs, and labelled ones."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import takewhile
from typing import Any, Literal

from etude.data.read.layouts import Reading, RowLayout, as_text, column_of, lookup, present
from etude.data.read.messages import decoded, holds_messages, read_messages, says_nothing
from etude.episode import Message, Task
from etude.errors import InputError

Replies = Literal["one", "one or whole", "pairs", "labelled"]

_SIDES = ("chosen", "rejected")
_LABELS = {
    True: ("true", "1", "yes", "good", "up", "desirable", "👍"),
    False: ("false", "0", "-1", "no", "bad", "down", "undesirable", "👎"),
}


class WholeTextLayout(RowLayout):
    """A row that has a `text` and no prompt is trained on whole."""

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
        return [_whole(self, reading, "", as_text(text, name))]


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
        return super().known_columns | {*_SIDES}

    def _column(self, reading: Reading, part: str) -> str | None:
        if part in self.columns:
            return self._find(reading.row, part)[0]
        return next((key for key in reading.row if column_of(key) == part), None)

    def _tasks(self, reading: Reading) -> list[Task]:
        names = [*filter(None, (self._column(reading, part) for part in _SIDES))]
        if len(names) < 2:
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
        asks = self._has_column(reading.row, "prompt") or {"input", "system"} & reading.row.keys()
        if not (asks or any(map(holds_messages, sides))):
            return self._whole_texts(reading, *map(as_text, sides, names))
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
        chosen, rejected = (replace(turns[-1], earlier=(*turns[:-1],)) for turns in own)
        return [replace(chosen, rejected=rejected)]

    def _turns(self, reading: Reading, side: Any, names: list[str]) -> list[Task]:
        """A task for each assistant turn, as if the row had only this side."""
        columns = {part: name for part, name in self.columns.items() if part != "completion"}
        part, name = "completion", "completion"
        column, prompt = self._find(reading.row, "prompt")
        roles = [*map(_role, decoded(prompt))] if holds_messages(prompt) else ["user"]
        if holds_messages(side) and (first := _role(decoded(side)[0])) != "assistant":
            part, name = "prompt", "messages"  # it has its own prompt
            if roles[0] == first:
                reading.take(column)
        elif roles[-1] == "assistant":
            raise InputError(
                f"'{column}' ends with a reply, so '{names[0]}' has nothing to answer. Name the "
                "prompt's column with data.columns.prompt."
            )
        elif prompt is None:
            self._prompt_is_missing(reading.row)
        elif not holds_messages(side):
            as_text(side, " or ".join(names))
        return self._plain(reading, {name: side}, columns | {part: name}, names, every_turn=True)

    def _plain(
        self,
        reading: Reading,
        changed: Mapping[str, Any],
        columns: Mapping[Any, str],
        left_out: list[str],
        *,
        every_turn: bool,
    ) -> list[Task]:
        """As SFT would read the row with those changes."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        layout = replace(RowLayout(**own), columns=columns, every_turn=every_turn)
        gone = {"label", *(name.lower() for name in left_out)}  # SFT skips a bad reply
        row = {key: value for key, value in reading.row.items() if key.lower() not in gone}
        inner = Reading(reading.origin, row | dict(changed))
        tasks = layout._tasks(inner)
        reading.used |= inner.used - changed.keys()
        reading.counts |= inner.counts
        reading.marks = inner.marks
        return [replace(task, columns=reading.row) for task in tasks]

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


def _role(message: Message) -> str:
    named = {key: value for key, value in message.items() if key in ("role", "from")}
    return str(read_messages([named | {"content": ""}])[0]["role"])


def _conversation(task: Task) -> list[Message]:
    return [*task.messages, task.reply or {}]


class LabelledLayout(PairLayout):
    """A reply and whether it is good. A pair stands for a good one and a bad one."""

    @property
    def known_columns(self) -> set[str]:
        return super().known_columns | {"label"}

    def _tasks(self, reading: Reading) -> list[Task]:
        if not (name := self._column(reading, "label")):
            if all(self._column(reading, part) for part in _SIDES):
                return super()._tasks(reading)
            raise InputError(
                "the row has no 'label' to say whether its reply is good. Give it true or false, "
                "or set data.columns.label."
            )
        if not present(given := reading.take(name)):
            reading.counts["no label"] += 1
            return []
        word = as_text(given, name).strip().lower().removesuffix(".0")
        label = next((label for label, words in _LABELS.items() if word in words), None)
        if label is None:
            raise InputError(f"'{name}' must be true or false, or 1 or 0, not {given!r:.40}.")
        tasks = self._plain(reading, {}, self.columns, [name], every_turn=False)
        return [replace(task, label=label) for task in tasks]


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
