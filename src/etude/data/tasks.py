"""A data set as checked tasks in a temporary file, with only their offsets in memory."""

import copy
import hashlib
import json
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from etude.data.chat.lengths import Encoder
from etude.data.read.parts import Part
from etude.data.read.survey import Readers, Survey
from etude.episode import Task
from etude.errors import InputError


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def _hash_of_prompt(task: Task) -> int:
    """Without the system prompt: under another one, it is still the same question."""
    if task.prompt == "":  # an environment will make it from the row
        return _hash(json.dumps(task.columns, skipkeys=True, default=_kind))
    return _hash([(m["role"], m["content"]) for m in task.messages if m["role"] != "system"])


def _kind(value: object) -> str:
    """An object's own text may hold its address, which would differ when the run resumes."""
    return type(value).__name__


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep the rows in the temporary folder {tempfile.tempdir or 'of this system'}: "
            f"{error.strerror}. Make room there, or set TMPDIR to a folder that has some."
        ) from error


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries once more to write what had no room
        file.close()


class _Spool:
    """A nameless file that only this process can reach, so its pickles are its own."""

    def __init__(self) -> None:
        with _needing_room():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, _discard, self._file)

    def write(self, turns: list[Task]) -> int:
        start, pickled = self._end, pickle.dumps(turns)
        with _needing_room():
            self._end += self._file.write(pickled)
        return start

    def flush(self) -> None:
        with _needing_room():
            self._file.flush()

    def read(self, offset: int) -> list[Task]:
        self._file.seek(offset)
        turns: list[Task] = pickle.load(self._file)
        return turns


