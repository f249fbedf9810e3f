"""The file of replies, and the hidden record beside it from which sampling resumes.

A batch goes into the record first, whole or not at all, and then onto the end of the file. So a
file that a kill left short can be completed, and nothing in it is ever removed.
"""

import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from etude.config.section import leaves
from etude.config.variables import same_secret, storable
from etude.errors import InputError, TrainingError
from etude.system import atomic
from etude.system.files import user_path

FORMAT = 1


class RepliesFile:
    def __init__(self, path: str) -> None:
        """Reads and checks what is there. Writes nothing."""
        self.path = user_path(path)
        self._record = self.path.with_name(f".{self.path.name}.progress")
        self._state: dict[str, Any] = {
            "format": FORMAT, "identity": {}, "counts": {}, "size": 0, "crc": 0, "last": ""
        }  # fmt: skip
        self._missing = b""
        if self.path.exists():
            try:
                self._read()
            except OSError as error:
                raise InputError(f"out: cannot read {self.path}: {error.strerror}.") from error

    @property
    def counts(self) -> Counter[str]:
        """Of the prompts that are done, and of their replies by what became of them."""
        return Counter(self._state["counts"])

    def _read(self) -> None:
        stored: Any = None
        with suppress(FileNotFoundError, ValueError):
            stored = json.loads(self._record.read_bytes())
        if isinstance(stored, dict) and stored.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"{self._record} has format {stored['format']}, but this etude reads {FORMAT}. "
                "Upgrade it."
            )
        if not (isinstance(stored, dict) and stored.keys() >= self._state.keys()):
            if self.path.is_file() and not self.path.stat().st_size:
                return
            raise InputError(
                f"out: {self.path} exists, and no {self._record.name} beside it says that etude "
                "sample wrote it. Choose another out."
            )
        crc, last = 0, stored["last"].encode()
        with self.path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
            short = stored["size"] - file.tell()
        self._state, self._missing = stored, last[max(0, len(last) - short) :]
        if len(self._missing) != short or zlib.crc32(self._missing, crc) != stored["crc"]:
            raise InputError(f"out: {self.path} was edited after sampling. Choose another out.")

    def lacks(self, topic: str) -> bool:
        """Whether it holds replies from an etude that made no claim on this topic."""
        return bool(self.counts) and topic not in self._state["identity"]

    def changes(self, topic: str, values: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        """Each key that was claimed otherwise, with its old value and its new."""
        stored = self._state["identity"].get(topic, values) if self.counts else values
        old, new = dict(leaves(storable(stored))), dict(leaves(storable(values)))
        pairs = [(k, old.get(k, "unset"), new.get(k, "unset")) for k in sorted({*old, *new})]
        return [(key, a, b) for key, a, b in pairs if a != b and not same_secret(a, b)]

    def swap(self, topic: str, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Note what may change. Returns what was noted before."""
        old: Mapping[str, Any] = self._state["identity"].get(topic, {})
        self._state["identity"][topic] = values
        return old

    def claim(
        self,
        topic: str,
        values: Mapping[str, Any],
        same: Callable[[str, Any, Any], bool] | None = None,
    ) -> None:
        """Refuse to add to replies that were made in another way, unless `same` of each change."""
        found = [each for each in self.changes(topic, values) if not (same and same(*each))]
        if changes := [f"{key} was {a!r:.80}, now {b!r:.80}" for key, a, b in found]:
            raise InputError(
                f"out: {self.path} holds replies from other {topic}. Choose another out.\n  "
                + "\n  ".join(changes[:8])
            )
        self._state["identity"][topic] = storable(values)

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path}: {error.strerror}.") from error
        with self._file:
            size = self._state["size"] - len(self._missing)
            if not _lock(self._file.fileno()) or self.path.stat().st_size != size:
                raise InputError(f"out: another process is writing {self.path}.")
            self._commit(self._missing)
            yield
            self._state["last"] = ""
            self._commit(b"")

    def add(self, lines: str, counts: Counter[str]) -> None:
        data, state = lines.encode(errors="replace"), self._state
        state["counts"], state["last"] = self.counts + counts, data.decode()
        state["size"], state["crc"] = state["size"] + len(data), zlib.crc32(data, state["crc"])
        self._commit(data)

    def _commit(self, data: bytes) -> None:
        try:
            with atomic.replacing(self._record) as record:
                record.write_text(json.dumps(self._state), encoding="utf-8")
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise TrainingError(
                f"Cannot write {self.path}: {error.strerror}. The same command continues."
            ) from error


def _lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            return not isinstance(error, BlockingIOError)
    return True
