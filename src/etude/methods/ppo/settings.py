"""The `[ppo]` table."""

from typing import Literal

from pydantic import Field

from etude.config.section import Named
from etude.methods.tables import AnchorSettings


class PPOSettings(AnchorSettings):
    critic: Named = "head"
    """`head`, a value head on the policy; `copy`, one on a copy of the initial policy; or one on a
    causal model of yours with the same vocabulary."""
    critic_lr: float | None = Field(None, gt=0)
    """For the value head, and for a critic model, which has its own optimiser and takes `[lora]`
    too. Default: `optim.lr`."""
    value_coef: float = Field(0.1, gt=0)
    """For `head`: the weight of the value loss, ½·(V − R)²."""
    value_clip: float = Field(0.2, ge=0)
    """How far a value may move in a batch's updates before it is clipped. 0 turns this off."""
    discount: float = Field(1.0, ge=0, le=1)
    """GAE's γ."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """GAE's λ."""
    whiten: bool = True
    """Give the whole batch's advantages mean 0 and variance 1."""
    clip_low: float = Field(0.2, gt=0, le=1)
    """The ratio is clipped at 1 − `clip_low`. Clipping needs several updates per batch."""
    clip_high: float = Field(0.2, gt=0)
    """The ratio is clipped at 1 + `clip_high`."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, the ratio is also clipped at this. 3 is usual."""
    kl_reward_coef: float = Field(0.2, ge=0)
    """c at the start, in each token's reward −c·(log p − log p_ref). The default suits scores that
    spread over a few units, such as logits."""
    kl_control: Literal["adaptive", "fixed"] = "adaptive"
    """`adaptive` sets c ← c·(1 + clip(KL/target − 1, ±0.2)·batch/horizon) after each batch."""
    kl_target: float = Field(6.0, gt=0)
    """For `adaptive`: the target, in nats per sequence."""
    kl_horizon: int = Field(10_000, ge=1)
    """For `adaptive`: the horizon, in samples."""
    missing_end_penalty: float = Field(0.0, ge=0)
    """Comes off the score of a sample that hits the length limit."""
    stop_kl: float | None = Field(None, gt=0)
    """Skip a batch's remaining updates after one whose `approx_kl` is above this."""

    @property
    def anchored(self) -> bool:
        return self.kl_reward_coef > 0

    @property
    def adapts(self) -> bool:
        return self.anchored and self.kl_control == "adaptive"

    @property
    def shares_body(self) -> bool:
        return isinstance(self.critic, str) and self.critic == "head"

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.adapts:
            unused |= dict.fromkeys(["kl_target", "kl_horizon"], "the KL coefficient is fixed")
        if not self.anchored:
            unused["kl_control"] = "ppo.kl_reward_coef is 0"
        if not self.shares_body:
            unused["value_coef"] = "the critic has its own optimiser; see ppo.critic_lr"
        return unused
