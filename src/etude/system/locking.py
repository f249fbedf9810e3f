"""The lock that lets only one process write to a run folder, or to a file of replies."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from etude.errors import InputError, os_explained


@contextmanager
def locked(file: Path, refusal: str, written: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock `file`, or raise `refusal`. The system releases it if the process is killed.

    If nothing has been `written` by the end, the file and the folders made for it are removed.
    """
    lock = FileLock(path := file.absolute(), thread_local=False)
    new_folders = [folder for folder in path.parents if not os.path.exists(folder)]
    with os_explained(f"out: cannot write to {file.parent}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(refusal) from None
    try:
        yield
    finally:
        if not written():
            with suppress(OSError):
                path.unlink()
                for folder in new_folders:
                    folder.rmdir()
        lock.release()
