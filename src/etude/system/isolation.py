"""What a user's code can leave changed in the process, and so in the run."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

State = dict[str, Any]
_Setting = tuple[Callable[[], Any], Callable[[Any], object], Any]  # get, set, value at import

_CLONE_FS = 0x200


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it was deleted
        return None


def _settings() -> dict[str, _Setting]:
    found: dict[str, _Setting] = {"folder": (_folder, os.chdir, None)}
    if not sys.modules.get("torch"):
        return found
    import torch  # which waits, if another thread is still importing it

    def set_device(device: str) -> None:
        torch.set_default_device(None if device == "cpu" else device)

    for kind, half in (("cpu", torch.bfloat16), ("cuda", torch.float16), ("mps", torch.float16)):
        on = partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)
        dtype = partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)
        found |= {f"{kind} autocast": (*on, False), f"{kind} autocast dtype": (*dtype, half)}
    return found | {
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled, True),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "device": (lambda: str(torch.get_default_device()), set_device, "cpu"),
        "threads": (torch.get_num_threads, torch.set_num_threads, None),
    }


def _current() -> State:
    return {name: get() for name, (get, _, _) in _settings().items()}


def apply(state: Mapping[str, Any]) -> None:
    for name, (get, put, _) in _settings().items() if state else ():
        if state.get(name) not in (None, get()):
            with suppress(OSError):  # the folder is gone
                put(state[name])


@contextmanager
def restoring(own: State | None = None) -> Iterator[State]:
    """Run in the state `own`, then undo all changes. At the end, what it yields holds them."""
    before, changes = _current(), State()
    try:
        apply(own or {})
        yield changes
    finally:
        before = {name: initial for name, (*_, initial) in _settings().items()} | before
        changes |= {k: now for k, now in _current().items() if before.get(k) not in (None, now)}
        apply({name: before[name] for name in changes})


def keep_own_folder() -> bool:
    """Part this thread's working folder from the others'. Returns whether the system permits it."""
    return sys.platform == "linux" and not ctypes.CDLL(None).unshare(_CLONE_FS)


@contextmanager
def in_folder(own: State) -> Iterator[None]:
    """Work in the folder where the last use of `own` ended, and then come back."""
    usual = _folder()
    with suppress(KeyError, OSError):
        os.chdir(own["folder"])
    try:
        yield
    finally:
        if usual and (now := _folder()) != usual:
            own["folder"] = now or usual
            with suppress(OSError):
                os.chdir(usual)
        else:
            own.clear()
