"""From scores to advantages."""

from collections.abc import Sequence

import torch
from torch import Tensor


def group_advantages(
    returns: Tensor, normalize_std: bool, leave_one_out: bool = False, turns: Sequence[int] = ()
) -> Tensor:
    """A = R − mean(R), optionally ÷ (std(R) + 1e-4). GRPO, arXiv 2402.03300.

    returns: one for each episode of a group or, with `turns`, that many for each (2507.11948).
    With `leave_one_out`, the mean is the other episodes' (RLOO). Equal returns give exactly 0,
    where rounding in the mean would leave noise for the division to blow up.
    """
    if (returns == returns[:1]).all():
        return torch.zeros_like(returns)
    centred = returns - returns.mean()
    if leave_one_out:  # the others' sum is minus an episode's own, now that all sum to 0
        parts = centred.split([*turns] or 1)
        centred = torch.cat([part + part.sum() / (len(returns) - len(part)) for part in parts])
    return centred / (returns.std() + 1e-4) if normalize_std else centred


def distillation_advantages(logprobs: Tensor, teacher_logprobs: Tensor) -> Tensor:
    """A = log q − log p, detached. Thinking Machines, "On-Policy Distillation" (2025)."""
    return (teacher_logprobs - logprobs).detach()


def discounted_sums(values: Tensor, discount: float) -> Tensor:
    """out[t] = Σ_k discount^k · values[t + k]. values: [tokens]."""
    sums = values.tolist()
    for t in reversed(range(len(sums) - 1)):
        sums[t] += discount * sums[t + 1]
    return values.new_tensor(sums)


def generalized_advantages(
    rewards: Tensor, values: Tensor, discount: float, decay: float
) -> Tensor:
    """A[t] = Σ_k (γλ)^k·δ[t + k], δ[t] = r[t] + γ·V[t + 1] − V[t]. GAE, arXiv 1506.02438.

    rewards, values: [tokens]. The value after the last token is 0.
    """
    following = torch.cat([values[1:], values.new_zeros(1)])
    return discounted_sums(rewards + discount * following - values, discount * decay)


def whitened(values: Tensor, population: Tensor) -> Tensor:
    """(x − mean) / √(variance + 1e-8), with the mean and variance of `population`."""
    if (population == population[:1]).all():
        return torch.zeros_like(values)
    return (values - population.mean()) * (population.var() + 1e-8).rsqrt()


def overlong_penalty(length: int, limit: int, fraction: float) -> float:
    """Rises from 0 to 1 over the last `fraction` of the length limit. DAPO, arXiv 2503.14476."""
    return min(1.0, max(0.0, 1 - (limit - length) / (fraction * limit)))
