"""The methods' tables of the config, apart from the methods so that they need no torch."""

from typing import Literal

from pydantic import Field

from etude.config.section import Named, Section


class AnchorSettings(Section):
    entropy_coef: float = Field(0.0, ge=0)
    """The weight of a bonus on the whole distribution's entropy, per token."""
    reference_refresh: int = Field(0, ge=0)
    """Every so many steps, the reference becomes the policy. 0 keeps the initial model."""

    @property
    def anchored(self) -> bool:
        """Whether anything compares the policy with its reference."""
        return True

    def unused(self) -> dict[str, str]:
        return {} if self.anchored else {"reference_refresh": "no KL term has a weight"}


class GRPOSettings(AnchorSettings):
    normalize_std: bool = True
    """Divide advantages by the group's standard deviation + 1e-4."""
    leave_one_out: bool = False
    """The baseline is the mean of the group's other samples."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """Over each sequence, then sequences; over all tokens; or by sequences × `max_new_tokens`."""
    ratio: Literal["token", "sequence_mean", "sequence"] = "token"
    """Each token's own; the geometric mean of a sequence's; or their product."""
    loss: Literal["clip", "cispo"] = "clip"
    """With the ratio r, −min(r·A, clip(r)·A); or −min(r, `cispo_cap`)·A·log p, with r detached."""
    clip_low: float = Field(0.2, gt=0, le=1)
    """The ratio is clipped at 1 − `clip_low`. Clipping needs several updates per batch."""
    clip_high: float = Field(0.2, gt=0)
    """The ratio is clipped at 1 + `clip_high`."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, the ratio is also clipped at this. 3 is usual."""
    cispo_cap: float = Field(5.0, ge=1)
    """For `cispo`: the largest ratio that weights a token."""
    kl_coef: float = Field(0.0, ge=0)
    """The weight, in the loss, of r·k3, whose gradient is the per-position reverse KL's."""
    kl_reward_coef: float = Field(0.0, ge=0)
    """The weight of Σ(log p − log p_ref), taken off the reward before centring."""
    resample: int = Field(0, ge=0, le=1000)
    """Up to this many more rounds of new prompts replace the groups whose scores are all equal."""
    overlong_fraction: float = Field(0.0, ge=0, le=1)
    """Over this last share of `max_new_tokens`, a penalty on the score rises from 0."""
    overlong_penalty: float = Field(1.0, gt=0)
    """That penalty at the length limit."""

    @property
    def anchored(self) -> bool:
        return bool(self.kl_coef or self.kl_reward_coef)

    def unused(self) -> dict[str, str]:
        keys = ["cispo_cap"] if self.loss == "clip" else ["clip_low", "clip_high", "dual_clip"]
        unused = super().unused() | dict.fromkeys(keys, f"grpo.loss is '{self.loss}'")
        if not self.overlong_fraction:
            unused["overlong_penalty"] = "grpo.overlong_fraction is 0"
        return unused


class DPOSettings(AnchorSettings):
    loss: Literal["sigmoid", "robust", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    """[How a pair is compared](preferences.md#dpo). The last two need no reference."""
    beta: float = Field(0.1, gt=0)
    """β, which scales a reply's log-ratio to the reference. Default: 0.1; for `simpo`, 2."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For `sigmoid`, `robust` and `simpo`: the share of pairs thought to be the wrong way round."""
    margin: float = Field(0.5, ge=0)
    """For `simpo`: γ, by which the chosen reply should lead."""
    length_normalize: bool = False
    """Divide each reply's log-ratio by its length. This wants a `beta` of 1 or more."""
    nll_coef: float = Field(0.0, ge=0)
    """The weight of SFT's loss on the chosen replies. Default: 0; for `orpo`, 1."""

    @property
    def anchored(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    def unused(self) -> dict[str, str]:
        keys = ["label_smoothing"] * (self.loss in ("hinge", "ipo", "orpo"))
        keys += ["margin"] * (self.loss != "simpo") + ["reference_refresh"] * (not self.anchored)
        keys += ["length_normalize"] * (self.loss in ("ipo", "simpo", "orpo"))
        return dict.fromkeys(keys, f"dpo.loss is '{self.loss}'")


class KTOSettings(AnchorSettings):
    beta: float = Field(0.1, gt=0)
    """β, which scales a reply's log-ratio to the reference."""
    good_weight: float = Field(1.0, gt=0)
    """The weight of a good reply's loss. Raise it if good ones are rare."""
    bad_weight: float = Field(1.0, gt=0)
    """The weight of a bad reply's loss."""


class RewardModelSettings(Section):
    center_coef: float = Field(0.0, ge=0)
    """The weight of (chosen + rejected)², which keeps scores near 0. 0.01 is usual."""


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

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.adapts:
            unused |= dict.fromkeys(["kl_target", "kl_horizon"], "the KL coefficient is fixed")
        if not self.anchored:
            unused["kl_control"] = "ppo.kl_reward_coef is 0"
        if not (isinstance(self.critic, str) and self.critic == "head"):
            unused["value_coef"] = "the critic has its own optimiser; see ppo.critic_lr"
        return unused


class OPDSettings(Section):
    divergence: Literal["sampled", "reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """For student p and teacher q, `reverse_kl` is KL(p‖q), `forward_kl` is KL(q‖p), and `sampled`
    estimates the first from the sampled tokens. A teacher with another tokenizer always uses
    `sampled`. With such a teacher or a remote one it is the default, unless a `top_k` or
    `on_policy` asks for more."""
    top_k: int = Field(0, ge=0)
    """Compare only the top k tokens and one bucket for the rest. 0 compares all of a local
    teacher's."""
    jsd_beta: float = Field(0.5, gt=0, lt=1)
    """β in β·KL(q‖m) + (1−β)·KL(p‖m), with m = (1−β)·p + β·q."""
    kl_coef: float = Field(1.0, gt=0)
    """For `sampled`: a token's advantage is `kl_coef`·(log q − log p)."""
    discount: float = Field(0.0, ge=0, le=1)
    """For `sampled`: add later tokens' advantages, discounted by this."""
    reward_weight: float = Field(0.0, ge=0)
    """The weight of a task reward, less its group's mean. With 0, rewards are only reported."""
    on_policy: float = Field(1.0, ge=0, le=1)
    """The share of prompts that the student samples for. The others take the data's replies."""

    def unused(self) -> dict[str, str]:
        keys = ["top_k"] if self.divergence == "sampled" else ["kl_coef", "discount"]
        keys += [] if self.divergence == "jsd" else ["jsd_beta"]
        return dict.fromkeys(keys, f"opd.divergence is '{self.divergence}'")
