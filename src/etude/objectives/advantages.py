"""From scores to advantages."""

import torch
from torch import Tensor


def group_advantages(rewards: Tensor, normalize_std: bool) -> Tensor:
    """A = R − mean(R), optionally ÷ (std(R) + 1e-4). GRPO, arXiv 2402.03300.

    rewards: [group]. Equal rewards give exactly 0, where rounding in the mean would leave noise
    for the division to blow up.
    """
    if (rewards == rewards[:1]).all():
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / (rewards.std() + 1e-4) if normalize_std else centred


def distillation_advantages(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """A = log q − log p, detached. Thinking Machines, "On-Policy Distillation" (2025)."""
    return (teacher_logprobs - logprobs).detach()


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """out[t] = Σ_k discount^k · values[t + k]. values: [tokens]."""
    sums = values.tolist()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += discount * sums[t + 1]
    return values.new_tensor(sums)
