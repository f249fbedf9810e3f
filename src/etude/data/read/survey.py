"""Read a data set, and keep account of whatever in it is not used as it stands."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, TypeVar

from etude.data.chat.template import Template
from etude.data.read.cells import ANY_COLUMN, column_of, present
from etude.data.read.content import THINKING_FIELDS
from etude.data.read.masks import weights
from etude.data.read.parts import Part
from etude.data.read.row import Row
from etude.data.read.whole_texts import WholeTextLayout
from etude.data.refusals import Strictness
from etude.episode import Task
from etude.errors import InputError

Verdict = TypeVar("Verdict")
Readers = Mapping[str, Collection[str]]  # who reads columns besides the layout, and which

_NAMES_SHOWN = 20
# The fields of a message that etude reads itself, and ids, which say nothing to learn.
_READ_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *THINKING_FIELDS}
_LEFT_OUT = {
    "masked rows": "{n:,} rows of {name} are marked as not to be trained on, by {marks}: skipped. "
    "If that is not what the column means, name it in data.ignore.",
    "masked turns": "{n:,} assistant turns of {name} are marked as not to be trained on, and are "
    "no more than context.",
    "half pairs": "{n:,} rows of {name} have an empty 'chosen' or 'rejected': skipped.",
    "ties": "{n:,} rows of {name} have the same 'chosen' and 'rejected': skipped.",
    "alike": "{n:,} rows of {name} have a 'chosen' and a 'rejected' that the model would read "
    "alike, such as a reward model's that differ only in thinking: skipped.",
    "no label": "{n:,} rows of {name} have an empty label: skipped.",
    "unusable": "{n:,} rows of {name} cannot be given to the model: skipped.",
    "empty turns": "{n:,} assistant turns of {name} have no text, thinking or tool call: skipped.",
}
_DOUBTFUL = {
    "no image": "{n:,} rows of {name} have an empty image column: read as text.",
    "whole pairs": "{n:,} rows of {name} have no prompt, so each side is read as a whole text, "
    "with no chat template.",
    "null arguments": "{n:,} tool calls of {name} have an argument that is null, and it is kept. "
    "If Arrow or pandas added it, give the Parquet file or the Dataset itself.",
    "point zero": "{n:,} answers of {name} end in .0, and are read so. If pandas added that, as it "
    "does in a column with gaps, write the column as Int64.",
}
_IN_TRAINING = {
    "earlier turns": "{n:,} earlier assistant turns of {name}, with {calls:,} tool calls, are not "
    "trained. To train on every turn, set data.turns={every}.",
    "weighted": "{n:,} replies of {name} have a weight, which multiplies their loss. If that is "
    "not what it means, name it in data.ignore.",
}


@dataclass
class Tally(Strictness):
    """What became of some rows of one data set."""

    rows: int = 0  # that have a task
    counts: Counter[str] = field(default_factory=Counter)
    unread: Counter[str] = field(default_factory=Counter)
    marks: dict[str, None] = field(default_factory=dict)
    ignored: dict[tuple[str, str], bool] = field(default_factory=dict)  # by role and field

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.counts += later.counts
        self.unread += later.unread
        self.marks |= later.marks
        self.ignored = later.ignored | self.ignored
        self.excused = self.excused or later.excused


class Survey:
    def __init__(
        self, part: Part, template: Template | None = None, tally: Tally | None = None
    ) -> None:
        """With a `template`, it also finds the fields of messages that this ignores."""
        self._part, self._template, self._name = part, template, part.source.name
        self.tally = tally or Tally(strict=part.layout.strict)

    def rows(self, judge: Callable[[Task], Verdict]) -> Iterator[list[tuple[Task, Verdict]]]:
        """The tasks of each row that has any, with what `judge` says of them."""
        yield from self.judged(self._part.rows(), judge)
        self.conclude()

    def judged(
        self, rows: Iterable[tuple[str, Any]], judge: Callable[[Task], Verdict]
    ) -> Iterator[list[tuple[Task, Verdict]]]:
        """The same for some of the rows. One that `judge` refuses is skipped, if not strict."""
        for row in starmap(self._part.read, rows):
            if row.strictness.excused:
                self.tally.refuse(f"{row.origin}: {row.strictness.excused}")
            try:
                judged = [(task, judge(task)) for task in row.tasks]
            except InputError as error:
                if self.tally.strict:
                    raise
                self.tally.refuse(str(error))
                self.tally.counts["unusable"] += 1
                continue
            self._count(row)
            if judged:
                yield judged
        if self._template and self._template.strictness.excused:
            self.tally.refuse(self._template.strictness.excused)

    def conclude(self) -> None:
        if not self.tally.rows and (reasons := self._counted(_LEFT_OUT)):
            why = " ".join([*reasons, self.tally.excused]).strip()
            raise InputError(f"{self._part.source.key}: no row is left. {why}")
        if 0 < (bare := self.tally.counts["whole pairs"]) < self.tally.rows:
            self.tally.refuse(
                f"{self._name}: {bare:,} pairs have no 'prompt', unlike the others. Add it or, if "
                "they are whole texts, make them a data set of their own."
            )

    def _count(self, row: Row) -> None:
        self.tally.counts.update(row.counts)
        self.tally.marks |= dict.fromkeys(row.skipped_by)
        if not row.tasks:
            return
        self.tally.rows += 1
        for key, value in row.cells.items():
            if column_of(key) not in row.used and present(value):
                self.tally.unread[key] += 1
        if not self._template:
            return
        last = row.tasks[-1]
        for message in (*last.messages, last.reply or {}):
            for name in message.keys() - _READ_FIELDS:
                place = message["role"], name
                if place not in self.tally.ignored and name not in weights(message):
                    self.tally.ignored[place] = self._template.ignores(last, *place)

    def _counted(self, wordings: Mapping[str, str]) -> list[str]:
        marks, calls = _listed(map(repr, self.tally.marks)), self.tally.counts["earlier calls"]
        every = "together" if isinstance(self._part.layout, WholeTextLayout) else "all"
        return [
            wording.format(n=count, name=self._name, marks=marks, calls=calls, every=every)
            for kind, wording in wordings.items()
            if (count := self.tally.counts[kind])
        ]

    def notes(self, readers: Readers, *, training: bool) -> list[str]:
        notes = self._counted(_LEFT_OUT | _DOUBTFUL | (_IN_TRAINING if training else {}))
        if fields := sorted({repr(f) for (_, f), ignored in self.tally.ignored.items() if ignored}):
            notes.append(f"Nothing reads these message fields of {self._name}: {_listed(fields)}.")
        return notes + self._unread_columns(readers)

    def _unread_columns(self, readers: Readers) -> list[str]:
        read = {column_of(name) for names in readers.values() for name in names}
        unread = {key: n for key, n in self.tally.unread.items() if column_of(key) not in read}
        if not unread:
            return []
        names = _listed(
            repr(key) + f" (in {count:,} rows)" * (count < self.tally.rows)
            for key, count in unread.items()
        )
        note = f"Nothing reads these columns of {self._name}"
        if maybe := [who for who, columns in readers.items() if ANY_COLUMN in columns]:
            note += f", unless {' or '.join(maybe)} does"
        return [f"{note}: {names}."]


def _listed(names: Iterable[str]) -> str:
    every = [*names]
    rest = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + f" and {rest:,} more" * (rest > 0)
