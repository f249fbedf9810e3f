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

    def write(self, task: Task) -> int:
        start, pickled = self._end, pickle.dumps(task)
        with _needing_room():
            self._end += self._file.write(pickled)
        return start

    def flush(self) -> None:
        with _needing_room():
            self._file.flush()

    def read(self, offset: int) -> Task:
        self._file.seek(offset)
        task: Task = pickle.load(self._file)
        return task


class TaskSet:
    def __init__(
        self,
        parts: Sequence[Part],
        encoder: Encoder,
        checks: Sequence[Callable[[Task], None]] = (),
    ) -> None:
        """`checks` are shown each task that is kept, and may refuse it."""
        self.name, self.encoder = " and ".join(part.source.name for part in parts), encoder
        self.verdicts: Counter[str] = Counter()
        self.columns: dict[str, None] = {}
        self.sources: dict[str | None, str] = {}  # each `Task.source`, with its first row's origin
        self.with_special_text = 0
        self._parts, self._spool = parts, _Spool()
        self._surveys = [Survey(part, encoder.policy) for part in parts]

        index, rows, digest = array("Q"), array("Q"), hashlib.blake2b(digest_size=8)
        for number, part in enumerate(parts):
            kept, seen = len(index), len(rows)
            for judged in self._surveys[number].rows(encoder.judge):
                prompts = [_hash_of_prompt(task) for task, _ in judged]
                rows.append(prompts[-1])
                for (task, verdict), prompt in zip(judged, prompts, strict=True):
                    self.verdicts[verdict] += 1
                    if verdict == "dropped":
                        continue
                    content = _hash(task.messages, task.tools, task.reply, task.answer)
                    digest.update(
                        json.dumps([content, task.columns], skipkeys=True, default=_kind).encode()
                    )
                    index.extend((self._spool.write(task), prompt, prompts[-1], content, number))
                    self.columns |= dict.fromkeys(task.columns)
                    self.sources.setdefault(task.source, task.origin)
                    self.with_special_text += encoder.policy.has_special_text(task)
                    for check in checks:
                        check(task)
            source = part.source
            if len(rows) == seen:
                raise InputError(f"{source.key}: {source.name} has no rows.")
            if len(index) == kept:
                raise InputError(
                    f"Every row of {source.name} is longer than data.max_length. Raise it."
                )
        self._spool.flush()
        # Per task: its offset; hashes of its prompt, row's last prompt and content; its part.
        self._index = np.frombuffer(index, dtype=np.uint64).reshape(-1, 5)
        self.digest = digest.hexdigest()  # of every row's content, in order
        # Dropped rows too, so that a length limit does not move the hold-out.
        self._distinct = np.unique(np.frombuffer(rows, dtype=np.uint64))

    def __len__(self) -> int:
        return len(self._index)

    def notes(self, readers: Readers, *, training: bool = False) -> list[str]:
        """What was skipped, and what nothing reads."""
        return [note for each in self._surveys for note in each.notes(readers, training=training)]

    def task(self, number: int, position: int) -> Task:
        task = self._spool.read(int(self._index[number, 0]))
        return replace(self.encoder.encode(task), position=position)

    def pools(self) -> list[tuple[float, Sequence[int] | NDArray[np.intp]]]:
        """The tasks' numbers, in pools that each have a weight. Unweighted parts make one pool."""
        weighted: list[tuple[float, Sequence[int] | NDArray[np.intp]]] = [
            (part.weight, np.flatnonzero(self._index[:, 4] == number))
            for number, part in enumerate(self._parts)
            if part.weight
        ]
        return weighted or [(1.0, range(len(self)))]

    def _subset(self, rows: NDArray[np.bool_] | slice) -> "TaskSet":
        subset = copy.copy(self)
        subset._index = self._index[rows]
        return subset

    def first(self, count: int | None) -> "TaskSet":
        return self._subset(slice(count))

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
        validation = self._subset(held)
        # In hash order, so that the first few are a fair sample.
        validation._index = validation._index[np.argsort(rows[held], kind="stable")]
        return self._subset(kept), validation

    @property
    def duplicates(self) -> int:
        return len(self) - len(np.unique(self._index[:, 3]))

    def prompts_also_in(self, other: "TaskSet") -> int:
        return int(np.isin(self._index[:, 1], other._index[:, 1]).sum())
