"""What the methods share that judge the data's own replies: DPO on pairs, KTO and reward models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from etude.data.checking import hashed
from etude.engine import ranks
from etude.engine.model.forward import heads_at_hand
from etude.engine.update.gradients import Objective, accumulate
from etude.episode import Episode, Group
from etude.methods.anchor import Anchored
from etude.methods.method import Method
from etude.metrics import Metrics


class Remembering(Anchored):
    """The data's replies come round again, so the reference reads each only once."""

    def setup(self) -> None:
        super().setup()
        self._remembered: dict[int, float] = {}  # the same on every rank

    def read_reference(self, episodes: Sequence[Episode]) -> None:
        """Only a reply's total is kept, so each of its tokens gets the mean."""
        if self.samples or self.options.reference_refresh:
            return super().read_reference(episodes)
        keys = [*map(_key, episodes)]
        new = {key: e for key, e in zip(keys, episodes, strict=True) if key not in self._remembered}
        super().read_reference([*new.values()])
        self._remembered.update(ranks.pooled([(key, _total(e)) for key, e in new.items()]))
        for key, episode in zip(keys, episodes, strict=True):
            mean = self._remembered[key] / episode.token_count
            episode.reference_logprobs = torch.full((len(episode.completion_ids),), mean)

    def state_dict(self) -> dict[str, Any]:
        if not self._remembered:
            return super().state_dict()
        # In another batch they would round otherwise, and a resumed run would differ.
        keys = torch.from_numpy(np.fromiter(self._remembered, np.int64))
        totals = torch.from_numpy(np.fromiter(self._remembered.values(), np.float64))
        return super().state_dict() | {"remembered": [keys, totals]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._remembered = dict(
            zip(*(x.tolist() for x in state.get("remembered", ())), strict=True)
        )


def _key(episode: Episode) -> int:
    prompts = [(branch.task.prompt_ids, [*branch.task.images]) for branch in episode.branches]
    return hashed(prompts, episode.completion_ids, episode.trainable, episode.task.held_out) >> 1


def _total(episode: Episode) -> float:
    assert episode.reference_logprobs is not None
    return float(episode.reference_logprobs[torch.tensor(episode.trainable)].double().sum())


@torch.no_grad()
def measure_losses(method: Method, groups: list[Group]) -> None:
    """Validate on what training would make of the groups, with all that the losses log."""
    run, own = method.run, Metrics()
    groups = method.credit(groups)
    method.before_update(groups)
    with heads_at_hand(run.frozen):
        accumulate(run.policy, Objective(method.losses(), unit=method.unit), groups, own)
    # A loss is a mean over this batch already, which must weigh as much as it has rows.
    for name, mean in Metrics.merged(ranks.gather(own)).values().items():
        if not name.startswith("moe/"):
            run.metrics.add(name, mean * len(groups), len(groups))
