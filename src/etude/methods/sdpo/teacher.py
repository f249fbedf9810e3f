"""Which version of the model teaches: a moving average, the initial, the live, or a mix."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from etude.engine.model.ema import EmaWeights
from etude.engine.update.batch import Batch, Distribution
from etude.episode import Episode
from etude.methods.sdpo.prompts import Hinted, hinted_spans
from etude.methods.sdpo.settings import SDPOSettings
from etude.methods.watching import Divergence, compare
from etude.objectives.divergences import geometric_mixture
from etude.run_state import RunState


class SelfTeacher:
    def __init__(self, options: SDPOSettings, run: RunState) -> None:
        self._rate, self._policy = options.teacher_rate, run.policy
        self.average = EmaWeights(run.policy) if options.teacher == "ema" else None
        self._models = [self.average.model] if self.average else []
        if options.uses_initial_model:
            self._models.append(run.reference)
            if run.reference.root is not run.policy.root:
                run.frozen.append(run.reference)  # the loss uses its head
        self._models += [run.policy] if options.teacher in ("live", "trust_region") else []
        self._readers = [partial(_states, number) for number in range(len(self._models))]

    def read(self, episodes: Sequence[Episode]) -> None:
        """Run the teacher on each episode's hinted spans. Only the live model reads them again."""
        every = [(episode, span) for episode in episodes for span in hinted_spans(episode)]
        # Side by side, prompts that begin alike land in one micro-batch, which shares their start.
        every.sort(key=lambda pair: pair[1].prompt)
        for number, model in enumerate(self._models):
            live = model is self._policy
            due = [(e, span) for e, span in every if live or number not in e.credit[Hinted].states]
            parts = [
                Episode(e.task, completion_ids=[e.completion_ids[n] for n in span.tokens])
                for e, span in due
            ]
            found = model.hidden_states(parts, [span.prompt for _, span in due])
            for (episode, span), hidden in zip(due, found, strict=True):
                states = episode.credit[Hinted].states
                if number not in states:
                    states[number] = hidden.new_zeros(len(episode.completion_ids), hidden.shape[1])
                states[number][span.tokens.start : span.tokens.stop] = hidden

    def compare(
        self, batch: Batch, loss: Divergence | None = None, temperature: float = 1.0
    ) -> Sequence[Tensor]:
        def mixed(teacher: Tensor, live: Any = None) -> Tensor:
            return teacher if live is None else geometric_mixture(teacher, live, self._rate)

        teachers = [
            Distribution(model.head, self._policy.width, reader, temperature)
            for model, reader in zip(self._models, self._readers, strict=True)
        ]
        return compare(batch, teachers, loss, mixed)


def _states(number: int, episode: Episode) -> Tensor | None:
    """An episode with no hint may share a batch, for GRPO's sake."""
    return hinted.states[number] if (hinted := episode.credit.get(Hinted)) else None
