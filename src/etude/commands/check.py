"""`etude check`: what a run would do, with no weights loaded and nothing written."""

import json
from collections.abc import Iterator
from itertools import groupby

import tomli_w

from etude.config.reading import Config
from etude.episode import Episode, Task, flatten
from etude.rollouts.data import from_data
from etude.runs.sources import finding_sources
from etude.trainer.plan import Plan

_ROWS_SHOWN = 2
_ROWS_MEASURED = 64
_CHARACTERS_SHOWN = 1500


def report(config: Config, processes: int = 1) -> Iterator[str]:
    with finding_sources(config.settings.out):
        plan = Plan(config, processes)
        notes = plan.notes()
    yield "== Settings"
    yield tomli_w.dumps(plan.resolved.tables())
    if preset := plan.method.preset:
        yield f"== The preset {plan.settings.method} sets"
        options = plan.method.options
        for key, value in preset.items():
            own = getattr(options, key)
            yours = f" (you set {json.dumps(own)})" if own != value else ""
            yield f"{plan.method.name}.{key} = {json.dumps(value)}{yours}"
        yield ""
    yield "== Data"
    yield from notes
    yield from (f"Warning: {text}" for text in plan.warnings())
    resumed = f", resuming from step {done:,}" if (done := plan.resumption.step) else ""
    yield f"{plan.steps:,} steps of {plan.settings.sample.prompts} rows{resumed}."
    tasks = [plan.train.task(n, n) for n in range(min(len(plan.train), _ROWS_SHOWN))]
    for number, task in enumerate(tasks, 1):
        yield f"\n== Row {number}"
        yield from _show(plan, task)
    if teachers := plan.teacher:
        shown = {teachers.of(task) for task in tasks}
        for teacher, task in teachers.examples.items():
            if teacher not in shown:
                yield f"\n== The first row of {teacher.key}: {task.origin}"
                yield from _show(plan, plan.train.encoder.encode(task))
    yield "\n== Memory"
    yield _memory(plan)


def _show(plan: Plan, task: Task) -> Iterator[str]:
    [group] = from_data([task])
    for episode in group:
        if len(group) > 1:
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
    marked = zip(episode.completion_ids, episode.trainable, strict=True)
    for trained, run in groupby(marked, lambda pair: pair[1]):
        label = "it is trained to write" if trained else "it reads"
        parts.append((label, tokenizer, tuple(token for token, _ in run)))
    for label, reader, ids in parts:
        text, half = reader.decode(ids), _CHARACTERS_SHOWN // 2
        yield f"-- {label} ({len(ids)} tokens)"
        yield text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]}\n[…]\n{text[-half:]}"


def estimate(plan: Plan) -> int:
    """The peak bytes of a process, if every sample runs to its limit."""
    sample = plan.settings.sample
    tasks = [plan.train.task(n, n) for n in range(min(len(plan.train), _ROWS_MEASURED))]
    groups = from_data(tasks)
    prompt = max(len(episode.task.prompt_ids) for episode in flatten(groups))
    if plan.method.samples:
        completion, size = sample.max_new_tokens, sample.group_size
    else:
        completion = max(len(episode.completion_ids) for episode in flatten(groups))
        size = max(map(len, groups))
    batch = -(-sample.prompts // plan.processes) * (prompt + size * completion)
    micro_batch = min(batch, prompt + max(plan.token_budget, completion))
    cached = min(batch, plan.kv_budget) if plan.method.samples and not plan.vllm else 0
    return plan.memory.peak(micro_batch, cached)


def _memory(plan: Plan) -> str:
    peak, hardware = estimate(plan), plan.hardware
    total = hardware.total_memory()
    advice = f" That is unlikely to fit. {plan.ways_to_save_memory()}"
    return (
        f"About {peak / 1e9:.1f} GB{' a process' * (plan.processes > 1)} "
        f"of the {total / 1e9:.1f} GB on {hardware.device.type}, in "
        f"{hardware.precision}, training {plan.memory.policy.trained:,} parameters in "
        f"micro-batches of {plan.token_budget:,} tokens." + advice * (peak > total)
    )
