"""Warn of tools that are broken or overloaded, which a policy would learn to do without."""

import logging
from collections import Counter
from collections.abc import Sequence

from etude.engine import ranks
from etude.episode import Episode

log = logging.getLogger(__name__)

_ENOUGH = 16  # errors, with no call that worked, to blame the tool and not the policy


class ToolHealth:
    def __init__(self) -> None:
        self._errors: Counter[str] = Counter()
        self._watching = self._timely = True

    def review(self, episodes: Sequence[Episode]) -> None:
        """A collective."""
        found = ranks.pooled([(episode.counts, episode.errors) for episode in episodes])
        counts = sum((own for own, _ in found), Counter[str]())
        if self._timely and counts["timeouts"] > counts["calls"] / 10 > 0:
            self._timely = False
            log.warning(
                "%d of %d calls took longer than env.timeout. Raise it or, if they wait for each "
                "other, set env.concurrency.", counts["timeouts"], counts["calls"],
            )  # fmt: skip
        self._watching &= counts["calls"] == counts["failed_calls"]
        if self._watching:
            self._errors.update(error for _, own in found for error in own)
        if self._watching and self._errors.total() >= _ENOUGH:
            self._watching = False
            commonest = self._errors.most_common(1)[0][0]
            log.warning("No call of a tool has worked yet. The commonest error: %.300s", commonest)
