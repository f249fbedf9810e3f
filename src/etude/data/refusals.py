"""How a problem with a row is refused, or let through where `data.strict` is false."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from etude.errors import InputError

log = logging.getLogger(__name__)

# It is told of a part of a row that would be lost. If it returns, the row is used without it.
Refuse = Callable[[str], None]


@dataclass
class Strictness:
    strict: bool = True
    excused: str = ""  # the first problem that was let through

    def refuse(self, problem: str) -> None:
        if self.strict:
            raise InputError(problem)
        self.excused = self.excused or problem


reject: Refuse = Strictness().refuse


def warn_excused(problem: str) -> None:
    """Report a problem that was let through outside a run's check of its rows."""
    if problem:
        log.warning("Warning: data.strict is false, so this is let through: %s", problem)


@contextmanager
def of_row(origin: str) -> Iterator[None]:
    """Put a row's file and line before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error
