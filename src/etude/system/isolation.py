"""Keep a user's code from changing the run's working folder and torch's global modes."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
_Setting = tuple[Callable[[], Any], Callable[[Any], object], Any]  # get, set, value at import

_CLONE_FS = 0x200
_thread = threading.local()


def _folder() -> str:
    with suppress(OSError):  # it was deleted
        return os.getcwd()
    return ""


def _change_folder(path: str) -> None:
    with suppress(OSError):
        os.chdir(path)


def _settings() -> list[_Setting]:
    found: list[_Setting] = [(_folder, _change_folder, None)]
    if not sys.modules.get("torch"):
        return found
    import torch  # which waits, if another thread is still importing it

    def set_device(device: str) -> None:
        torch.set_default_device(None if device == "cpu" else device)

    for kind, half in (("cpu", torch.bfloat16), ("cuda", torch.float16), ("mps", torch.float16)):
        on = partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)
        dtype = partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)
        found += [(*on, False), (*dtype, half)]
    return [
        *found,
        (torch.is_grad_enabled, torch.set_grad_enabled, True),
        (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        (lambda: str(torch.get_default_device()), set_device, "cpu"),
        (torch.get_num_threads, torch.set_num_threads, None),
    ]


@contextmanager
def restoring() -> Iterator[None]:
    """Undo any change to the working folder and torch's modes, even if torch is imported within."""
    before = [get() for get, _, _ in _settings()]
    try:
        yield
    finally:
        for number, (get, put, at_import) in enumerate(_settings()):
            value = before[number] if number < len(before) else at_import
            if value not in (None, get()):
                put(value)


class WorkingFolder:
    """A working folder for calls on other threads, so that their `os.chdir` moves nothing else.

    That needs Linux's `unshare`. Without it, all threads have one folder.
    """

    def __init__(self) -> None:
        self._first = self._last = _folder()

    def run(self, function: Callable[[], T]) -> T:
        """Make the call in the folder where the last one ended, if that still exists."""
        if not hasattr(_thread, "unshared"):
            _thread.unshared = sys.platform == "linux" and not ctypes.CDLL(None).unshare(_CLONE_FS)
        if not _thread.unshared:
            return function()
        try:
            os.chdir(self._last)
        except OSError:
            _change_folder(self._first)
        try:
            return function()
        finally:
            self._last = _folder()
