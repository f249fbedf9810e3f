"""From a row, in any of the usual layouts, to its Tasks."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any, ClassVar, NoReturn

from etude.config.tables import ImageSettings
from etude.data.chat.replies import boxed_answer, hashed_answer, split_thinking
from etude.data.images.placing import Gallery, holds_image
from etude.data.leniency import excused, refuse
from etude.data.read import code_prompts
from etude.data.read.masks import VERDICTS, is_masked, row_weights, weights
from etude.data.read.messages import (
    content_kinds,
    continued,
    decoded,
    holds_messages,
    in_python_notation,
    is_conversation,
    question_end,
    read_history,
    read_messages,
    read_tools,
    says_nothing,
    within_depth,
)
from etude.episode import Message, Task
from etude.errors import InputError, did_you_mean

ANY_COLUMN = "*"  # among the columns that a reward or a method reads: it may read any
_SCALAR = str | Real | Decimal

# For each part of a task, the columns that may hold it, best first.
_COLUMNS = {
    "prompt": (
        *("messages", "conversations", "prompt", "question", "problem", "instruction"),
        "question_content",
    ),
    "completion": ("completion", "solution", "output", "response", "answer", "final_answer"),
    "answer": ("reward_model.ground_truth", "final_answer", "answer", "ground_truth", "solution"),
    "system": ("system",),
    "tools": ("tools",),
}
_KNOWN = {name for names in _COLUMNS.values() for name in names} | {
    "input",
    "reasoning_content",
    "reward_model",
    "data_source",
    "extra_info",
}
# Those of programming problems. They keep their case, as other data has columns of these names.
_CODE = {"test_list", "input_output", "public_test_cases", "canonical_solution"}
_IMAGES = ("images", "image")  # likewise
_SYSTEM = re.compile(r"sys(tem)?[ _-]?(prompt|message|msg|instructions?|content|text)")
_CONTEXT = re.compile(r"(context|passage|document|paragraph|article|story)s?|input")
_UNHEARD = {"video": "<video>", "videos": "<video>", "audio": "<audio>", "audios": "<audio>"}
_IN_A_TABLE = re.compile(r"\.(csv|tsv|xlsx)(\.\w+)?, ", re.IGNORECASE)  # of a row's origin


@dataclass
class Reading:
    """One row: its tasks, and what became of the rest of it."""

    origin: str
    row: dict[str, Any]
    tasks: list[Task] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # columns, as `column_of` spells them
    counts: Counter[str] = field(default_factory=Counter)  # by the kinds that `Survey` words
    marks: list[str] = field(default_factory=list)  # the columns that say to skip it
    # Whether to skip it, and not refuse it, if it does not suit the model. Stored runs have trained
    # on such rows without the part that may be at fault, and must still resume.
    optional: bool = False
    gallery: Gallery | None = None  # if the model can see
    image_column: str = ""

    def take(self, name: str) -> Any:
        self.used.add(column_of(name))
        return lookup(self.row, name)


@dataclass(frozen=True)
class RowLayout:
    columns: Mapping[Any, str] = field(default_factory=dict)  # the user's mapping
    system: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    every_turn: bool = False
    needs_reply: bool = False  # so a conversation that ends awaiting one counts up to its last
    withheld: Collection[str] = ()  # columns that the method reads, such as a teacher's hint
    needs_prompt: bool = True  # not where an environment may make it
    images: ImageSettings | None = None  # if the model can see
    ignored: Collection[str] = ()  # columns and messages' fields, as `column_of` spells them
    read_elsewhere: Collection[str] = ()  # the columns that others name
    # Whether to refuse an image, or a question's text, in a column that nothing reads.
    guards_images: bool = False
    guards_context: bool = False
    last_reply: bool = False  # every turn of the row's last reply, and none before it
    weighs: ClassVar[bool] = False  # whether the loss heeds `Task.weight`

    @property
    def known_columns(self) -> set[str]:
        return (
            _KNOWN | _CODE | {"tests", *_IMAGES} | {name.lower() for name in self.columns.values()}
        )

    def tasks(self, origin: str, row: Any) -> list[Task]:
        """One task, or one for each assistant turn. None for a row that is empty or masked."""
        return self.read(origin, row).tasks

    def read(self, origin: str, row: Any) -> Reading:
        try:
            row = _tidy(row)
            reading = Reading(origin, self._heeded(row))
            if any(map(present, reading.row.values())):
                reading.row = self._with_tests(reading.row)
                reading.tasks = self._tasks(reading)
            if reading.tasks:
                self._refuse_unseen(reading, {*self.read_elsewhere, *reading.used})
            if self.ignored:  # rewards still get them
                reading.tasks = [replace(task, columns=row | reading.row) for task in reading.tasks]
            return reading
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error

    def _heeded(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not self.ignored:
            return fields
        return {k: v for k, v in fields.items() if column_of(str(k)) not in self.ignored}

    def _refuse_unseen(self, reading: Reading, read: set[str]) -> None:
        task = reading.tasks[-1]
        for key, value in reading.row.items():
            if (name := column_of(key)) in read or not present(value):
                continue
            if self.guards_context and _CONTEXT.fullmatch(name) and not _shows(task, value):
                refuse(
                    f"nothing reads '{key}', so the model would get the question without it. If it "
                    f"belongs in the prompt, set data.columns.context={key}. If not, set "
                    f"data.ignore={key}."
                )
            if not self.guards_images:
                continue
            if name in _UNHEARD and any(_UNHEARD[name] in m["content"] for m in task.messages):
                refuse(f"the prompt needs '{key}', and etude reads no video or sound.")
            if not task.images and holds_image(name, value, by_name=not self.images):
                fix = "Use an image-text model with its processor files and its chat template"
                refuse(
                    f"the model would not see the image in '{key}'. "
                    f"{f'Set data.columns.images={key}' if self.images else fix}, or set "
                    "data.images=false to leave images out."
                )

    def graded(self, origin: str, row: Any) -> tuple[Task, str]:
        """A saved sample: its task, whose prompt may be missing, and its completion."""
        try:
            row = self._with_tests(_tidy(row))
            completion = lookup(row, self.columns.get("completion", "completion"))
            if completion is None:
                raise InputError(f"there is no 'completion' column among {_names(row)}.")
            if holds_messages(completion):
                completion = read_messages(decoded(completion))[-1]["content"]
            reading = Reading(origin, row)
            prompt, (answer, aliases) = self._prompt(reading) or "", self._answer(reading)
            task = Task(prompt, answer=answer, columns=row, origin=origin, aliases=aliases)
            return task, as_text(completion)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from error

    def _with_tests(self, row: dict[str, Any]) -> dict[str, Any]:
        """Mapped tests go by their usual names, under which the code reward looks for them."""
        mapped = [part for part in ("tests", "hidden_tests") if part in self.columns]
        return row | {part: self._find(row, part)[1] for part in mapped} if mapped else row

    def _find(self, row: dict[str, Any], part: str) -> tuple[str, Any]:
        """The column that holds a part, and its value; ("", None) if there is none."""
        if name := self.columns.get(part):
            if name.partition(".")[0].lower() not in {key.partition(".")[0].lower() for key in row}:
                advice = did_you_mean(name, row)
                raise InputError(f"data.columns.{part} is '{name}', which the row lacks. {advice}")
            return name, lookup(row, name) if present(lookup(row, name)) else None
        for name in _COLUMNS[part]:
            if present(value := lookup(row, name) if "." in name else row.get(name)):
                return name, value
            if part == "completion" and isinstance(value, str):
                return "", None  # an empty reply is a fault, and a bare answer is no stand-in
        if part == "prompt" and present(lookup(row, "test_list")):
            return "text", text if present(text := lookup(row, "text")) else None
        return "", None

    def _has_column(self, row: dict[str, Any], part: str) -> bool:
        """Even if it is empty."""
        return part in self.columns or not row.keys().isdisjoint(_COLUMNS[part])

    def _spare(self, row: dict[str, Any]) -> dict[str, Any]:
        """The columns that have no other purpose, by their names in lower case."""
        taken = {*map(column_of, (*self.columns.values(), *self.withheld))} | _KNOWN
        named = ((key.strip().lower(), value) for key, value in row.items())
        return {name: value for name, value in named if name not in taken and present(value)}

    def _messages(self, reading: Reading, value: Any) -> list[Message]:
        turns = within_depth(decoded(value)) if isinstance(value, str) else value
        turns = [*map(self._heeded, turns)]
        turns = [*map(reading.gallery.marked, turns)] if reading.gallery else turns
        reading.optional |= in_python_notation(value) or any(t.get("function_call") for t in turns)
        kinds = Counter(kind for turn in turns for kind in content_kinds(turn))
        reading.optional |= bool(kinds["thinking"] or kinds["nan"])
        messages = read_messages(turns)
        calls = (call for message in messages for call in message.get("tool_calls", ()))
        for arguments in (call["function"]["arguments"] for call in calls):
            if isinstance(arguments, Mapping) and None in arguments.values():
                reading.counts["null arguments"] += 1
        return messages

    def _prompt(self, reading: Reading) -> str | list[Message] | None:
        name, value = self._find(row := reading.row, "prompt")
        if value is None:
            return None
        reading.take(name)
        context = self._context(reading)
        if holds_messages(value):
            turns = self._messages(reading, value)
            for turn in [turn for turn in turns if turn["role"] == "user"][:1]:
                turn["content"] = context + turn["content"]
            return turns
        if name in ("messages", "conversations"):
            raise InputError(f"'{name}' must be a list of messages with a role and a content.")
        texts = [context + as_text(value, name)]
        if name == "instruction" and present(row.get("input")) and "input" not in reading.used:
            texts.append(as_text(reading.take("input"), "input"))
        elif _is_code(row):
            return code_prompts.posed(texts[0], name, reading.take)
        if name == "instruction" and isinstance(self._spare(row).get("context"), str | Real):
            texts.append(as_text(reading.take("context")))
            reading.optional = True
        return "\n\n".join(texts)

    def _context(self, reading: Reading) -> str:
        """What `data.columns.context` puts before the question."""
        if "context" not in self.columns:
            return ""
        value = reading.take(self._find(reading.row, "context")[0])
        return "".join(f"{text}\n\n" for text in _passages(value))

    def _answer(self, reading: Reading) -> tuple[str | None, tuple[str, ...]]:
        """The answer and, if it is a list, its items, or the text that spells it."""
        name, written = self._find(reading.row, "answer")
        # Only a table, whose cells are all text, has no other way to hold a list.
        value, in_table = written, _IN_A_TABLE.search(reading.origin)
        if isinstance(value, str) and value.startswith(('["', "['") if in_table else '["'):
            items = decoded(value)
            if isinstance(items, list) and all(isinstance(item, _SCALAR) for item in items):
                value = items
        if isinstance(value, list) and not is_conversation(value):
            reading.take(name)
            aliases = tuple(as_text(item, name) for item in value)
            return ", ".join(aliases), aliases if in_table or value is written else (written,)
        if in_table and re.fullmatch(r"-?\d+\.0", str(value)):
            reading.counts["point zero"] += 1
        if not isinstance(value, _SCALAR):
            return None, ()  # or a structure for the user's own reward to read
        reading.take(name)
        return _marked_answer(text := as_text(value)) or text.strip(), ()

    def _reply(self, reading: Reading, name: str, completion: Any) -> list[Message]:
        row = reading.row
        blank = any(isinstance(row.get(column), str) for column in _COLUMNS["completion"])
        if not name and not blank and _is_code(row):
            completion = code_prompts.solution(reading.take)
        if holds_messages(completion):
            reading.take(name)
            return self._messages(reading, completion)
        if completion is None or (name != "completion" and isinstance(completion, list | Mapping)):
            return []
        reading.take(name)
        reply = {"role": "assistant", "content": as_text(completion, name)}
        if present(thinking := reading.take("reasoning_content")):
            reply["reasoning_content"] = thinking
        return [reply]

    def _system(self, reading: Reading, spare: dict[str, Any], first: Message) -> str | None:
        name, value = self._find(reading.row, "system")
        for other in () if name else filter(_SYSTEM.fullmatch, spare):
            if isinstance(spare[other], str):
                name, value, reading.optional = other, spare[other], True
        if value is None:
            return self.system
        if first["role"] != "system" or first["content"] == value:  # a conversation's own wins
            reading.take(name)
        return as_text(value, "system")

    def _tools(self, reading: Reading, spare: dict[str, Any]) -> Sequence[Mapping[str, Any]] | None:
        name, value = self._find(reading.row, "tools")
        tools = read_tools(reading.take(name)) if present(value) else None
        if not tools and "functions" in spare:
            with suppress(InputError):  # the column may hold something else
                functions = read_tools(spare["functions"]) or []
                if all("function" in own for own in functions):
                    reading.take("functions")
                    reading.optional |= bool(functions)
                    tools = functions
        return tools or self.tools

    def _prompt_is_missing(self, row: dict[str, Any]) -> NoReturn:
        raise InputError(
            f"the row has no prompt, or an empty one. Its columns are {_names(row)}. "
            "Name one 'prompt', or set data.columns.prompt."
        )

    def _gallery(self, reading: Reading) -> Gallery | None:
        if not self.images:
            return None
        names = [self._find(reading.row, "images")[0]] if "images" in self.columns else _IMAGES
        name = next((name for name in names if present(lookup(reading.row, name))), None)
        given = name and decoded(reading.take(name))
        reading.image_column = next(
            (key for key in reading.row if column_of(key) == (name or "").lower()), ""
        )
        return Gallery(reading.origin, self.images, given)

    def _tasks(self, reading: Reading) -> list[Task]:
        reading.gallery = gallery = self._gallery(reading)
        row, prompt = reading.row, self._prompt(reading)
        if prompt is None and not self.needs_prompt:
            prompt = ""
        if prompt is None:
            self._prompt_is_missing(row)
        spare = self._spare(row)
        history = read_history(spare.get("history")) if isinstance(prompt, str) else None
        if history is not None:
            reading.take("history")
            reading.optional |= bool(history)
        turns = [*(history or ()), *Task(prompt).messages]
        prompt_only = self._find(row, "prompt")[0] == "prompt"  # as against a whole conversation
        completion = self._find(row, "completion")
        asked = None  # the number of messages before the reply, if that has a column of its own
        if turns[-1]["role"] != "assistant":
            if given := self._reply(reading, *completion):
                asked, turns = len(turns), _with_reply(turns, given, completion[0])
        elif prompt_only:
            raise InputError(
                "'prompt' ends with an assistant message, and etude cannot continue one. "
                "If that message is the whole reply, name the column 'messages'."
            )
        if gallery:
            turns = gallery.placed(turns)
            prompt = turns[0]["content"] if gallery.images and isinstance(prompt, str) else prompt
            if not gallery.images and {*map(column_of, row)} & {
                *_IMAGES,
                self.columns.get("images"),
            }:
                reading.counts["no image"] += 1

        ends = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        whole = self.needs_reply and (asked or not (prompt_only or history))
        if turns[-1]["role"] != "assistant" and not (ends and whole):
            ends.append(len(turns))  # a prompt that awaits its reply
        ends = [end for end in ends if any(turn["role"] != "system" for turn in turns[:end])]
        if ends and self.needs_reply and (prompt_only or self.last_reply):  # the rest is context
            start = asked or question_end(turns[: ends[-1]])
            ends = [end for end in ends if end >= start]
        if history and not self.needs_reply:
            ends = ends[-1:]  # the others have no answer to be scored by
        if not ends:
            raise InputError("the conversation has no user message to reply to.")

        system, tools = self._system(reading, spare, turns[0]), self._tools(reading, spare)
        (answer, aliases), source = self._answer(reading), reading.take("data_source")
        for part in self.columns.keys() & {"tests", "hidden_tests"}:
            if column_of(self.columns[part]) != part:  # it is read, or not, under its usual name
                reading.take(self.columns[part])
        marks = self._marks(reading, "label" * _is_class(spare, turns[-1])) if spare else {}
        if min(marks.values(), default=1) <= 0:
            return skipped(reading, marks)
        tasks = []
        for end in self._chosen(reading, turns, ends, answered=bool(answer)):
            reply = turns[end] if end < len(turns) and not is_masked(turns[end]) else None
            own_answer = answer if end == ends[-1] else None
            tasks.append(
                Task(
                    prompt if isinstance(prompt, str) and end == 1 and not history else turns[:end],
                    system=system,
                    tools=tools,
                    reply=reply,
                    answer=own_answer or (reply and _marked_answer(reply["content"])) or None,
                    columns=row,
                    origin=reading.origin,
                    source=str(source) if present(source) else None,
                    aliases=aliases if own_answer else (),
                    images=gallery.images if gallery else {},
                    image_column=reading.image_column,
                    weight=self._weight(reading, marks, reply or {}),
                )
            )
        return tasks

    @property
    def _imitates(self) -> bool:
        """A user's own method may learn from bad replies too, and read any mark itself."""
        return self.needs_reply and ANY_COLUMN not in self.withheld

    def _marks(self, reading: Reading, besides: str = "") -> dict[str, float]:
        """The columns that give the row a weight."""
        found = row_weights(self._spare(reading.row)) if self._imitates else {}
        found.pop(besides, None)
        reading.used |= found.keys()
        return found

    def _weight(self, reading: Reading, marks: dict[str, float], reply: Message) -> float:
        own = weights(reply) if self.needs_reply and len(reply) > 2 else {}
        given = [(key, w) for key, w in (*marks.items(), *own.items()) if w != 1]
        for key, weight in given:
            if self._imitates and not (self.weighs and math.isfinite(weight)):
                refuse(
                    f"'{key}' is {weight:g}, but a weight must be finite, and only SFT takes one "
                    f"other than 0 or 1. Change it, or set data.ignore={key}."
                )
        if not (given and self.weighs) or excused(f"'{given[0][0]}' counts as 1."):
            return 1.0
        reading.counts["weighted"] += 1
        return math.prod(weight for _, weight in given)

    def _chosen(
        self, reading: Reading, turns: list[Message], ends: list[int], *, answered: bool
    ) -> list[int]:
        """Of the places where a reply starts, those that become tasks."""
        counts, sft = reading.counts, self.needs_reply
        replies = {end: turns[end] if end < len(turns) else {} for end in ends}
        usable = []
        for end, reply in replies.items():
            # A method that samples needs no reply, where the row has an answer of its own.
            if is_masked(reply) and (sft or not answered or end != ends[-1]):
                counts["masked turns"] += 1
            elif sft and says_nothing(reply) and (len(reply) > 2 or end != ends[-1]):
                counts["empty turns"] += 1  # a row's last, if it is bare, is refused later
            else:
                usable.append(end)
        chosen = usable
        if not self.every_turn:
            chosen = [end for end in usable[-1:] if sft or end == ends[-1]]
            earlier = [replies[end] for end in usable if end not in chosen]
            calls = sum(len(reply.get("tool_calls", ())) for reply in earlier)
            if earlier and (sft or calls):
                counts.update({"earlier turns": len(earlier), "earlier calls": calls})
        for turn in turns if self._imitates else ():
            if len(turn) > 2 and turn["role"] != "assistant" and not is_masked(turn):
                for key in weights(turn):
                    refuse(
                        f"'{key}' marks the {turn['role']}'s message to be trained on, but only "
                        "the assistant's are. Remove it from that message, or set "
                        f"data.ignore={key} to pass over it in every message."
                    )
        return chosen


