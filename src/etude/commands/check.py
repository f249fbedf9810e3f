"""`etude check`: what a run would do, with no weights loaded and nothing written."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby
from typing import Any

import tomli_w

from etude.config.reading import Config
from etude.engine.decode.params import SamplingParams
from etude.engine.decode.session import wait_for_any
from etude.engine.mesh import Mesh
from etude.episode import Episode, Task, flatten
from etude.errors import InputError
from etude.hiding import printable
from etude.rollouts.data import from_data
from etude.rollouts.env.conversation import NoPolicy
from etude.rollouts.rollout import Generate
from etude.trainer.plan import WAYS_TO_SAVE_MEMORY, Plan, make_plan
from etude.trainer.preparing.hardware import choose_hardware

_ROWS_SHOWN = 2
_ROWS_MEASURED = 64
_CHARACTERS_SHOWN = 1500


def check(
    config: str | os.PathLike[str] | None = None,
    /,
    *,
    nproc: int = 1,
    gpu_memory: float | None = None,
    **settings: Any,
) -> str:
    """What `train` would do with the same arguments: its settings, rows and memory, as text.

    `nproc` and `gpu_memory`, in GB, plan for another machine. Raises InputError for bad input.
    """
    return printable("\n".join(report(Config.read(config, settings), nproc, gpu_memory)), data=True)


def report(config: Config, processes: int = 1, gpu_memory: float | None = None) -> list[str]:
    if processes < 1 or (gpu_memory is not None and not 0 < gpu_memory < math.inf):
        raise InputError("The number of processes and a GPU's memory must be above 0.")
    with closing(plan_for(config, processes, gpu_memory)) as plan:
        return [*_report(plan)]


def plan_for(config: Config, processes: int = 1, gpu_memory: float | None = None) -> Plan:
    """The plan for a machine that may not be this one."""
    hardware = choose_hardware(config.settings, Mesh(shard=processes), gpu_memory)
    return make_plan(config, hardware, dry_run=True)


def _report(plan: Plan) -> Iterator[str]:
    yield "== Settings"
    yield tomli_w.dumps(plan.resolved.tables())
    yield "== Data"
    yield from plan.notes
    yield from (f"Warning: {text}" for text in plan.warnings)
    resumed = f", resuming from step {done:,}" if (done := plan.resumption.step) else ""
    yield f"{plan.steps:,} steps of {plan.settings.sample.prompts} rows{resumed}."
    episodes = [_up_to_first_turn(plan, task) for task in _first(plan, _ROWS_SHOWN)]
    if all(episode.interaction.outcome.crashed for episode in episodes):
        raise InputError(f"The environment crashed. {episodes[0].interaction.outcome.feedback}")
    tasks = [episode.task for episode in episodes]
    if plan.method.samples and plan.settings.env.kind == "agent":
        yield "env.agent is run up to its first request, which is shown and gets an error."
    for number, episode in enumerate(episodes, 1):
        yield f"\n== Row {number}"
        if episode.interaction.outcome.crashed:
            yield f"Warning: the environment crashed. {episode.interaction.outcome.feedback}"
        else:
            yield from _show(plan, episode.task)
    if teachers := plan.teacher:
        shown = {teachers.of(task) for task in tasks}
        for teacher, task in teachers.examples.items():
            if teacher not in shown:
                yield f"\n== The first row of {teacher.key}: {task.origin}"
                yield from _show(plan, plan.train.encoder.encode(task))
    yield "\n== Memory"
    yield _memory(plan, tasks)


def _first(plan: Plan, count: int) -> list[Task]:
    return [plan.train.task(n, n) for n in range(min(len(plan.train), count))]


def _up_to_first_turn(plan: Plan, task: Task) -> Episode:
    """An episode up to the policy's first turn, so after `reset` or an agent's first request."""
    episode, settings = Episode(task), plan.settings
    if not (plan.method.samples and settings.env.kind):
        return episode
    sampling = SamplingParams(settings.sample.max_new_tokens, seed=settings.seed)
    with closing(plan.rollout.run(episode, sampling)) as loop, suppress(StopIteration):
        awaited = next(loop)
        while True:
            if isinstance(awaited, Generate):
                episode = Episode(episode.task)  # as it was before it is broken off
                awaited = loop.throw(NoPolicy("etude check loads no model to reply with."))
            else:
                wait_for_any([awaited])
                awaited = next(loop)
    plan.rollout.release()
    return episode


def _show(plan: Plan, task: Task) -> Iterator[str]:
    [group] = (plan.method.collect if plan.method.trains_classifier else from_data)([task])
    for episode in group:
        if task.rejected or task.label is not None:
            yield f"-- the {episode.side or ('good' if task.label else 'bad')} reply"
        elif len(group) > 1:
            yield f"-- fork {episode.sample + 1} of {len(group)}, as the template rewrites turns"
        yield from _show_episode(plan, episode)
    if task.answer is not None and plan.rewards:
        yield f"-- the answer is {task.answer:.200}"


def _show_episode(plan: Plan, episode: Episode) -> Iterator[str]:
    task, tokenizer = episode.task, plan.policy.template.tokenizer
    parts = [("the model reads", tokenizer, task.prompt_ids)]
    if teacher := plan.teacher and plan.teacher.of(task):
        label, template = f"teacher {teacher.name}" if teacher.name else "teacher", teacher.template
        parts.append((f"the {label} reads", template.tokenizer, template.prompt_ids(task)))
    for label, other in plan.method.other_prompts(task).items():
        parts.append((label, tokenizer, plan.policy.template.prompt_ids(other)))
    if plan.method.trains_classifier:  # whose episodes end with a token that is not read
        parts.append(("it scores", tokenizer, tuple(episode.completion_ids[:-1])))
    else:
        bad = task.label is False or episode.side == "rejected"
        for number, branch in enumerate(episode.branches):
            if number:
                label = "as the template rewrites turns, it then reads"
                parts.append((label, tokenizer, branch.task.prompt_ids))
            marked = zip(
                branch.of(episode.completion_ids), branch.of(episode.trainable), strict=True
            )
            for trained, run in groupby(marked, lambda pair: pair[1]):
                label = f"it is trained {'not ' * bad}to write" if trained else "it reads"
                parts.append((label, tokenizer, tuple(token for token, _ in run)))
    for label, reader, ids in parts:
        text, half = reader.decode(ids), _CHARACTERS_SHOWN // 2
        yield f"-- {label} ({len(ids)} tokens)"
        whole = task.tools or len(text) <= _CHARACTERS_SHOWN  # a cut would hide some of the tools
        yield text if whole else f"{text[:half]}\n[…]\n{text[-half:]}"


def _longest_episode(plan: Plan, prompt: int) -> int:
    """The tokens after a prompt. What the policy is told counts as a token a character."""
    env, turn = plan.settings.env, plan.settings.sample.max_new_tokens
    if not env.active:
        return turn
    told = env.max_tokens if env.kind == "agent" else env.max_result
    longest = min(env.max_tokens, turn + (env.max_turns - 1) * (told + turn))
    context = plan.policy.template.context
    # Each fork of an agent's episode has a context of its own.
    return min(longest, context - prompt) if context and env.kind != "agent" else longest


def estimate(plan: Plan, started: Sequence[Task] = ()) -> int:
    """The peak bytes of a process, if every episode runs to its limit.

    `started` are some tasks as an environment has made them.
    """
    sample = plan.settings.sample
    groups = from_data([*_first(plan, _ROWS_MEASURED), *started])
    prompt = max(len(episode.task.prompt_ids) for episode in flatten(groups))
    if plan.method.samples:
        completion, size = _longest_episode(plan, prompt), sample.group_size
    else:
        completion = max(len(episode.completion_ids) for episode in flatten(groups))
        size = max(map(len, groups))
    prompts = -(-sample.prompts // plan.hardware.mesh.processes)
    batch = prompts * (prompt + size * completion)
    micro_batch = min(batch, prompt + max(plan.token_budget, completion))
    sequences = prompts * (1 + size)
    cached = batch + sequences * plan.memory.policy.state_tokens(plan.hardware.dtype)
    if plan.validation and not plan.method.samples:  # only validation samples
        rows = -(-len(plan.validation) // plan.hardware.mesh.processes)
        cached = rows * (prompt + plan.settings.eval.samples * plan.settings.eval_max_new_tokens)
    cached = min(cached, plan.kv_budget) if plan.samples_builtin else 0
    return plan.memory.peak(micro_batch, cached, min(micro_batch, prompts * size * completion))


def _memory(plan: Plan, started: Sequence[Task]) -> str:
    peak, hardware = estimate(plan, started), plan.hardware
    total = hardware.total_memory()
    advice = f" That is unlikely to fit. {WAYS_TO_SAVE_MEMORY}"
    return (
        f"About {peak / 1e9:.1f} GB{' a process' * (plan.hardware.mesh.processes > 1)} "
        f"of the {total / 1e9:.1f} GB on {hardware.device.type}, in "
        f"{hardware.precision}, training {plan.memory.policy.trained:,} parameters in "
        f"micro-batches of {plan.token_budget:,} tokens." + advice * (peak > total)
    )
