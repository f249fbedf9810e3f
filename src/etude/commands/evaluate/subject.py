"""A model to evaluate and its rows: all that can be known, and refused, before weights load."""

from dataclasses import dataclass

from etude.commands.evaluate.request import Evaluation
from etude.config.tables.evaluating import EvaluationSettings
from etude.data.tasks import TaskSet
from etude.errors import InputError
from etude.rewards.weighted import Rewards
from etude.runs.checkpoints import damage
from etude.system.files import user_path
from etude.trainer.inputs import Inputs, RewardCheck, comparing
from etude.trainer.prompted import PromptedModel, check_template_options, find_policy
from etude.trainer.resolved import method_class


@dataclass(frozen=True)
class Subject:
    role: str  # "model" or "baseline"
    name: str
    policy: PromptedModel
    tasks: TaskSet
    notes: list[str]


def find_subjects(request: Evaluation, rewards: Rewards) -> list[Subject]:
    settings = request.settings
    for reward in comparing(rewards):
        raise InputError(
            f"{reward} compares a model's samples with each other, so its mean is the same for "
            "every model. Set rewards to others."
        )
    subjects = [_find("model", settings.model, settings.tokenizer, request, rewards)]
    if other := settings.baseline:
        subjects.append(_find("baseline", other.model, other.tokenizer, request, rewards))
        if settings.data.max_length and len({_origins(each.tasks) for each in subjects}) > 1:
            raise InputError(
                "data.max_length drops other rows for the baseline than for the model, so they "
                "cannot be paired. Raise it, or remove it with data.max_length="
            )
    if not settings.method:  # a run's options may be its teacher's
        check_template_options(settings, [each.policy.template for each in subjects])
    return subjects


def _find(
    role: str, name: str, tokenizer: str | None, request: Evaluation, rewards: Rewards
) -> Subject:
    settings, folder = request.settings, user_path(name)
    if (folder / "checksums.json").is_file() and (problem := damage(folder)):
        raise InputError(f"{role}: the checkpoint {folder} is damaged: {problem}.")
    key = "model" if role == "model" else "baseline.model"
    policy = find_policy(settings, key, name, tokenizer)
    scoring = RewardCheck(rewards, "none" if request.own_rewards else "all")
    # SFT measures a row with its reply, which decides the rows that are over data.max_length.
    replies = request.own_rows and not _samples(settings)
    inputs = Inputs(settings, scoring, policy, replies=replies, withheld=request.withheld)
    tasks = inputs.validation(settings.eval_max_new_tokens)
    scoring.conclude(tasks)
    if len(chosen := tasks.first(settings.eval.prompts)) < len(tasks):
        inputs.notes.append(f"eval.prompts keeps the first {len(chosen):,} of {len(tasks):,} rows.")
    return Subject(role, name, policy, chosen, inputs.notes)


def _samples(settings: EvaluationSettings) -> bool:
    """A class that was given from Python is only described, and is taken to sample if it can."""
    if settings.method.startswith("<"):
        return settings.data.turns != "together"
    return method_class(settings.method).samples


def _origins(tasks: TaskSet) -> tuple[str, ...]:
    return tuple(tasks.task(number, number).origin for number in range(len(tasks)))
