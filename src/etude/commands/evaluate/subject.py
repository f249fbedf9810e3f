"""A model to evaluate and its rows: all that can be known, and refused, before weights load."""

from contextlib import ExitStack, closing

from etude.commands.evaluate.request import Evaluation
from etude.config.tables.env import KINDS
from etude.data.leniency import lenient
from etude.data.read.replies import Replies
from etude.data.tasks import TaskSet
from etude.engine.mesh import SOLO
from etude.errors import InputError
from etude.methods.dpo import DPO
from etude.methods.kto import KTO
from etude.methods.opd.method import OPD
from etude.methods.reward_model import RewardModel
from etude.methods.sft import SFT
from etude.rewards.weighted import Rewards
from etude.rollouts.choose import rollout_of
from etude.runs.checkpoints import damage
from etude.runs.sources import began_lenient
from etude.system.files import user_path
from etude.trainer.preparing.inputs import Inputs, RewardCheck, comparing, rewards_of
from etude.trainer.preparing.prompted import check_template_options, find_policy
from etude.trainer.preparing.resolved import method_class


class Subject:
    def __init__(self, role: str, request: Evaluation, cleanup: ExitStack) -> None:
        """`role` is "model" or "baseline"."""
        settings = request.settings
        key, named = "model", dict(settings)
        if role == "baseline" and settings.baseline:
            key, named = "baseline.model", dict(settings.baseline)
        self.role, self.name = role, named["model"]
        folder = user_path(self.name)
        if (folder / "checksums.json").is_file() and (problem := damage(SOLO, folder)):
            raise InputError(f"{role}: the checkpoint {folder} is damaged: {problem}.")
        self.policy = find_policy(settings, key, self.name, named["tokenizer"])
        # Each has its own, as each reads tools and turns through its own template.
        rollout = rollout_of(settings.env, self.policy.template)
        self.rollout = cleanup.enter_context(closing(rollout))

    def read_rows(self, request: Evaluation, rewards: Rewards) -> None:
        settings = request.settings
        scoring = RewardCheck(rewards, "none" if request.own_rewards else "all")
        # SFT measures a row with its reply, which decides the rows that are over data.max_length.
        replies = _replies(request) if request.own_rows else None
        inputs = Inputs(
            settings,
            scoring,
            self.policy,
            replies=replies,
            withheld=request.withheld,
            rollout=self.rollout,
        )
        rows = inputs.validation(settings.eval_max_new_tokens)
        scoring.conclude(rows)
        self.tasks, self.notes = rows.first(settings.eval.prompts), inputs.notes + inputs.warnings
        if (kept := len(self.tasks)) < len(rows):
            self.notes.append(f"eval.prompts keeps the first {kept:,} of {len(rows):,} rows.")


def find_subjects(request: Evaluation, cleanup: ExitStack) -> tuple[list[Subject], Rewards]:
    settings = request.settings
    cleanup.enter_context(lenient(bool(request.run and began_lenient(request.run))))
    roles = ["model", "baseline"] if settings.baseline else ["model"]
    subjects = [Subject(role, request, cleanup) for role in roles]
    rewards = cleanup.enter_context(closing(rewards_of(settings, subjects[0].rollout, needed=True)))
    for reward in comparing(rewards):
        raise InputError(
            f"{reward} compares a model's samples with each other, so its mean is the same for "
            "every model. Set rewards to others."
        )
    for subject in subjects:
        subject.read_rows(request, rewards)
    paired = settings.baseline and settings.data.max_length
    if paired and len({_origins(each.tasks) for each in subjects}) > 1:
        raise InputError(
            "data.max_length drops other rows for the baseline than for the model, so they "
            "cannot be paired. Raise it, or remove it with data.max_length="
        )
    if not settings.method:  # a run's options may be its teacher's
        check_template_options(settings, [each.policy.template for each in subjects])
    return subjects, rewards


def _replies(request: Evaluation) -> Replies | None:
    """As `Method.given_replies`, though the method is not made."""
    settings, trained = request.settings, request.trained
    if settings.method.startswith("<"):  # a class from Python, which is taken to sample if it can
        return "one" if settings.data.turns == "together" else None
    kind = method_class(settings.method)
    if issubclass(kind, RewardModel):
        raise InputError(
            "A reward model writes nothing to evaluate. Its run's eval/accuracy is in "
            "metrics.jsonl, and `etude grade` scores replies with it."
        )
    if issubclass(kind, DPO):
        plays = any(name in trained.get("env", ()) for name in KINDS)
        return None if plays or trained.get("rewards") else "pairs"
    if issubclass(kind, OPD):
        return "one" if float(trained.get("opd", {}).get("on_policy", 1)) < 1 else None
    if issubclass(kind, SFT | KTO):
        return "labelled" if issubclass(kind, KTO) else "one or whole"
    return None if kind.samples else "one"


def _origins(tasks: TaskSet) -> tuple[str, ...]:
    return tuple(tasks.task(number, number).origin for number in range(len(tasks)))
