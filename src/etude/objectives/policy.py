"""Policy-gradient losses. Arguments and results are [tokens], unless they say otherwise."""

import torch
from torch import Tensor

# exp(20) is about 5e8: far beyond any useful ratio, and far from overflow.
_LOG_RATIO_LIMIT = 20.0


def _log_ratio(numerator: Tensor, denominator: Tensor | float) -> Tensor:
    return (numerator - denominator).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor | float = 0.0) -> Tensor:
    """r = exp(log p − log p_old)."""
    return _log_ratio(logprobs, old_logprobs).exp()


def clipped_loss(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Tensor:
    """−min(r·A, clip(r, 1 − low, 1 + high)·A). PPO, arXiv 1707.06347.

    Where A < 0 that has no limit, so `dual` caps the ratio there too. arXiv 1912.09729.
    """
    capped = ratio.clamp(max=dual).where(advantages < 0, ratio) if dual else ratio
    return -torch.minimum(capped * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def bounded_importance(log_ratio: Tensor, floor: float, cap: float, mask: bool = False) -> Tensor:
    """clip(ratio, floor, cap), detached; or with `mask`, 0 where that would change it."""
    ratio = probability_ratio(log_ratio.detach())
    bounded = ratio.clamp(floor, cap)
    return ratio * (ratio == bounded) if mask else bounded


def within_change(logprobs: Tensor, sampled: Tensor, limit: float) -> Tensor:
    """|p − p_sampler| ≤ limit, whichever way the token moved."""
    return (logprobs.exp() - sampled.exp()).abs() <= limit


def with_rest(logprobs: Tensor, listed: Tensor) -> Tensor:
    """[tokens, k] → [tokens, k + 1]: the last is the log-prob of all that is not `listed`."""
    rest = 1 - (logprobs.exp() * listed).sum(-1, keepdim=True)
    return torch.cat([logprobs, rest.clamp(min=1e-5).log()], -1)  # any less is mostly rounding


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """k3 = exp(d) − d − 1 with d = log p_ref − log p: an estimate of KL(p‖p_ref).

    As a loss, multiply it by the probability ratio. Alone, its gradient is the forward KL's.
    """
    difference = _log_ratio(reference_logprobs, logprobs)
    return difference.expm1() - difference


def sequence_ratio(logprobs: Tensor, mean_log_ratio: Tensor, power: Tensor | int) -> Tensor:
    """On each token, its sequence's ratio: exp(power × the mean log-ratio, which is detached).

    Each token carries its own share of the gradient, so that the mean over a sequence has the
    ratio's. A power of 1 is GSPO's geometric mean (arXiv 2507.18071), and the length is RLOO's.
    """
    return probability_ratio(power * (mean_log_ratio + (logprobs - logprobs.detach())))


def cispo_loss(ratio: Tensor, advantages: Tensor, logprobs: Tensor, cap: float) -> Tensor:
    """−min(r, cap)·A·log p, with the ratio detached. arXiv 2506.13585."""
    return -ratio.clamp(max=cap).detach() * advantages * logprobs


def reweighted(values: Tensor, weights: Tensor) -> Tensor:
    """The same values, with their gradients weighted: for a loss that is no sum over tokens."""
    return values.detach() + weights * (values - values.detach())


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """½·max((V − R)², (V clipped to within `clip` of its old value − R)²). 0 does not clip."""
    clipped = values.clamp(old_values - clip, old_values + clip) if clip else values
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def adapted_kl_coef(coefficient: float, kl: float, target: float, share: float) -> float:
    """c·(1 + clip(KL/target − 1, ±0.2)·share), where share = batch/horizon. arXiv 1909.08593."""
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * share)
