"""The settings of `etude eval`. They are training's, so that a run's config can be evaluated."""

from etude.config.section import Named, Section, Text
from etude.config.tables.data import DataSettings
from etude.config.tables.top import Settings
from etude.errors import InputError

_ONLY_TRAINING = (
    "method", "steps", "epochs", "max_time", "teacher", "teachers", "optim", "lora", "moe",
    "checkpoint", "parallel", "frozen", "eval.every", "data.shuffle", "data.overlong", "trackers",
    "sample.importance_cap", "sample.importance_floor", "sample.max_probability_change",
    "sample.score_centering", "sample.staleness", "sample.importance_level",
    "sample.importance_mode", "env.credit", "env.discount", "branch", "callbacks", "eval.patience",
)  # fmt: skip
DOES_NOT_TRAIN = "etude eval does not train. For a run's own validation, use: etude eval RUN"


class BaselineSettings(Section):
    model: Text
    tokenizer: Text | None = None


class _DataSettings(DataSettings):
    train: Named = None


class EvaluationSettings(Settings):
    method: Named = None
    model: Text
    out: Text = ""
    baseline: BaselineSettings | None = None
    min_score: float = 1.0
    data: _DataSettings = _DataSettings()

    def unused(self) -> dict[str, str]:
        data = self.data
        unused = dict.fromkeys(_ONLY_TRAINING, DOES_NOT_TRAIN)
        for name in ("prompts", "temperature", "top_p", "top_k"):
            unused[f"sample.{name}"] = f"etude eval reads eval.{name}"
        unused["sample.group_size"] = "etude eval reads eval.samples"
        unused["vllm"] = unused["sample.engine"] = "etude eval uses the built-in sampler"
        if self.eval.max_new_tokens:
            unused["sample.max_new_tokens"] = "eval.max_new_tokens is set"
        if data.eval is not None:
            unused["data.train"] = "the rows are those of data.eval"
        if not data.holdout:
            unused["data.split"] = "etude eval reads data.eval_split"
        if data.eval_subset or data.eval not in (None, data.train):
            unused["data.subset"] = "etude eval reads data.eval_subset"
        return unused

    def check(self) -> None:
        """Refuse what is missing."""
        if not self.data.validates or (self.data.eval is None and self.data.train is None):
            raise InputError(
                "There are no rows to evaluate on. Name them with data.eval=FILE, hold some of "
                "data.train out with data.holdout=N, or use a run's validation: etude eval RUN"
            )
        if not any(reward.weight > 0 for reward in self.rewards):
            raise InputError(
                "etude eval needs a reward with a positive weight. Set rewards, as in rewards=math."
            )
        same = self.baseline and self.baseline.tokenizer == self.tokenizer
        if same and self.baseline and self.baseline.model == self.model:
            raise InputError(f"model and baseline are both {self.model}. Name another for one.")
