"""A model to evaluate and its rows: all that can be known, and refused, before weights load."""

from dataclasses import dataclass

from etude.commands.evaluate.request import Evaluation
from etude.commands.evaluate.settings import EvaluationSettings
from etude.data.chat.lengths import Encoder
from etude.data.read.parts import training_parts, validation_parts
from etude.data.tasks import TaskSet
from etude.errors import InputError
from etude.rewards.coverage import Coverage, readers
from etude.rewards.weighted import Rewards
from etude.runs.checkpoints import damage
from etude.system.files import user_path
from etude.trainer.plan import method_class
from etude.trainer.prompted import PromptedModel, check_template_options, find_policy


@dataclass(frozen=True)
class Subject:
    role: str  # "model" or "baseline"
    settings: EvaluationSettings  # in which it is the model
    policy: PromptedModel
    tasks: TaskSet
    notes: list[str]


def find_subjects(request: Evaluation, rewards: Rewards) -> list[Subject]:
    settings = request.settings
    for name, reward in rewards.by_name.items():
        if reward.compares_samples:
            raise InputError(
                f"The reward {name} compares a model's samples with each other, so its mean is "
                "the same for every model. Set rewards to others."
            )
    subjects = [_find("model", settings, request, rewards)]
    if settings.baseline:
        other = settings.model_copy(update=dict(settings.baseline))
        subjects.append(_find("baseline", other, request, rewards))
        if settings.data.max_length and len({_origins(each.tasks) for each in subjects}) > 1:
            raise InputError(
                "data.max_length drops other rows for the baseline than for the model, so they "
                "cannot be paired. Raise it, or remove it with data.max_length="
            )
    if not settings.method:  # a run's options may be its teacher's
        templates = [each.policy.template for each in subjects]
        check_template_options(settings.data.template_options, templates)
    return subjects


def _find(
    role: str, settings: EvaluationSettings, request: Evaluation, rewards: Rewards
) -> Subject:
    folder = user_path(settings.model)
    if (folder / "checksums.json").is_file() and (problem := damage(folder)):
        raise InputError(f"{role}: the checkpoint {folder} is damaged: {problem}.")
    policy = find_policy(settings, "model" if role == "model" else "baseline.model")

    data = settings.data
    # SFT measures a row with its reply, which decides the rows that are over data.max_length.
    replies = request.own_rows and not _samples(settings)
    limit = data.max_length, replies and data.overlong == "truncate"
    encoder = Encoder(policy.template, None, replies, settings.eval_max_new_tokens, *limit)
    parts = training_parts if data.holdout else validation_parts
    tasks = TaskSet(parts(data, needs_reply=replies, withheld=request.withheld), encoder)
    if data.holdout:
        tasks = tasks.hold_out(data.holdout)[1]

    for number in range(len(tasks)) if policy.source.lacking else ():
        policy.check_tokens(encoder.encode, tasks.task(number, number))
    if not request.own_rewards:
        coverage = Coverage(rewards.by_name, strict=True)
        for number in range(len(tasks)):
            coverage.see(tasks.task(number, number))
        coverage.conclude()
    rewards.check(tasks.columns)

    chosen, notes = tasks.first(settings.eval.prompts), policy.notes(settings)
    if dropped := tasks.verdicts["dropped"]:
        notes.append(
            f"{dropped:,} {tasks.judged} of {tasks.name} are over data.max_length: dropped."
        )
    notes += tasks.notes(readers(rewards.by_name))
    if len(chosen) < len(tasks):
        notes.append(f"eval.prompts keeps the first {len(chosen):,} of {len(tasks):,} rows.")
    return Subject(role, settings, policy, chosen, notes)


def _samples(settings: EvaluationSettings) -> bool:
    """A class that was given from Python is only described, and is taken to sample if it can."""
    if settings.method.startswith("<"):
        return settings.data.turns != "together"
    return method_class(settings.method).samples


def _origins(tasks: TaskSet) -> tuple[str, ...]:
    return tuple(tasks.task(number, number).origin for number in range(len(tasks)))
