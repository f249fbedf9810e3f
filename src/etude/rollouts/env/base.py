"""What every rollout that runs a user's code shares: its limits, its threads and its crashes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

from etude.config.tables import EnvSettings
from etude.data.chat.template import Template
from etude.engine.decode.draw import Sampling
from etude.episode import Episode, Interaction, Score
from etude.errors import InputError, ScoringError
from etude.hiding import hide
from etude.rewards.environment import UnfinishedScores
from etude.rollouts.env.caller import ThreadPool
from etude.rollouts.env.conversation import Conversation, Crash
from etude.rollouts.rollout import Rollout, Script

log = logging.getLogger(__name__)

_PATIENCE = 3  # batches in a row in which at least half of the episodes crash
_THREADS = 128  # each of which reserves 8 MB for its stack


class Interactive(Rollout):
    def __init__(self, settings: EnvSettings, template: Template) -> None:
        self.settings, self.template = settings, template
        self.lockstep, self.concurrency = settings.lockstep, settings.concurrency
        self.cleanup = ExitStack()
        self._bad_batches, self._worked, self._warned = 0, False, False
        self._unfinished = UnfinishedScores()

    @cached_property
    def pool(self) -> ThreadPool:
        return self.cleanup.enter_context(closing(ThreadPool(max(_THREADS, self.concurrency or 0))))

    def run(self, episode: Episode, sampling: Sampling) -> Script:
        try:
            yield from self.converse(Conversation(episode, self.template, self.settings), sampling)
        except (Crash, InputError) as crash:  # such as a template that would lose a result
            episode.interaction.outcome = Score(
                None, hide(f"{episode.task.origin}: {crash}"), crashed=True
            )

    def converse(self, conversation: Conversation, sampling: Sampling) -> Script:
        raise NotImplementedError

    def metrics(self, episode: Episode) -> dict[str, float]:
        return {
            "env/turns": sum(turn.by_policy for turn in episode.turns),
            **{
                f"env/{n}": episode.interaction.counts[n]
                for n in ("calls", "failed_calls", "timeouts")
            },
            "env/crashes": episode.interaction.outcome.crashed,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"lowest_score": self._unfinished.lowest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unfinished.lowest = state["lowest_score"]

    def reports(self, episodes: Sequence[Episode]) -> list[Interaction]:
        return [replace(e.interaction, environment=None, listed=[]) for e in episodes]

    def review(self, episodes: Sequence[Episode], batch: Sequence[Interaction]) -> None:
        outcomes = [report.outcome for report in batch]
        self._unfinished.lower(episodes, outcomes)
        causes = [outcome.feedback for outcome in outcomes if outcome.crashed]
        self._worked |= len(causes) < len(outcomes)
        if outcomes:
            self._bad_batches = (self._bad_batches + 1) * (2 * len(causes) >= len(outcomes))
        if not causes:
            return
        if not self._worked or self._bad_batches >= _PATIENCE:
            again = f", and so for {_PATIENCE} batches in a row" * self._worked
            raise ScoringError(
                f"The environment crashed in {len(causes)} of {len(outcomes)} episodes{again}. "
                f"{causes[0]}"
            )
        if not self._warned:
            self._warned = True
            log.warning("The environment crashed in an episode, which has no score. %s", causes[0])

    def close(self) -> None:
        self.release()
        self.cleanup.close()
