"""Temporary changes to a model. `engine/model/modes.py` says which are made, and in what order."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# An override, a hook's handle, or anything else that undoes itself on exit.
Change = AbstractContextManager[object]


@contextmanager
def override(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute, and put back what was there on exit."""
    was_on_instance = name in vars(owner)
    previous = vars(owner)[name] if was_on_instance else getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in vars(owner) and not was_on_instance:  # it was hiding the class's attribute
            delattr(owner, name)
        else:
            setattr(owner, name, previous)


def computing_with(layer: Any, **tensors: object) -> Change:
    """Have a layer read these in place of its parameters. They may have a gradient's history."""
    return override(layer, "_parameters", layer._parameters | tensors)


@contextmanager
def applied(changes: Iterable[Change]) -> Iterator[None]:
    """Make the changes in order, and undo them in reverse, also after an error.

    Each is made before the next is asked for, so a generator of changes sees the earlier ones.
    """
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield
