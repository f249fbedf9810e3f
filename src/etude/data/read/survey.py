"""Read a data set, and keep account of whatever in it is not used as it stands."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

from etude.data.chat.template import Template
from etude.data.read.cells import ANY_COLUMN, column_of
from etude.data.read.content import THINKING_FIELDS
from etude.data.read.masks import weights
from etude.data.read.parts import Part
from etude.data.refusals import Strictness
from etude.episode import Task
from etude.errors import InputError
from etude.system.files import tables_beside

Judged = list[tuple[Task, str]]  # a row's tasks, each with the verdict on its length
Readers = Mapping[str, Collection[str]]  # who reads columns besides the layout, and which

_NAMES_SHOWN = 20
_KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", *THINKING_FIELDS}
_LEFT_OUT, _DOUBTFUL, _IN_TRAINING = tables_beside(__file__).values()


@dataclass
class Tally(Strictness):
    """What became of some rows of one data set."""

    rows: int = 0  # that have a task
    counts: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    unread: dict[str, None] = field(default_factory=dict)  # the columns that the layout left
    marks: dict[str, None] = field(default_factory=dict)  # the columns that skipped a row
    # For each role and extra field of its messages, whether the chat template ignores it.
    ignored: dict[tuple[str, str], bool] = field(default_factory=dict)

    def add(self, later: "Tally") -> None:
        self.rows += later.rows
        self.counts += later.counts
        self.verdicts += later.verdicts
        self.unread |= later.unread
        self.marks |= later.marks
        self.ignored = later.ignored | self.ignored
        self.excused = self.excused or later.excused


class Survey:
    def __init__(self, part: Part, tally: Tally | None = None) -> None:
        self._part, self._name = part, part.source.name
        self.tally = tally or Tally(strict=part.layout.strict)

    def judged(
        self, rows: Iterable[tuple[str, Any]], judge: Callable[[Task], str]
    ) -> Iterator[Judged]:
        """Each row's tasks, with their verdicts. A refused row is skipped, if not strict."""
        tally = self.tally
        for row in starmap(self._part.read, rows):
            if row.strictness.excused:
                tally.refuse(f"{row.origin}: {row.strictness.excused}")
            try:
                judged = [(task, judge(task)) for task in row.tasks]
            except InputError as error:
                if tally.strict:
                    raise
                tally.refuse(str(error))
                tally.counts["unusable"] += 1
                continue
            tally.counts.update(row.counts)
            tally.marks |= dict.fromkeys(row.skipped_by)
            if judged:
                tally.rows += 1
                tally.verdicts.update(verdict for _, verdict in judged)
                tally.unread |= dict.fromkeys(row.unused())
                yield judged

    def find_ignored_fields(self, task: Task, template: Template) -> None:
        ignored = self.tally.ignored
        for message in (*task.messages, task.reply or {}):
            for name in message.keys() - _KNOWN_FIELDS:
                if (message["role"], name) not in ignored and name not in weights(message):
                    ignored[message["role"], name] = template.ignores(task, message["role"], name)

    def conclude(self) -> None:
        if not self.tally.rows and (reasons := self._counted(_LEFT_OUT)):
            why = " ".join([*reasons, self.tally.excused]).strip()
            raise InputError(f"{self._part.source.key}: no row is left. {why}")
        if 0 < (bare := self.tally.counts["whole pairs"]) < self.tally.rows:
            self.tally.refuse(
                f"{self._name}: {bare:,} pairs have no 'prompt', unlike the others. Add it or, if "
                "they are whole texts, make them a data set of their own."
            )

    def _counted(self, wordings: Mapping[str, str]) -> list[str]:
        counts, marks = self.tally.counts, _listed(self.tally.marks)
        due = [(wording, counts[kind]) for kind, wording in wordings.items() if counts[kind]]
        return [wording.format(n=count, name=self._name, marks=marks) for wording, count in due]

    def notes(self, readers: Readers, *, training: bool) -> list[str]:
        notes = self._counted(_LEFT_OUT | _DOUBTFUL | (_IN_TRAINING if training else {}))
        if fields := sorted({name for (_, name), lost in self.tally.ignored.items() if lost}):
            notes.append(f"Nothing reads these message fields of {self._name}: {_listed(fields)}.")
        read = {column_of(name) for names in readers.values() for name in names}
        if unread := [key for key in self.tally.unread if column_of(key) not in read]:
            maybe = " or ".join(who for who, names in readers.items() if ANY_COLUMN in names)
            unless = f", unless {maybe} does" if maybe else ""
            notes.append(f"Nothing reads these columns of {self._name}{unless}: {_listed(unread)}.")
        return notes


def _listed(names: Iterable[str]) -> str:
    every = [*map(repr, names)]
    rest = len(every) - _NAMES_SHOWN
    return ", ".join(every[:_NAMES_SHOWN]) + f" and {rest:,} more" * (rest > 0)
