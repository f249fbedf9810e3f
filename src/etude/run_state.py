"""What a method can use of the run that it is in.

Whatever runs a model or a reward is a collective: every rank calls it, if only with no episodes.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from etude.config.tables import MAX_KEPT, Settings
from etude.data.chat.lengths import Encoder
from etude.data.chat.replies import split_thinking
from etude.data.chat.template import Template
from etude.data.stream import TaskStream
from etude.engine.decode.draw import Sampling
from etude.engine.load.frozen import load_frozen
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.mesh import Mesh
from etude.engine.model.forward import Model, unsharded_heads
from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import Episode, Group, Task, flatten, place
from etude.errors import TrainingError
from etude.metrics import Metrics
from etude.rewards.reward import Call, TrainerState
from etude.rewards.weighted import Rewards, record_totals, unpenalized_rewards
from etude.rollouts.player import Player, unplayed
from etude.rollouts.rollout import Rollout
from etude.system.signals import abandonable
from etude.teachers.roster import Teachers

T = TypeVar("T")


class _NotLoaded(TrainingError, AttributeError):
    """Explained in words, while `hasattr` still works."""


@dataclass
class RunState:
    settings: Settings
    steps: int
    policy: Policy
    player: Player
    rewards: Rewards
    stream: TaskStream

    teacher: Teachers = field(init=False)  # if the method says `uses_teacher`
    reference: Model = field(init=False)  # if it says `uses_reference`
    frozen: list[Model] = field(default_factory=list)
    step: int = 0  # steps finished
    metrics: Metrics = field(default_factory=Metrics)  # of the step or validation under way
    stop_reason: str | None = None
    # During a validation, the episodes of each call that has sampled.
    _rounds: list[list[Episode]] | None = None
    _attempts: tuple[int, Counter[Hashable]] = field(default_factory=lambda: (0, Counter()))

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in ("teacher", "reference"):
                raise _NotLoaded(f"run.{name} is not loaded. Give the method uses_{name} = True.")
            return object.__getattribute__(self, name)

    @property
    def mesh(self) -> Mesh:
        return self.policy.hardware.mesh

    @contextmanager
    def together(self) -> Iterator[None]:
        """Around slow work that is this rank's alone: a failure or a stop ends it on every rank."""
        with self.mesh.together(), abandonable():
            yield

    @property
    def template(self) -> Template:
        return self.player.template

    @property
    def validating(self) -> bool:
        return self._rounds is not None

    @contextmanager
    def validation(self) -> Iterator[list[list[Episode]]]:
        """Sample under the settings of `[eval]`, and leave the run as it was."""
        before = self.stream.position, self.stop_reason, self._attempts
        self._rounds, self._attempts = [], (self.step, Counter())
        try:
            yield self._rounds
        finally:
            self._rounds = None
            self.stream.position, self.stop_reason, self._attempts = before

    @contextmanager
    def environments(self) -> Iterator[None]:
        """Those that episodes open within it are closed at its end, when rewards have seen them."""
        try:
            yield
        finally:
            self.player.rollout.release()

    def take(self, count: int) -> list[Task]:
        """This rank's share of the next tasks."""
        return self.mesh.data.balanced(
            self.stream.take(count), lambda t: len(t.prompt_ids + t.reply_ids)
        )

    def peek(self, count: int) -> list[Task]:
        """What `take` would give."""
        tasks = self.take(count)
        self.stream.position -= count
        return tasks

    def encode(self, task: Task) -> Task:
        """A task of the method's own making, with the ids of the policy's template."""
        return Encoder(self.template, with_reply=bool(task.reply)).encode(task)

    def sample(
        self, tasks: Sequence[Task], size: int | None = None, sampling: Sampling | None = None
    ) -> list[Group]:
        """A group for each task, as the run's rollout plays it."""
        own = self.settings.sample
        size = size or (self.settings.eval.samples if self.validating else own.group_size)
        tasks = [task if task.prompt_ids else self.encode(task) for task in tasks]
        self._play(flatten(groups := unplayed(tasks, size)), sampling)
        if not (sampling or self.validating) and self.step + 1 < self.steps:
            with self.metrics.timing("sample"):
                self.player.sampler.expect(
                    lambda: flatten(unplayed(self.peek(own.prompts), size)), self._sampling
                )
        return groups

    def extend(self, episodes: Sequence[Episode], sampling: Sampling | None = None) -> None:
        """Sample one turn on from where each episode stands, such as after a tool's output."""
        self._play(episodes, sampling, Rollout())

    def _play(
        self, episodes: Sequence[Episode], sampling: Sampling | None, rollout: Rollout | None = None
    ) -> None:
        sampling = sampling or self._sampling
        if self._attempts[0] != self.step:
            self._attempts = self.step, Counter()
        # Draws are keyed, so asking for the same again would give the same again.
        attempts = self._attempts[1]
        for episode in episodes:
            key = (
                sampling,
                place(episode),
                hash((*episode.task.prompt_ids, *episode.completion_ids)),
            )
            episode.sampled.attempt = max(episode.sampled.attempt, attempts[key])
            attempts[key] = episode.sampled.attempt + 1
        if self._rounds is not None:
            self._rounds.append([*episodes])
            self.mesh.barrier()  # for `all_or_none`, before the sampler gathers weights
        with self.metrics.timing("sample"):
            with self.mesh.together():
                idle = self.player.play(episodes, sampling, rollout)
            rollout = rollout or self.player.rollout
            rollout.review(episodes, self.concat(rollout.reports(episodes)))
        if self.settings.env.active:
            self.metrics.tally("time/sampler_idle", idle)

    @property
    def _sampling(self) -> Sampling:
        settings, own = self.settings, self.settings.sample
        if self.validating:  # the same draws each time, so that a change is the model's
            drawn = settings.eval.temperature, settings.eval.top_p, settings.eval.top_k
            return Sampling(settings.eval_max_new_tokens, *drawn, settings.seed, stream=1)
        drawn = own.temperature, own.top_p, own.top_k
        return Sampling(own.max_new_tokens, *drawn, settings.seed, remember=MAX_KEPT)

    def score(self, groups: Sequence[Group]) -> None:
        """Set each episode's `scores` and `reward`."""
        state = TrainerState(self.step, self.steps, self.stream.epoch)
        with self.metrics.timing("score"):
            with self.together():
                verdicts = self.rewards.score(groups, Call(state, self.metrics))
            self.rewards.review(self.concat(verdicts))

    def keep_old_logprobs(self, episodes: Sequence[Episode]) -> None:
        """Find the policy's log-probs now, for the episodes that lack them."""
        due = [episode for episode in episodes if episode.old_logprobs is None]
        self.policy.keep_old_logprobs(due, self.settings.sample.temperature)

    def describe(self, groups: Sequence[Group], *, sampled: bool) -> None:
        """Log what the episodes are like, once credit has put any penalty into their rewards."""
        add = self.metrics.add
        record_totals(groups, self.metrics, self.concat(unpenalized_rewards(groups)))
        for episode in flatten(groups):
            add("completions/mean_length", episode.token_count)
            if episode.task.source and episode.reward is not None:
                add(f"sources/{episode.task.source}/reward", episode.reward)
            if sampled:
                for name, value in self.player.rollout.figures(episode).items():
                    add(name, value)
                add("completions/clipped_ratio", episode.hit_limit)
                if not math.isnan(episode.sampled.entropy):  # vLLM's greedy samples show none
                    add("entropy", episode.sampled.entropy, episode.token_count)
                self._describe_thinking(episode)

    def _describe_thinking(self, episode: Episode) -> None:
        """Its length is summed over the turns, and each thought counts as closed or not."""
        turns = self.template.replies(episode) if episode.played else [episode]
        lengths = [*map(self.template.thinking_length, turns)]
        self.metrics.add("thinking/mean_length", sum(lengths))
        for turn, length in zip(turns, lengths, strict=True):
            closed = split_thinking(turn.text)[1] is not None
            self.metrics.add("thinking/closed_ratio", closed and length > 0, length > 0)

    @torch.no_grad()
    def measure(
        self, name: str, per_token: Callable[[Batch], Tensor], groups: Sequence[Group], *also: str
    ) -> None:
        """Log the token mean of a function of the policy at temperature 1, without training.

        It counts towards the means named in `also` too.
        """
        own = Metrics()
        with unsharded_heads(self.frozen):
            accumulate(self.policy, Objective([Loss(lambda b: per_token(b).sum())]), groups, own)
        tokens = sum(episode.token_count for episode in flatten(groups))
        mean = Metrics.merged(self.gather(own)).values()["loss"]
        for each in (name, *also) if tokens else ():
            self.metrics.add(each, mean * tokens, tokens)

    def load(self, model: Any, tokenizer: Any = None, vocabulary: int | None = None) -> Model:
        """A frozen model on the fast path, with the policy's vocabulary unless given another."""
        source = model if isinstance(model, Source) else Source.find("model", model, tokenizer)
        policy, vocabulary = self.policy, vocabulary or self.policy.head.vocabulary
        loaded = load_frozen(
            source, policy.hardware, vocabulary, policy.token_budget, self.settings.frozen
        )
        self.frozen.append(loaded)
        return loaded

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        return self.mesh.data.gather(value)

    def concat(self, values: Sequence[T]) -> list[T]:
        """Every rank's values in one list."""
        return self.mesh.data.concat(values)

    def stop(self, reason: str) -> None:
        """Finish the run after this step."""
        self.stop_reason = reason
