"""Policy-gradient losses. Every argument and result is [tokens]."""

import torch
from torch import Tensor

# exp(20) is about 5e8: far beyond any useful ratio, and far from overflow.
_LOG_RATIO_LIMIT = 20.0


def _log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator - denominator).clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)


def probability_ratio(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """r = exp(log p − log p_old)."""
    return _log_ratio(logprobs, old_logprobs).exp()


def clipped_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """−min(r·A, clip(r, 1 − low, 1 + high)·A). PPO, arXiv 1707.06347."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def truncated_importance(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """min(p_old / p_sampler, cap), detached: corrects for a sampler unlike the trainer."""
    return probability_ratio(old_logprobs, sampler_logprobs).clamp(max=cap).detach()


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """k3 = exp(d) − d − 1 with d = log p_ref − log p: an estimate of KL(p‖p_ref).

    As a loss, multiply it by the probability ratio. Alone, its gradient is the forward KL's.
    """
    difference = _log_ratio(reference_logprobs, logprobs)
    return difference.expm1() - difference
