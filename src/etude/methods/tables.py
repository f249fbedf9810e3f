"""Some methods' tables, apart from those methods so that they need no torch."""

from typing import Literal

from pydantic import Field

from etude.config.section import Section
from etude.errors import InputError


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

    def refuse_conflicts(self) -> None:
        """Not a validator, as a preset's defaults are applied after validation."""
        both_given = {"kl_coef", "kl_reward_coef"} <= self.model_fields_set
        if self.kl_coef and self.kl_reward_coef and not both_given:
            raise InputError(
                "This preset takes a KL penalty off the reward, and grpo.kl_coef would put a "
                "second in the loss. Set grpo.kl_reward_coef instead; or set both, to have both."
            )
        if self.ratio != "token" and self.loss == "cispo":
            raise InputError(
                "grpo.loss='cispo' caps each token's own ratio. Use grpo.ratio='token'."
            )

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

    @property
    def averages(self) -> bool:
        return self.length_normalize or self.loss in ("ipo", "simpo", "orpo")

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
