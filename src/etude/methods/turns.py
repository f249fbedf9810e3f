"""Credit by turn: what each of the policy's turns earned, and what followed from it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.episode import Episode, Group, rounding
from etude.objectives.advantages import discounted_sums
from etude.rewards.environment import EnvReward
from etude.rewards.weighted import Rewards


def turn_rewards(episode: Episode, total: float, rewards: Rewards) -> Tensor:
    """`total` over the policy's turns: each has its own reward, and the last has the rest too."""
    weight = sum(
        entry.weight
        for entry in rewards.entries
        if isinstance(entry.reward, EnvReward) and episode.scores[entry.name].value is not None
    )
    own = torch.tensor([weight * turn.reward for turn in episode.policy_turns], dtype=torch.float64)
    if (penalties := episode.extras.get("kl_penalties")) is not None:  # each turn pays its own
        parts = penalties.split([len(turn.tokens) for turn in episode.policy_turns])
        own -= own.new_tensor([float(part.sum()) for part in parts])
    own[-1:] = total - own[:-1].sum()
    return own


def turn_returns(group: Group, rewards: Rewards, discount: float) -> list[Tensor]:
    """For each scored episode, each turn's discounted return. arXiv 2507.11948."""
    earned = (turn_rewards(e, e.reward, rewards) for e in group if e.reward is not None)
    return [discounted_sums(own, discount) for own in earned]


def returns_differ(group: Group, returns: Sequence[Tensor]) -> bool:
    """False if the episodes went alike turn for turn, or if every turn has the same return."""
    if len(returns := [own for own in returns if len(own)]) < 2:
        return False
    everyone, first = torch.cat(returns), returns[0]
    noise = rounding(group, everyone.tolist())
    alike = all(own.shape == first.shape and (own - first).abs().max() <= noise for own in returns)
    return not alike and bool(everyone.max() - everyone.min() > noise)


def over_turns(episode: Episode, values: Tensor) -> Tensor:
    """[the policy's turns] → [tokens], with 0 for what the policy did not write."""
    spread = torch.zeros(len(episode.completion_ids))
    for turn, value in zip(episode.policy_turns, values, strict=True):
        spread[turn.tokens.start : turn.tokens.stop] = value
    return spread