def _with_reply(turns: list[Message], reply: list[Message], column: str) -> list[Message]:
    if reply[0]["role"] in ("assistant", "tool"):
        return turns + reply
    if not (whole := continued(turns, reply)):
        refuse(
            f"'{column}' has a prompt of its own, which is not the row's. To use that one, set "
            f"data.columns.prompt={column}."
        )
    return whole or turns + reply


def _is_class(columns: Mapping[str, Any], reply: Message) -> bool:
    """Whether the `label` is no verdict on the reply, as when the reply ends by stating it."""
    word = str(columns.get("label")).strip().lower()
    if word not in VERDICTS:
        return False
    stated = re.findall(r"\w+|👎", reply["content"][-40:].lower())[-1:] == [word]
    before = word not in ("true", "false")  # as earlier releases judged
    return before if stated != before and excused(f"a row has the label {word}.") else stated


def skipped(reading: Reading, marks: dict[str, float]) -> list[Task]:
    reading.marks = [name for name, weight in marks.items() if weight <= 0]
    reading.counts["masked rows"] += 1
    return []


def _passages(value: Any) -> list[str]:
    """A cell's text, or that of each of its items. Records are written as JSON."""
    items = filter(present, value if isinstance(value, list) else [value])
    return [
        as_text(item).strip()
        if isinstance(item, _SCALAR)
        else json.dumps(item, ensure_ascii=False, default=str)
        for item in items
    ]


