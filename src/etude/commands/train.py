"""`etude train` and `etude.train()`: load what a plan names, and run the loop."""

import logging
import os
import time
from contextlib import ExitStack, chdir, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etude.config.reading import Config
from etude.engine.device.hardware import Hardware
from etude.engine.load.reading import no_progress_bars_for_weights
from etude.errors import TrainingError
from etude.runs.display import Display
from etude.runs.folder import RunFolder
from etude.runs.sources import keep_sources
from etude.runs.trackers.tracking import tracking
from etude.system.output import output_guarded
from etude.trainer.build import build_trainer
from etude.trainer.plan import WAYS_TO_SAVE_MEMORY, Plan, make_plan
from etude.trainer.preparing.checks import unlearnable
from etude.trainer.preparing.hardware import choose_hardware
from etude.trainer.processes import joined
from etude.trainer.warnings import kept_warnings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    out: Path
    model: Path | None  # a transformers model folder; None if the run was interrupted
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl
    step: int | None = None  # that the model is of: the last, or with eval.patience the best


def train(config: str | os.PathLike[str] | None = None, /, **settings: Any) -> Result:
    """Train, or resume. Takes a config file or recipe name, and settings that override it.

    Tables are dicts. Models, tokenizers, data sets, reward functions and method classes may be
    given as objects, which are left unchanged. Raises InputError for bad input.
    """
    return train_from(Config.read(config, settings))


@output_guarded()
@torch.inference_mode(False)  # which also turns gradients on, whatever the caller has
def train_from(config: Config, started: float | None = None) -> Result:
    """`max_time` counts from `started`, a `time.time()`, or else from now."""
    settings = config.settings
    started = started or time.time()
    with ExitStack() as stack, no_progress_bars_for_weights():
        hardware = Hardware.choose(settings.device, "fp32")
        mesh = stack.enter_context(joined(hardware, settings.parallel.timeout))
        display, folder = Display(quiet=mesh.rank > 0), RunFolder(settings.out)
        with mesh.together():  # before anything in the folder is relied on
            if not mesh.rank:
                stack.enter_context(folder.locked())
        with closing(make_plan(config, choose_hardware(settings, mesh))) as plan:
            finished = _run(plan, display, started)
        if not finished:
            display.say("Stopped and saved. The same command resumes the run.")
            return Result(folder.path, None, [*folder.metrics()])
        display.summarize(folder, plan.settings.checkpoint.best)
        return Result(folder.path, folder.model, [*folder.metrics()], folder.model_step())


def _run(plan: Plan, display: Display, started: float) -> bool:
    """Returns whether the run has finished."""
    limit, tables = plan.settings.max_time, plan.resolved.tables()
    tracked = tracking(plan.settings.trackers, plan.folder, tables, limit and started + limit)
    for note in plan.notes:
        display.say(note)
    for text in plan.warnings:
        log.warning("Warning: %s", text)
    if plan.resumption.finished:
        for text in plan.resumption.warnings:
            plan.folder.warn(plan.steps, text, lasting=True)
        display.say(f"This run has done its {plan.steps} steps. Raise steps to continue it.")
        with tracked:  # a tracker may be new, or behind
            return True
    if plan.memory.resident > plan.hardware.total_memory():  # a CPU would give no error to explain
        need = f"The weights and the optimiser need {plan.memory.resident / 1e9:.0f} GB"
        display.say(f"{need}, more than this device has. {WAYS_TO_SAVE_MEMORY}")
    try:
        with chdir(os.curdir):  # and back, if a method's own code leaves
            trainer = build_trainer(plan, display, started)
        run = trainer.run

        def keep_warning(text: str) -> None:
            plan.folder.warn(run.step, text, lasting=True)

        found = unlearnable(plan.method, plan.policy, run.policy, plan.train, plan.resumption.step)
        for text in found:
            log.warning("Warning: %s", text)
        with run.mesh.together():
            step = 0 if plan.resumption.branch else run.step
            plan.folder.begin(tables, step, plan.resumption.inputs)
            for text in plan.warnings + found:
                keep_warning(text)
        keep_sources(run.policy, plan.folder.path, lora=bool(plan.settings.lora.rank))
        with tracked, kept_warnings(keep_warning):
            return trainer.train()
    except torch.OutOfMemoryError as error:
        raise TrainingError(f"The device is out of memory. {WAYS_TO_SAVE_MEMORY}") from error
