"""The built-in methods, rewards and environments: names, so that no config needs torch."""

import pkgutil
from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    place: str
    table: str | None = None  # its `Settings`, if it has options and its own module imports torch

    def load(self) -> Any:
        return pkgutil.resolve_name(f"etude.{self.place}")

    def options(self) -> Any:
        return pkgutil.resolve_name(f"etude.{self.table}") if self.table else self.load().Settings


METHODS = {
    "sft": BuiltIn("methods.sft:SFT"),
    "opd": BuiltIn("methods.opd:OPD", "methods.tables:OPDSettings"),
    "sdpo": BuiltIn("methods.sdpo.method:SDPO", "methods.sdpo.settings:SDPOSettings"),
    "grpo": BuiltIn("methods.grpo:GRPO", "methods.tables:GRPOSettings"),
    "dr_grpo": BuiltIn("methods.presets:DrGRPO"),
    "dapo": BuiltIn("methods.presets:DAPO"),
    "rloo": BuiltIn("methods.presets:RLOO"),
    "gspo": BuiltIn("methods.presets:GSPO"),
    "cispo": BuiltIn("methods.presets:CISPO"),
    "ppo": BuiltIn("methods.ppo:PPO", "methods.tables:PPOSettings"),
    "dpo": BuiltIn("methods.dpo:DPO", "methods.tables:DPOSettings"),
    "kto": BuiltIn("methods.kto:KTO", "methods.tables:KTOSettings"),
    "reward_model": BuiltIn(
        "methods.reward_model:RewardModel", "methods.tables:RewardModelSettings"
    ),
}
REWARDS = {
    "math": BuiltIn("rewards.rules.math:MathReward"),
    "env": BuiltIn("rewards.environment:EnvReward"),
    "code": BuiltIn("rewards.code.reward:CodeReward"),
    "choice": BuiltIn("rewards.rules.matching:ChoiceReward"),
    "exact": BuiltIn("rewards.rules.matching:ExactReward"),
    "format": BuiltIn("rewards.rules.shaping:FormatReward"),
    "length": BuiltIn("rewards.rules.shaping:LengthReward"),
    "judge": BuiltIn("rewards.judge.reward:JudgeReward"),
    "logprob": BuiltIn(
        "rewards.models.logprob:LogprobReward", "rewards.models.settings:LogprobSettings"
    ),
    "model": BuiltIn(
        "rewards.models.classifier:ClassifierReward", "rewards.models.settings:ClassifierSettings"
    ),
}
ENVIRONMENTS = {  # by the key of `[env]` that takes them
    "factory": {"lookup": BuiltIn("rollouts.games:Lookup")},
    "gym": {"guess": BuiltIn("rollouts.games:Guess")},
}
