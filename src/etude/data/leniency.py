"""A run that an earlier release began goes on with rows that a new run would refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from etude.errors import InputError


@dataclass
class _Leniency:
    """One for the process, as rewards and agents render conversations on threads of their own."""

    on: bool = False
    first: str = ""  # of the problems that were excused


LENIENCY = _Leniency()


@contextmanager
def lenient(on: bool) -> Iterator[None]:
    before = LENIENCY.on, LENIENCY.first
    LENIENCY.on, LENIENCY.first = on, ""
    try:
        yield
    finally:
        LENIENCY.on, LENIENCY.first = before


def excused(problem: str) -> bool:
    """Whether to read a row as that release did, though it has this problem."""
    if LENIENCY.on:
        LENIENCY.first = LENIENCY.first or problem
    return LENIENCY.on


def refuse(problem: str) -> None:
    """Raise InputError, unless the problem is excused."""
    if not excused(problem):
        raise InputError(problem)
