"""The built-in methods and rewards: names, not classes, so that no config needs torch."""

METHODS = {
    "sft": "etude.methods.sft:SFT",
    "opd": "etude.methods.opd.method:OPD",
    "sdpo": "etude.methods.sdpo.method:SDPO",
    "grpo": "etude.methods.grpo:GRPO",
    "dr_grpo": "etude.methods.presets:DrGRPO",
    "dapo": "etude.methods.presets:DAPO",
    "rloo": "etude.methods.presets:RLOO",
    "gspo": "etude.methods.presets:GSPO",
    "cispo": "etude.methods.presets:CISPO",
    "ppo": "etude.methods.ppo.method:PPO",
    "dpo": "etude.methods.dpo:DPO",
}
REWARDS = {
    "math": "etude.rewards.rules.math:MathReward",
    "code": "etude.rewards.code:CodeReward",
    "choice": "etude.rewards.rules.matching:ChoiceReward",
    "exact": "etude.rewards.rules.matching:ExactReward",
    "format": "etude.rewards.rules.shaping:FormatReward",
    "length": "etude.rewards.rules.shaping:LengthReward",
    "judge": "etude.rewards.judge.reward:JudgeReward",
    "logprob": "etude.rewards.models.logprob:LogprobReward",
    "model": "etude.rewards.models.classifier:ClassifierReward",
}
