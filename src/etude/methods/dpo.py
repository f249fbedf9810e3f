"""Online DPO (arXiv 2402.04792): prefer each group's best sample to its worst."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.engine.update.batch import Batch
from etude.engine.update.gradients import Loss
from etude.episode import Episode, Group, Task, differs, flatten
from etude.methods.anchor import Anchored
from etude.methods.tables import DPOSettings
from etude.objectives.policy import preference_loss, reweighted


def _chosen(episode: Episode) -> bool:
    return episode.logged.get("pair") == "chosen"


class DPO(Anchored):
    name = "dpo"
    Settings = DPOSettings
    options: DPOSettings
    compares_samples = True
    unit = "group"

    def credit(self, groups: list[Group]) -> list[Group]:
        pairs = []
        for group in self.scored(groups):
            ranked = sorted(group, key=lambda episode: episode.unpenalized)
            tied = not differs(group)
            self.run.metrics.tally("dpo/dropped_ties", tied)
            if not tied:
                pairs.append([best := ranked[-1], worst := ranked[0]])
                best.logged["pair"], worst.logged["pair"] = "chosen", "rejected"
                self.run.metrics.add("dpo/score_margin", best.unpenalized - worst.unpenalized)
        self.read_reference(flatten(pairs))
        return pairs

    def losses(self) -> Sequence[Loss]:
        def nll(batch: Batch) -> Tensor:
            weights = self.importance_weights(batch) * batch.gather(_chosen)
            return -self.options.nll_coef * (batch.full_logprobs * weights).sum()

        extra = [Loss(nll, lambda e: e.token_count * _chosen(e), "nll")] * bool(
            self.options.nll_coef
        )
        return [Loss(self._preference, _chosen), *extra, *self.entropy_bonus()]

    def _preference(self, batch: Batch) -> Tensor:
        logprobs = reweighted(batch.full_logprobs, self.importance_weights(batch))
        ratios = logprobs - batch.gather(lambda episode: episode.reference_logprobs)
        sums = batch.sum_per_episode(ratios)
        batch.log("kl", ratios)
        batch.log("kl_per_sequence", sums)
        if self.options.length_normalize:
            sums = sums / torch.tensor([e.token_count for e in batch.episodes], device=sums.device)
        chosen, rejected = (self.options.beta * sums).view(-1, 2).T
        batch.log("rewards/chosen", chosen)
        batch.log("rewards/rejected", rejected)
        batch.log("rewards/margins", chosen - rejected)
        batch.log("rewards/accuracies", chosen > rejected)
        return preference_loss(chosen, rejected).sum()

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        self.drift([episode for episode in flatten(groups) if episode.token_count])
