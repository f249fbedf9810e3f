"""Which version of the model teaches: a moving average, the initial, the live, or a mix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.engine.model.ema import EmaWeights
from etude.engine.update.batch import Batch, Distribution
from etude.episode import Episode
from etude.methods.sdpo.settings import SDPOSettings
from etude.methods.watching import Measures, compare, reverse_kl
from etude.objectives.divergences import geometric_mixture
from etude.run_state import RunState


@dataclass(frozen=True)
class Lesson:
    """Some of an episode's tokens, and what the teacher reads before them."""

    tokens: range
    prompt: tuple[int, ...]


def lessons(episode: Episode) -> Sequence[Lesson]:
    own: Sequence[Lesson] = episode.extras.get("lessons", ())
    return own


class SelfTeacher:
    def __init__(self, options: SDPOSettings, run: RunState) -> None:
        self._rate, self._policy = options.teacher_rate, run.policy
        self._average = EmaWeights(run.policy) if options.teacher == "ema" else None
        self._models = [self._average.model] if self._average else []
        self._models += [run.reference] if options.teacher in ("frozen", "trust_region") else []
        self._models += [run.policy] if options.teacher in ("live", "trust_region") else []
        if (
            options.teacher in ("frozen", "trust_region")
            and run.reference.root is not run.policy.root
        ):
            run.frozen.append(run.reference)  # the loss uses its head
        self._readers = [partial(self._states, number) for number in range(len(self._models))]

    def read(self, episodes: Sequence[Episode]) -> None:
        """Run the teacher on each episode's lessons, unless it already has."""
        every = [(episode, lesson) for episode in episodes for lesson in lessons(episode)]
        # Side by side, prompts that begin alike land in one micro-batch, which shares their start.
        every.sort(key=lambda pair: pair[1].prompt)
        for number, model in enumerate(self._models):
            key, live = f"teacher_states_{number}", model is self._policy
            due = [(e, lesson) for e, lesson in every if live or key not in e.extras]
            parts = [
                Episode(e.task, completion_ids=[e.completion_ids[n] for n in lesson.tokens])
                for e, lesson in due
            ]
            states = model.hidden_states(parts, [lesson.prompt for _, lesson in due])
            for (episode, lesson), own in zip(due, states, strict=True):
                if len(own) == len(episode.completion_ids):
                    episode.extras[key] = own
                    continue
                if key not in episode.extras:
                    episode.extras[key] = own.new_zeros(len(episode.completion_ids), own.shape[1])
                episode.extras[key][lesson.tokens.start : lesson.tokens.stop] = own

    def _states(self, number: int, episode: Episode) -> Tensor:
        """An episode with no lesson may share a batch, for GRPO's sake."""
        if (states := episode.extras.get(f"teacher_states_{number}")) is not None:
            return torch.as_tensor(states)
        blank = torch.zeros(self._policy.width, dtype=self._policy.hardware.dtype)
        return blank.expand(len(episode.completion_ids), -1)

    def compare(
        self, batch: Batch, measures: Measures = reverse_kl, temperature: float = 1.0
    ) -> Sequence[Tensor]:
        def mixed(teacher: Tensor, live: Any = None) -> Tensor:
            return teacher if live is None else geometric_mixture(teacher, live, self._rate)

        teachers = [
            Distribution(model.head, reader, temperature)
            for model, reader in zip(self._models, self._readers, strict=True)
        ]
        return compare(batch, teachers, measures, mixed)

    def follow(self) -> None:
        if self._average:
            self._average.follow(self._rate)

    def state(self) -> list[Tensor]:
        return self._average.weights if self._average else []

    def load(self, state: Sequence[Tensor]) -> None:
        if self._average:
            self._average.load(state)
