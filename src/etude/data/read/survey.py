"""Read a data set, and keep account of whatever in it is not used as it stands."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import starmap
from typing import TYPE_CHECKING, Any, TypeVar

from etude.data.leniency import LENIENCY, refuse
from etude.data.read.layouts import ANY_COLUMN, Reading, column_of, present
from etude.data.read.masks import weights
from etude.data.read.messages import THINKING_FIELDS
from etude.data.read.parts import Part
from etude.data.read.replies import WholeTextLayout
from etude.episode import Task
from etude.errors import InputError

if TYPE_CHECKING:
    from etude.data.chat.template import Template

Verdict = TypeVar("Verdict")
Readers = Mapping[str, Collection[str]]  # who reads columns besides the layout, and which

_NAMES_SHOWN = 20
# Those that etude reads itself, and ids, which say nothing to learn.
_OWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *THINKING_FIELDS}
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
_UNSUPPORTED = {
    "To train on pairs, use method=dpo with no rewards.": {
        "chosen",
        "rejected",
        "rejected_response",
    },
    "The model is given text only.": {"image", "images"},
    "etude reads no video or sound.": {"video", "videos", "audio", "audios"},
}


@dataclass
class Tally:
    rows: int = 0  # that have a task
    counts: Counter[str] = field(default_factory=Counter)
    unread: Counter[str] = field(default_factory=Counter)
    marks: dict[str, None] = field(default_factory=dict)
    ignored: dict[tuple[str, str], bool] = field(default_factory=dict)  # by role and field
    unfit: str = ""  # why the first row that does not suit the model was skipped
    excused: str = ""  # see `LENIENCY`, which another process or an earlier start may have held

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.counts += later.counts
        self.unread += later.unread
        self.marks |= later.marks
        self.ignored = later.ignored | self.ignored
        self.unfit = self.unfit or later.unfit
        self.excused = self.excused or later.excused


class Survey:
    def __init__(
        self, part: Part, template: "Template | None" = None, tally: Tally | None = None
    ) -> None:
        """With a `template`, it also finds the fields of messages that this ignores."""
        self._part, self._template, self._name = part, template, part.source.name
        self.tally = tally or Tally()

    def rows(self, judge: Callable[[Task], Verdict]) -> Iterator[list[tuple[Task, Verdict]]]:
        """The tasks of each row that has any, with what `judge` says of them."""
        yield from self.judged(self._part.rows(), judge)
        self.conclude()

    def judged(
        self, rows: Iterable[tuple[str, Any]], judge: Callable[[Task], Verdict]
    ) -> Iterator[list[tuple[Task, Verdict]]]:
        """Likewise, for some of the rows."""
        for reading in starmap(self._part.read, rows):
            try:
                judged = [(task, judge(task)) for task in reading.tasks]
            except InputError as error:
                if not reading.optional:
                    raise
                self.tally.counts["unfit"] += 1
                self.tally.unfit = self.tally.unfit or str(error)
                continue
            self._count(reading)
            if judged:
                yield judged
        self.tally.excused = LENIENCY.first

    def conclude(self) -> None:
        if not self.tally.rows and (
            reasons := self.tally.unfit or " ".join(self._counted(_LEFT_OUT))
        ):
            raise InputError(f"{self._part.source.key}: no row is left. {reasons}")
        if 0 < (bare := self.tally.counts["whole pairs"]) < self.tally.rows:
            refuse(
                f"{self._name}: {bare:,} pairs have no 'prompt', unlike the others. Add it or, if "
                "they are whole texts, make them a data set of their own."
            )

    def _count(self, reading: Reading) -> None:
        self.tally.counts.update(reading.counts)
        self.tally.marks |= dict.fromkeys(reading.marks)
        if not reading.tasks:
            return
        self.tally.rows += 1
        for key, value in reading.row.items():
            if column_of(key) not in reading.used and present(value):
                self.tally.unread[key] += 1
        last = reading.tasks[-1]
        for message in (*last.messages, last.reply or {}) if self._template else ():
            for name in message.keys() - _OWN_FIELDS:
                place = message["role"], name
                if (
                    self._template
                    and place not in self.tally.ignored
                    and name not in weights(message)
                ):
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
        if count := self.tally.counts["unfit"]:
            notes.append(
                f"{count:,} rows of {self._name} are skipped. The first: {self.tally.unfit}"
            )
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
        found = {*map(column_of, unread)}
        remarks = [remark for remark, columns in _UNSUPPORTED.items() if columns & found]
        return [" ".join([f"{note}: {names}.", *remarks])]


def _listed(names: Iterable[str]) -> str:
    every = [*names]
    rest = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + f" and {rest:,} more" * (rest > 0)
