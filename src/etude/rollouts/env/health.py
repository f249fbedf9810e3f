"""Warn of tools that are broken or overloaded, which a policy would learn to do without."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from etude.episode import Episode
from etude.rollouts.env.results import Unreadable

log = logging.getLogger(__name__)

WORKED = "worked/"  # before a tool's name, in an episode's counts
_ENOUGH = 8  # errors since a call worked, to blame the tool and not the policy


def broken_tool(episode: Episode) -> str | None:
    """The first error of a tool whose every call in the episode failed."""
    return next(
        (
            e
            for e in episode.interaction.errors
            if not episode.interaction.counts[WORKED + _tool(e)]
        ),
        None,
    )


def _tool(error: str) -> str:
    return error.partition(": ")[0]


class ToolHealth:
    def __init__(self) -> None:
        self._errors: dict[str, Counter[str]] = defaultdict(Counter)  # since each tool last worked
        self._warned: set[str] = set()
        self._timely = True

    def review(self, found: Sequence[tuple[Counter[str], Sequence[str]]]) -> None:
        """Takes the counts and the errors of every rank's episodes."""
        counts = sum((own for own, _ in found), Counter[str]())
        if self._timely and counts["timeouts"] > counts["calls"] / 10 > 0:
            self._timely = False
            log.warning(
                "%d of %d calls took longer than env.timeout. Raise it or, if they wait for each "
                "other, set env.concurrency.", counts["timeouts"], counts["calls"],
            )  # fmt: skip
        for error in (error for _, own in found for error in own):
            self._errors[_tool(error)][error] += 1
            if error.startswith(f"{_tool(error)}: {Unreadable.START}"):  # never the policy's fault
                self._warn(_tool(error), f"A call failed for what the tool returned. {error}.")
        for name, errors in self._errors.items():
            if counts[WORKED + name]:
                errors.clear()
            elif errors.total() >= _ENOUGH:
                why = f"The commonest error: {errors.most_common(1)[0][0]:.300}"
                self._warn(name, f"All of the last {errors.total()} calls of a tool failed. {why}")

    def _warn(self, tool: str, text: str) -> None:
        if tool not in self._warned:
            self._warned.add(tool)
            log.warning("%s", text)
