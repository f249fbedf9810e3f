"""One entry of `rewards`: built from its settings, and started on a batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from etude.config.catalog import REWARDS
from etude.config.section import validated
from etude.config.tables import RewardSettings
from etude.config.unused import no_effect, refuse_unused
from etude.config.variables import expanded
from etude.episode import Group, Score, flatten
from etude.errors import InputError, did_you_mean
from etude.metrics import Metrics
from etude.rewards.functions import FunctionReward
from etude.rewards.reward import Call, Reward, TrainerState
from etude.system.plugins import is_plugin, load_apart
from etude.system.threads import Overdue, TimedWork, run_here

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
            own = validated(kind.Settings, options, f"rewards.{spec}")
            refuse_unused(own, f"rewards.{spec}.")
            name, reward, limit, threaded = label or spec, kind(own), _BUILT_IN_LIMIT, True
        else:
            function, state = load_apart(spec) if isinstance(spec, str) else (spec, {})
            if not callable(function):
                raise InputError(f"rewards: {spec!r:.60} is not a function.")
            inner = getattr(function, "func", function)  # of a functools.partial
            name = label or getattr(inner, "__name__", type(inner).__name__).strip("<>")
            reward = FunctionReward(name, function, options, state)
            limit, threaded = _FUNCTION_LIMIT, reward.is_async
        if threaded and settings.thread is not None:
            why = "built-in and async rewards always have a thread of their own"
            raise no_effect(f"rewards.{name}.thread", why)
        reward.sources = settings.sources
        threaded = threaded or bool(settings.thread)
        return cls(name, settings.weight, reward, settings.time_limit or limit, threaded)

    @property
    def overdue(self) -> Score:
        why = f"it took over {self.time_limit:g} seconds for a batch; raise its time_limit"
        return Score(None, why, crashed=True)

    def start(
        self, groups: Sequence[Group], state: TrainerState, cleanup: ExitStack
    ) -> Callable[[], tuple[list[Score], Metrics]]:
        """Returns the function that finishes the work, or does all of it if it has no thread."""
        own = [
            [e for e in g if not e.interaction.outcome.crashed and self.reward.covers(e.task)]
            for g in groups
        ]
        own = [*filter(None, own)]
        call = Call(state, Metrics(), self.name)  # Metrics are not safe to share among threads

        def work() -> list[Score]:
            return self.reward.score(own, call) if own else []

        wait: Callable[[], list[Score]] = partial(run_here, work, self.time_limit)
        if self.threaded:
            job = TimedWork(work, self.time_limit)
            cleanup.callback(job.abandon)
            wait = job.result

        def finish() -> tuple[list[Score], Metrics]:
            try:
                scores, metrics = dict(zip(flatten(own), wait(), strict=True)), call.metrics
            except Overdue:
                scores, metrics = dict.fromkeys(flatten(own), self.overdue), Metrics()
            return [scores.get(episode, Score(None)) for episode in flatten(groups)], metrics

        return finish
