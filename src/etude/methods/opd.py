"""On-policy distillation: the student samples, and a teacher grades every token."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from etude.engine.batch import Batch
from etude.engine.gradients import Loss
from etude.engine.model import pick
from etude.episode import Episode, Group, Task, flatten
from etude.methods.method import Method
from etude.objectives.advantages import discounted_sums, distillation_advantages
from etude.objectives.divergences import divergence, kl
from etude.objectives.policy import probability_ratio
from etude.section import Section


class OPDSettings(Section):
    divergence: Literal["sampled", "reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    top_k: int = Field(0, ge=0)
    jsd_beta: float = Field(0.5, gt=0, lt=1)
    kl_coef: float = Field(1.0, gt=0)
    discount: float = Field(0.0, ge=0, le=1)

    def unused(self) -> dict[str, str]:
        keys = ["top_k"] if self.divergence == "sampled" else ["kl_coef", "discount"]
        keys += [] if self.divergence == "jsd" else ["jsd_beta"]
        return dict.fromkeys(keys, f"opd.divergence is '{self.divergence}'")


class OPD(Method):
    Settings = OPDSettings
    options: OPDSettings
    uses_teacher = True

    def credit(self, groups: list[Group]) -> list[Group]:
        episodes = flatten(groups)
        if self.options.divergence != "sampled":
            self._keep_teacher_states(episodes)
            return groups
        for episode, logprobs in zip(episodes, self.run.teacher.logprobs(episodes), strict=True):
            episode.teacher_logprobs = logprobs
            episode.advantages = torch.zeros_like(logprobs)
        if self.options.discount:
            self._discount(episodes)
        return groups

    def _keep_teacher_states(self, episodes: list[Episode]) -> None:
        for episode, hidden in zip(episodes, self.run.teacher.hidden_states(episodes), strict=True):
            episode.teacher_hidden = hidden
            # Filled in by the loss, which runs the teacher's head anyway.
            episode.teacher_logprobs = torch.zeros(len(hidden))

    def _discount(self, episodes: list[Episode]) -> None:
        """A token's advantage now depends on later ones, so it cannot wait for the loss."""
        own = self.run.policy.logprobs(episodes, self.settings.sample.temperature)
        for episode, logprobs in zip(episodes, own, strict=True):
            assert episode.teacher_logprobs is not None
            episode.old_logprobs = logprobs
            immediate = distillation_advantages(logprobs, episode.teacher_logprobs)
            immediate = immediate * torch.tensor(episode.trainable)
            episode.advantages = self.options.kl_coef * discounted_sums(
                immediate, self.options.discount
            )

    def losses(self) -> Sequence[Loss]:
        per_token = self._sampled if self.options.divergence == "sampled" else self._whole
        return [Loss(lambda batch: (per_token(batch) * self.importance_weights(batch)).sum())]

    def _sampled(self, batch: Batch) -> Tensor:
        teacher_logprobs = batch.gather(lambda episode: episode.teacher_logprobs)
        immediate = distillation_advantages(batch.old_logprobs, teacher_logprobs)
        batch.log("teacher_kl", -immediate)
        if self.options.discount:
            advantages = batch.gather(lambda episode: episode.advantages)
        else:
            advantages = self.options.kl_coef * immediate
            batch.store(lambda episode: episode.advantages, advantages)
        return -advantages * probability_ratio(batch.logprobs, batch.old_logprobs)

    def _whole(self, batch: Batch) -> Tensor:
        options = self.options

        def compare(student: Tensor, teacher: Tensor, ids: Tensor) -> Tensor:
            loss = divergence(
                options.divergence, student, teacher, beta=options.jsd_beta, top_k=options.top_k
            )
            exact = options.divergence == "reverse_kl" and not options.top_k
            reverse_kl = loss.detach() if exact else kl(student.detach(), teacher)
            return torch.stack([loss, reverse_kl, pick(teacher, ids)], dim=-1)

        results = batch.over_vocabulary(compare, self.run.teacher.distribution(), batch.token_ids)
        loss, reverse_kl, teacher_logprobs = results.unbind(-1)
        batch.log("teacher_kl", reverse_kl)
        batch.store(lambda episode: episode.teacher_logprobs, teacher_logprobs)
        return loss

    def validate(self, tasks: Sequence[Task], groups: list[Group]) -> None:
        def reverse_kl(batch: Batch) -> Tensor:
            return batch.over_vocabulary(kl, self.run.teacher.distribution(temperature=1.0))

        self._keep_teacher_states(flatten(groups))
        self.run.measure("teacher_kl", reverse_kl, groups)
