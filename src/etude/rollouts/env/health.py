"""Warn of tools that are broken or overloaded, which a policy would learn to do without."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from etude.episode import Episode, Interaction
from etude.rollouts.env.results import Unreadable

log = logging.getLogger(__name__)

WORKED = "worked/"  # with a tool's name, the key under which its successful calls are counted
_ENOUGH = 8  # errors in a row, after which the tool is blamed and not the policy


def broken_tool(episode: Episode) -> str | None:
    """The first error of a tool whose every call in the episode failed."""
    counts, errors = episode.interaction.counts, episode.interaction.errors
    return next((error for error in errors if not counts[WORKED + _tool(error)]), None)


def _tool(error: str) -> str:
    return error.partition(": ")[0]


class ToolHealth:
    def __init__(self) -> None:
        self._errors: dict[str, Counter[str]] = defaultdict(Counter)  # since each tool last worked
        self._warned: set[str] = set()
        self._warned_timeouts = False

    def review(self, batch: Sequence[Interaction]) -> None:
        counts = sum((report.counts for report in batch), Counter[str]())
        if not self._warned_timeouts and counts["timeouts"] > counts["calls"] / 10 > 0:
            self._warned_timeouts = True
            log.warning(
                "%d of %d calls took longer than env.timeout. Raise it or, if they wait for each "
                "other, set env.concurrency.", counts["timeouts"], counts["calls"],
            )  # fmt: skip
        for error in (error for report in batch for error in report.errors):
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