def _shows(task: Task, value: Any) -> bool:
    """Whether a question or its reply has a cell's text, or needs none, as a whole text does."""
    if task.whole or isinstance(value, Real) or (isinstance(value, dict) and not value):
        return True
    if is_conversation(value) and all("role" in turn for turn in value):
        value = [turn.get("content") for turn in value]
    said = " ".join(" ".join(m["content"] for m in (*task.messages, task.reply) if m).split())
    return all(" ".join(text.split()) in said for text in _passages(value))


def _tidy(row: Any) -> dict[str, Any]:
    """The row with its known columns in lower case. Other columns stay as they are."""
    if not isinstance(row, Mapping):
        raise InputError(f'a row must be an object such as {{"prompt": …}}, not {row!r:.40}.')
    within_depth(row if isinstance(row, dict) else dict(row))
    tidy = {}
    for key, value in row.items():
        name = plain if (plain := str(key).strip().lower()) in _KNOWN else str(key)
        if name in tidy:
            raise InputError(f"two columns are named '{name}', apart from case. Rename one.")
        tidy[name] = value
    return tidy


def _is_code(row: Mapping[str, Any]) -> bool:
    return not _CODE.isdisjoint(key.strip().lower() for key in row)


def column_of(name: str) -> str:
    """The column that a name, or a dotted path, refers to in any case."""
    return name.partition(".")[0].strip().lower()


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """A column by name in any case, or a field of one by a dotted path."""
    if name in row:
        return row[name]
    for key, value in row.items():
        if key.strip().lower() == name.lower():
            return value
    column, dot, rest = name.partition(".")
    inner = decoded(lookup(row, column)) if dot else None
    return lookup(inner, rest) if isinstance(inner, Mapping) else None


def present(value: Any) -> bool:
    if value is None:
        return False
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, Real):
        return bool(value == value)  # NaN is how pandas writes a missing value
    return not isinstance(value, list) or bool(value)


def as_text(value: Any, column: str = "completion") -> str:
    """Text, or a number or a boolean as the file has it."""
    if not isinstance(value, _SCALAR):
        raise InputError(f"'{column}' must be text or a list of messages, not {value!r:.40}.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # 72.0 is how 72 comes back from a column of floats, and 1e-05 is how 0.00001 does.
    if not isinstance(value, str) and re.fullmatch(r"-?(\d+\.0|[\d.]+[eE].\d{0,3}|inf)", text):
        return format(Decimal(text).normalize(), "f")
    return text


def _marked_answer(text: str) -> str | None:
    final = split_thinking(text)[1] or ""
    return boxed_answer(final) or hashed_answer(final)


def _names(row: Mapping[str, Any]) -> str:
    return ", ".join(f"'{name}'" for name in [*row][:20])
