"""What the user should know before a run, though it is no reason to refuse it."""

from collections.abc import Iterator

from etude.engine.mesh import Mesh
from etude.methods.method import Method
from etude.rewards.weighted import Rewards
from etude.rollouts.rollout import Rollout
from etude.teachers.roster import Teachers
from etude.trainer.preparing.data import Data
from etude.trainer.preparing.inputs import comparing
from etude.trainer.preparing.prompted import PromptedModel


def notes_for(
    method: Method,
    data: Data,
    teacher: Teachers | None,
    rollout: Rollout,
    rewards: Rewards,
    mesh: Mesh,
) -> Iterator[str]:
    settings, train, validation = method.settings, data.train, data.validation
    held = f", {len(validation):,} to validate on" if validation else ""
    yield f"{len(train):,} rows to train on{held}."
    yield from data.notes + method.notes()
    for one in teacher or ():
        if one.source:
            yield from PromptedModel(one.source, one.template, settings).prompted_otherwise()
    if validation and settings.eval.samples < 2 and (compares := comparing(rewards)):
        yield (
            f"{compares[0]} compares the samples of a prompt, so it scores nothing in validation "
            "at eval.samples=1. Validate with another reward."
        )
    if count := train.with_special_text:
        yield (
            f"{count:,} training rows spell out a special token, which stays text. If it is "
            "meant as that token, set data.special_tokens=true."
        )
    env, turn = settings.env, settings.sample.max_new_tokens
    if env.active and method.samples and turn > env.max_tokens:
        yield (
            f"env.max_tokens ends an episode at {env.max_tokens:,} tokens, before "
            f"sample.max_new_tokens ends a turn at {turn:,}. Raise it."
        )
    if (idle := mesh.processes - settings.sample.prompts) > 0:
        yield f"{idle} processes will have no prompt to work on. Raise sample.prompts."
    if not rollout.makes_prompts:  # or else rows that read alike are different tasks
        if count := train.duplicates:
            yield f"{count:,} training rows repeat another one."
        if validation and (count := validation.prompts_also_in(train)):
            yield f"{count:,} validation prompts are also in the training data."
    yield from teacher.notes() if teacher else ()
