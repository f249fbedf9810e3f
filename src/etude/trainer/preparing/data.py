"""A run's training and validation rows, checked against all that will read them."""

import copy
from dataclasses import dataclass

from etude.data.chat.lengths import Encoder
from etude.data.chat.template import Template
from etude.data.checking import Check
from etude.data.tasks import TaskSet
from etude.engine.vllm.start import VllmSetup
from etude.methods.method import Method
from etude.rewards.weighted import Rewards
from etude.rollouts.rollout import Rollout
from etude.teachers.roster import Teachers
from etude.trainer.preparing.inputs import Inputs, RewardCheck
from etude.trainer.preparing.prompted import PromptedModel


@dataclass(frozen=True)
class Data:
    train: TaskSet
    validation: TaskSet | None
    notes: list[str]
    warnings: list[str]


def read_data(
    method: Method,
    policy: PromptedModel,
    teacher: Teachers | None,
    rollout: Rollout,
    rewards: Rewards,
    vllm: VllmSetup | None,
) -> Data:
    settings, data = method.settings, method.settings.data
    # Rewards that are not trained on need suit only the rows that they are reported for.
    scoring = RewardCheck(rewards, "all" if method.uses_rewards else "some")
    withheld = [column for each in method.with_included for column in each.columns_read()]
    replies = method.given_replies()
    inputs = Inputs(settings, scoring, policy, teacher, replies, withheld, method, rollout)

    eval_tokens = settings.eval_max_new_tokens if method.samples or rewards else 0
    tokens = max(settings.sample.max_new_tokens * method.samples, eval_tokens * bool(data.holdout))
    scored = method.uses_rewards or data.holdout or not data.validates
    admit = inputs.admit if scored else inputs.check_tokens
    checks: list[Check] = [admit, *_fits_vllm(vllm, policy.template, tokens)]
    if method.checks_every_row:  # at every start, where the reader would remember its verdicts
        train = inputs.training(tokens, *checks)
        for task in train.turns():
            method.check_task(task)
    else:
        train = inputs.training(tokens, method.check_task, *checks)

    validation = None
    if data.holdout:
        train, validation = train.hold_out(data.holdout)
    elif data.validates:
        validation = inputs.validation(eval_tokens, *_fits_vllm(vllm, policy.template, eval_tokens))
    validation = validation and validation.first(settings.eval.prompts)

    method.check_data(train)
    scoring.conclude(*filter(None, [train if method.samples else None, validation]))
    if teacher:
        teacher.check_sources(train.sources | (validation or train).sources)
    return Data(train, validation, inputs.notes, inputs.warnings)


def _fits_vllm(vllm: VllmSetup | None, template: Template, new_tokens: int) -> list[Check]:
    """A check of each row, where vLLM has a shorter context than the model."""
    if not (vllm and new_tokens) or vllm.context == template.context:
        return []
    template = copy.copy(template)
    template.name, template.context = "vLLM (its max_model_len)", vllm.context
    return [Encoder(template, new_tokens=new_tokens).judge]
