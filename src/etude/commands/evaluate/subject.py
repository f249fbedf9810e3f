"""The models to evaluate and their rows, which are checked before any weights load."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from etude.commands.evaluate.request import Evaluation
from etude.commands.local import LocalModel
from etude.config.catalog import METHODS
from etude.config.reading import DESCRIBED, Config, merge
from etude.config.section import dotted, validated
from etude.config.tables.top import Settings
from etude.data.read.cells import ANY_COLUMN
from etude.data.read.parts import Replies
from etude.data.tasks import TaskSet
from etude.engine.mesh import SOLO
from etude.errors import InputError
from etude.methods.method import Method
from etude.rewards.coverage import Coverage
from etude.rewards.weighted import Rewards
from etude.runs.checkpoints import checkpoint_of
from etude.system.files import user_path
from etude.trainer.preparing.inputs import Inputs, comparing, rewards_of
from etude.trainer.preparing.prompted import PromptedModel, check_template_options, find_policy
from etude.trainer.preparing.resolved import make_method, method_class


@dataclass(frozen=True)
class Subject:
    role: str  # "model" or "baseline"
    name: str
    model: LocalModel
    tasks: TaskSet
    notes: list[str]


def find_subjects(request: Evaluation, cleanup: ExitStack) -> tuple[list[Subject], Rewards]:
    settings = request.settings
    named = {"model": (settings.model, settings.tokenizer)}
    if baseline := settings.baseline:
        named["baseline"] = baseline.model, baseline.tokenizer
    policies = [_find(request, role, *names) for role, names in named.items()]
    if not settings.method:  # a run's options may be its teacher's
        check_template_options(settings, [policy.template for policy in policies])
    models = [cleanup.enter_context(closing(LocalModel(settings, each))) for each in policies]
    rewards = cleanup.enter_context(closing(rewards_of(settings, models[0].rollout, needed=True)))
    for reward in comparing(rewards):
        raise InputError(
            f"{reward} compares a model's samples with each other, so its mean is the same for "
            "every model. Set rewards to others."
        )

    subjects, (replies, withheld) = [], _declared(request)
    for role, model in zip(named, models, strict=True):
        scoring = Coverage(rewards, "none" if request.same_rewards else "all")
        inputs = Inputs(
            settings, scoring, model.policy, None, replies, withheld, None, model.rollout
        )
        rows = inputs.validation(settings.eval_max_new_tokens)
        scoring.conclude(rows)
        tasks, notes = rows.first(settings.eval.prompts), inputs.notes + inputs.warnings
        if len(tasks) < len(rows):
            notes.append(f"eval.prompts keeps the first {len(tasks):,} of {len(rows):,} rows.")
        subjects.append(Subject(role, named[role][0], model, tasks, notes))
    if baseline and settings.data.max_length and _origins(subjects[0]) != _origins(subjects[1]):
        raise InputError(
            "data.max_length drops other rows for the baseline than for the model, so they "
            "cannot be paired. Raise it, or remove it with data.max_length="
        )
    return subjects, rewards


def _find(request: Evaluation, role: str, name: str, tokenizer: str | None) -> PromptedModel:
    if (user_path(name) / "state.json").is_file():
        checkpoint_of(SOLO, user_path(name))  # which refuses a damaged one
    key = "model" if role == "model" else "baseline.model"
    return find_policy(request.settings, key, name, tokenizer)


def _declared(request: Evaluation) -> tuple[Replies | None, list[str]]:
    """The replies and the columns that the config's method takes from a row.

    They decide how a row is read, and which rows are over `data.max_length`.
    """
    settings, same_rows = request.settings, request.same_rows
    if not (method := _method_of(request)):
        imitates = same_rows and settings.data.turns == "together"
        # A teacher's hint stays out of the prompt, even if the config cannot train as it stands.
        hint = dotted(request.written).get("sdpo.context")
        withheld = [ANY_COLUMN, str(hint)] if hint else [ANY_COLUMN]
        return "one" if imitates else None, withheld if settings.method else []
    if same_rows and method.trains_classifier:
        raise InputError(
            "A reward model writes nothing to evaluate. Its run's eval/accuracy is in "
            "metrics.jsonl, and `etude grade` scores replies with it."
        )
    withheld = [column for each in method.with_included for column in each.columns_read()]
    return method.given_replies() if same_rows else None, withheld


def _method_of(request: Evaluation) -> Method | None:
    """The config's method as training makes it. A user's file is run only for the run's rows."""
    name = request.settings.method
    if not name or DESCRIBED.fullmatch(name) or not (request.same_rows or name in METHODS):
        return None
    # A config may leave these to the command line. Nothing that a method declares depends on them.
    values: dict[str, Any] = {"model": "-", "out": "-", "data": {"train": "-"}}
    merge(values, {**request.written, "method": method_class(name)})
    tables = {key: values.pop(key) for key in values.keys() - Settings.model_fields}
    with suppress(InputError):  # a config that cannot train has no validation to agree with
        return make_method(Config(validated(Settings, values), tables))
    return None


def _origins(subject: Subject) -> list[str]:
    return [subject.tasks.task(number, number).origin for number in range(len(subject.tasks))]
