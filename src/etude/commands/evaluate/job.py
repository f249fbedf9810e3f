"""Validate each model as training would, keep every sample, and work out the result."""

import gc
import os
import re
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch

from etude.commands.evaluate.figures import Figures
from etude.commands.evaluate.intervals import CONFIDENCE, Estimate
from etude.commands.evaluate.output import ResultFolder
from etude.commands.evaluate.request import Evaluation
from etude.commands.evaluate.subject import Subject, find_subjects
from etude.config.section import described as described_object
from etude.config.tables.evaluating import EvaluationSettings
from etude.config.variables import storable
from etude.engine.device.hardware import Hardware, idle_gpu
from etude.engine.load.progress import no_progress_bars_for_weights
from etude.episode import Episode
from etude.errors import ScoringError, TrainingError
from etude.hiding import hide
from etude.rewards.passing import Passing
from etude.rewards.weighted import Rewards
from etude.rollout_worker import Progress, RolloutWorker
from etude.rollouts.runner import EpisodeRunner
from etude.runs.display import Display
from etude.runs.folder import RunFolder
from etude.runs.samples import described
from etude.system.files import user_path
from etude.system.run_paths import is_run

FORMAT = 1
_FILES = {"model": "samples.jsonl", "baseline": "baseline.jsonl"}


def evaluate(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> dict[str, Any]:
    """Measure a model. Takes a run folder or a config, and the keys of `etude eval`.

    Returns what `result.json` holds. Raises InputError for bad input.
    """
    return measure(Evaluation.read(os.fspath(config) if config else None, settings))


def measure(request: Evaluation) -> dict[str, Any]:
    settings, display = request.settings, Display()
    output = ResultFolder(settings.out, settings.model)
    hardware = Hardware.choose(settings.device, settings.precision)
    with ExitStack() as cleanup:
        subjects, rewards = find_subjects(request, cleanup)
        rewards.probe()
        notes = [*dict.fromkeys(request.notes + [n for each in subjects for n in each.notes])]
        notes += filter(None, [idle_gpu(settings.device)])
        for note in notes:
            display.say(note)
        passing = Passing.of(rewards, settings.min_score)
        step = _step_of(settings.model)
        job = _Evaluator(settings, hardware, rewards, passing, output, display, step)
        output.create()
        cleanup.callback(output.discard_if_empty)
        cleanup.enter_context(no_progress_bars_for_weights())
        try:
            rewards.load(settings.device, settings.precision)
            hardware.keep_freed_memory()
            measured = [job.measure(subject) for subject in subjects]
        except torch.OutOfMemoryError as error:
            raise TrainingError("The device is out of memory. Lower sample.kv_budget.") from error
    result = {
        "format": FORMAT,
        "out": str(output.path),
        "rows": len(subjects[0].tasks),
        "confidence": CONFIDENCE,
        "pass": {"rewards": [*passing.rewards], "min_score": passing.min_score},
        "settings": storable(_defining(settings, hardware)),
        "notes": hide(notes),
    }
    for subject, (figures, metrics) in zip(subjects, measured, strict=True):
        counts = {name: getattr(figures, name) for name in ("samples", "passed", "unscored")}
        found = {"figures": _plain(figures.estimates()), "metrics": metrics}
        result[subject.role] = {"name": subject.name, **counts, **found}
    if len(measured) > 1:
        result["difference"] = _plain(measured[0][0].minus(measured[1][0]))
    output.finish(shown := dict(hide(result, data=True)))
    return shown


@dataclass
class _Evaluator:
    settings: EvaluationSettings
    hardware: Hardware
    rewards: Rewards
    passing: Passing
    output: ResultFolder
    display: Display
    step: int  # what rewards are told, the same for both models

    def measure(self, subject: Subject) -> tuple[Figures, dict[str, float]]:
        """The figures, and the metrics that validation and the rewards log."""
        worker, total = self._load(subject), len(subject.tasks)
        figures = Figures(self.passing, subject.rollout)
        for tasks in worker.held_out_batches(subject.tasks, self.settings.eval.samples):
            with worker.environments():
                groups = worker.evaluate(tasks, self.settings)
            worker.describe(groups, sampled=True)
            for group in groups:
                figures.add(group)
                self.output.add(_FILES[subject.role], map(self._row, group))
            self.display.say(f"{groups[-1][0].task.position + 1:,}/{total:,} rows")
        if figures.unscored == figures.samples:
            raise ScoringError(
                f"No sample of {subject.name} was scored, so there is no result. "
                "Does the reward suit these rows?"
            )
        metrics = sorted(worker.metrics.values().items())
        return figures, {name: value for name, value in metrics if not name.startswith("time/")}

    def _load(self, subject: Subject) -> RolloutWorker:
        gc.collect()  # the last model, which is in cycles
        settings, others = self.settings, self.rewards.parameter_count()
        sampler = subject.policy.load_sampler(self.hardware, others)
        self.display.say(
            f"Evaluating {subject.name}: {self.hardware.device.type}, "
            f"{self.hardware.precision}, {sampler.model.path}."
        )
        runner = EpisodeRunner(sampler, subject.policy.template, subject.rollout)
        return RolloutWorker(runner, self.rewards, Progress(settings.steps or self.step, self.step))

    def _row(self, episode: Episode) -> dict[str, Any]:
        """Unlike a run's saved samples, it is never shortened, so that it can be graded again."""
        task = episode.task
        row = described(episode) | {"origin": task.origin, "passed": self.passing.verdict(episode)}
        return row | ({"data_source": task.source} if task.source else {})


def _step_of(model: str) -> int:
    """The steps that a run or a checkpoint has taken, which a reward function may read."""
    path = user_path(model)
    if found := re.fullmatch(r"step-(\d+)", path.name):
        return int(found[1])
    return RunFolder(path).model_step() if is_run(path) else 0


def _plain(estimates: dict[str, Estimate]) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in estimates.items()}


def _defining(settings: EvaluationSettings, hardware: Hardware) -> dict[str, Any]:
    """The settings that the figures depend on."""
    kept: dict[str, Any] = dict.fromkeys(["tokenizer", "data", "rewards"], True)
    kept["sample"] = {"opening", "after_thinking"}
    values = settings.model_dump(
        mode="json", include=kept, exclude_defaults=True, fallback=described_object
    )
    if settings.env.active:
        values["env"] = settings.env.model_dump(
            mode="json", exclude_none=True, fallback=described_object
        )
    drawn = settings.eval.model_dump(exclude={"every", "patience"})
    return {key: value for key, value in values.items() if value} | {
        "seed": settings.seed,
        "device": hardware.device.type,
        "precision": hardware.precision,
        "eval": drawn | {"max_new_tokens": settings.eval_max_new_tokens},
    }
