"""The `[opd]` table."""

from typing import Literal

from pydantic import Field

from etude.config.section import Section
from etude.config.tables import Settings
from etude.errors import InputError


class OPDSettings(Section):
    divergence: Literal["sampled", "reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """For student p and teacher q, `reverse_kl` is KL(p‖q), `forward_kl` is KL(q‖p), and `sampled`
    estimates the first from the sampled tokens. A remote teacher, or one with another tokenizer,
    allows only `sampled`, which is then the default."""
    top_k: int = Field(0, ge=0)
    """Compare only the top k tokens and one bucket for the rest. 0 compares all."""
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

    def refuse_conflicts(self, settings: Settings) -> None:
        if self.reward_weight and settings.sample.group_size < 2:
            raise InputError(
                "opd.reward_weight compares the samples of a prompt with each other, so "
                "sample.group_size must be at least 2."
            )
        sampled = self.divergence == "sampled"
        obstacles = {
            "opd.divergence=sampled holds only for the student's samples": sampled,
            "opd.reward_weight compares samples": self.reward_weight,
            "[env] plays its own episodes": self.on_policy and settings.env.active,
            "vllm.ahead samples for every prompt": settings.vllm.ahead,
            "data.turns=together is for SFT": settings.data.turns == "together",
        }
        for why in filter(obstacles.get, obstacles) if self.on_policy < 1 else ():
            raise InputError(f"opd.on_policy is below 1, but {why}. Remove one of them.")

    def for_sampled_tokens(self, why: str) -> "OPDSettings":
        """These settings for a teacher that grades only the sampled tokens, for that reason."""
        if self.on_policy < 1:
            raise InputError(
                f"opd.on_policy below 1 needs the teacher's whole distribution, but {why}. "
                "To learn from the data's replies alone, use method=sft."
            )
        if (settled := self.with_defaults(divergence="sampled")).divergence != "sampled":
            raise InputError(
                f"opd.divergence '{self.divergence}' needs the teacher's whole distribution, but "
                f"{why}. Set opd.divergence=sampled."
            )
        return settled

    def unused(self) -> dict[str, str]:
        keys = ["top_k"] if self.divergence == "sampled" else ["kl_coef", "discount"]
        keys += [] if self.divergence == "jsd" else ["jsd_beta"]
        return dict.fromkeys(keys, f"opd.divergence is '{self.divergence}'")