class TaskSet:
    def __init__(
        self,
        parts: Sequence[Part],
        encoder: Encoder,
        checks: Sequence[Callable[[Task], None]] = (),
    ) -> None:
        """`checks` are shown each turn that is kept, and may refuse it."""
        self.name, self.encoder = " and ".join(part.source.name for part in parts), encoder
        self.verdicts: Counter[str] = Counter()
        self.judged = "turns" if parts[0].together else "rows"  # what `verdicts` counts
        self.columns: dict[str, None] = {}
        self.sources: dict[str | None, str] = {}  # each `Task.source`, with its first row's origin
        self.with_special_text = 0
        self.pictured = ""  # the origin of the first row that has an image
        self._parts, self._spool = parts, _Spool()
        self._surveys = [Survey(part, encoder.policy) for part in parts]

        index, rows, digest = array("Q"), array("Q"), hashlib.blake2b(digest_size=8)
        unordered = digest.copy()
        for number, part in enumerate(parts):
            kept, seen = len(index), len(rows)
            for judged in self._surveys[number].rows(encoder.judge):
                prompts = [_hash_of_prompt(task) for task, _ in judged]
                rows.append(prompts[-1])
                self.verdicts.update(verdict for _, verdict in judged)
                turns = [
                    (task, prompt)
                    for (task, verdict), prompt in zip(judged, prompts, strict=True)
                    if verdict != "dropped"
                ]
                for some in [turns] if part.together and turns else [[turn] for turn in turns]:
                    offset = self._keep([task for task, _ in some], checks)
                    for task, prompt in some:
                        content = _hash(task.messages, task.tools, task.reply, task.answer)
                        text = json.dumps([content, task.columns], skipkeys=True, default=_kind)
                        digest.update(text.encode())
                        unordered.update(json.dumps(json.loads(text), sort_keys=True).encode())
                        index.extend((offset, prompt, prompts[-1], content, number))
            source = part.source
            if len(rows) == seen:
                raise InputError(f"{source.key}: {source.name} has no rows.")
            if len(index) == kept:
                raise InputError(
                    f"Every row of {source.name} is longer than data.max_length. Raise it."
                )
        self._spool.flush()
        self._use(np.frombuffer(index, dtype=np.uint64).reshape(-1, 5))
        self.digest = digest.hexdigest()  # of every row's content, in order
        self.unordered = unordered.hexdigest()  # likewise, whatever the order of a row's keys
        # Dropped rows too, so that a length limit does not move the hold-out.
        self._distinct = np.unique(np.frombuffer(rows, dtype=np.uint64))

    def _keep(self, turns: list[Task], checks: Sequence[Callable[[Task], None]]) -> int:
        """Check and store the turns of one task, and return their offset."""
        last = turns[-1]
        self.columns |= dict.fromkeys(last.columns)
        self.pictured = self.pictured or last.origin * bool(last.images)
        self.sources.setdefault(last.source, last.origin)
        self.with_special_text += self.encoder.policy.has_special_text(last)
        for turn in turns:
            for check in checks:
                check(turn)
        return self._spool.write(turns)

    def _use(self, index: NDArray[np.uint64]) -> None:
        # Per turn: its offset; hashes of its prompt, row's last prompt and content; its part.
        self._index, offsets = index, index[:, 0]
        # Where each task's turns start in the index, and where the last one's end.
        self._bounds = np.flatnonzero(np.r_[True, offsets[1:] != offsets[:-1], True])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def notes(self, readers: Readers, *, training: bool = False) -> list[str]:
        """What was skipped, and what nothing reads."""
        return [note for each in self._surveys for note in each.notes(readers, training=training)]

    def task(self, number: int, position: int) -> Task:
        own = self._index[self._bounds[number] : self._bounds[number + 1]]
        turns = self._spool.read(int(own[0, 0]))
        if len(own) < len(turns):  # the others' prompts are held out
            turns = [turn for turn in turns if _hash_of_prompt(turn) in own[:, 1].tolist()]
        task = replace(turns[-1], earlier=tuple(turns[:-1]))
        return replace(self.encoder.encode(task), position=position)

    def pools(self) -> list[tuple[float, Sequence[int] | NDArray[np.intp]]]:
        """The tasks' numbers, in pools that each have a weight. Unweighted parts make one pool."""
        weighted: list[tuple[float, Sequence[int] | NDArray[np.intp]]] = [
            (part.weight, np.flatnonzero(self._index[self._bounds[:-1], 4] == number))
            for number, part in enumerate(self._parts)
            if part.weight
        ]
        return weighted or [(1.0, range(len(self)))]

    def _subset(self, turns: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "TaskSet":
        subset = copy.copy(self)
        subset._use(self._index[turns])
        return subset

    def first(self, count: int | None) -> "TaskSet":
        return self._subset(slice(self._bounds[min(count or len(self), len(self))]))

    def hold_out(self, amount: float) -> tuple["TaskSet", "TaskSet"]:
        """Split by prompt, by its hash alone: every seed and method holds out the same ones."""
        _, prompts, rows, _, parts = self._index.T
        distinct = self._distinct
        count = int(amount) if amount >= 1 else max(1, round(amount * len(distinct)))
        held = np.isin(rows, distinct[:count])
        kept = ~np.isin(prompts, prompts[held])
        if not held.any():
            raise InputError(
                "Every held-out row is over data.max_length. Raise it, or data.holdout."
            )
        for number, part in enumerate(self._parts):
            if not kept[own := parts == number].any():
                raise InputError(
                    f"data.holdout leaves nothing to train on: {part.source.name} has "
                    f"{len(np.unique(rows[own]))} distinct prompts. Lower it."
                )
        # In hash order, so that the first few are a fair sample.
        validation = np.flatnonzero(held)[np.argsort(rows[held], kind="stable")]
        return self._subset(kept), self._subset(validation)

    @property
    def duplicates(self) -> int:
        contents = np.add.reduceat(self._index[:, 3], self._bounds[:-1])  # of each task's turns
        return len(self) - len(np.unique(contents))

    def prompts_also_in(self, other: "TaskSet") -> int:
        return int(np.isin(self._index[:, 1], other._index[:, 1]).sum())
