"""One entry of `rewards`: built from its settings, and started on a batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from etude.config.catalog import REWARDS
from etude.config.section import validated
from etude.config.tables.rewards import RewardSettings
from etude.config.unused import no_effect, refuse_unused
from etude.config.variables import expanded
from etude.episode import Episode, Group, Score, flatten
from etude.errors import InputError, did_you_mean
from etude.rewards.functions import FunctionReward
from etude.rewards.reward import Call, Reward, TrainerState
from etude.system.plugins import is_plugin, load_isolated
from etude.system.threads import TimedOut, result_of, run_here, run_in_thread

# Seconds for a batch. A built-in reward also limits each of its own checks.
_FUNCTION_LIMIT, _BUILT_IN_LIMIT = 600.0, 3600.0


@dataclass(frozen=True)
class Entry:
    name: str
    weight: float
    reward: Reward
    time_limit: float
    threaded: bool

    @classmethod
    def build(cls, settings: RewardSettings) -> "Entry":
        spec = settings.name if settings.function is None else settings.function
        label = None if settings.function is None else settings.name
        options = expanded(settings.model_extra or {}, "rewards")
        if isinstance(spec, str) and not is_plugin(spec):
            if spec not in REWARDS:
                raise InputError(
                    f"rewards: there is no reward '{spec}'. {did_you_mean(spec, REWARDS)} "
                    "Name your own as 'my_file.py:function'."
                )
            kind = REWARDS[spec].load()
            table = validated(kind.Settings, options, f"rewards.{spec}")
            refuse_unused(table, f"rewards.{spec}.")
            name, reward, limit, threaded = label or spec, kind(table), _BUILT_IN_LIMIT, True
        else:
            function = load_isolated(spec) if isinstance(spec, str) else spec
            if not callable(function):
                raise InputError(f"rewards: {spec!r:.60} is not a function.")
            inner = getattr(function, "func", function)  # of a functools.partial
            name = label or getattr(inner, "__name__", type(inner).__name__).strip("<>")
            reward = FunctionReward(name, function, options)
            limit, threaded = _FUNCTION_LIMIT, reward.is_async
        if threaded and settings.thread is not None:
            why = "built-in and async rewards always have a thread of their own"
            raise no_effect(f"rewards.{name}.thread", why)
        reward.sources = settings.sources
        threaded = threaded or bool(settings.thread)
        return cls(name, settings.weight, reward, settings.time_limit or limit, threaded)

    @property
    def timed_out(self) -> Score:
        why = f"it took over {self.time_limit:g} seconds for a batch; raise its time_limit"
        return Score(None, why, crashed=True)

    def start(
        self, groups: Sequence[Group], state: TrainerState, cleanup: ExitStack
    ) -> Callable[[], tuple[dict[Episode, Score], Call]]:
        """Start scoring, if the reward has a thread. Returns the function that does the rest.

        That gives the score of each episode that the reward covers, and what the reward logged.
        """
        covered = [kept for group in groups if (kept := [*filter(self._covers, group)])]
        call = Call(state, name=self.name)  # with new metrics, which threads cannot share

        def score() -> list[Score]:
            return self.reward.score(covered, call) if covered else []

        wait: Callable[[], list[Score]] = partial(run_here, score, self.time_limit)
        if self.threaded:
            future = run_in_thread(score, self.time_limit)
            cleanup.callback(future.cancel)
            wait = partial(result_of, future)

        def finish() -> tuple[dict[Episode, Score], Call]:
            try:
                return dict(zip(flatten(covered), wait(), strict=True)), call
            except TimedOut:
                return dict.fromkeys(flatten(covered), self.timed_out), Call()

        return finish

    def _covers(self, episode: Episode) -> bool:
        return not episode.interaction.outcome.crashed and self.reward.covers(episode.task)
