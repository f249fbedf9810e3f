"""Everything about a run that can be known, and refused, before any weights load."""

import copy
import math
import pkgutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from etude.config.catalog import METHODS
from etude.config.reading import Config
from etude.config.tables import Settings
from etude.data.chat.lengths import Encoder
from etude.data.read.parts import Part, training_parts, validation_parts
from etude.data.tasks import TaskSet
from etude.engine import ranks
from etude.engine.device.hardware import Hardware, idle_gpu
from etude.engine.device.memory import MemoryPlan, ModelSize
from etude.engine.load.lora import add_adapter
from etude.engine.parallel.sharding import layers_of
from etude.engine.vllm.start import VllmSetup
from etude.episode import Task
from etude.errors import InputError
from etude.methods.method import Method
from etude.methods.sft import SFT
from etude.rewards.coverage import Coverage, readers
from etude.rewards.weighted import Rewards
from etude.runs.folder import RunFolder
from etude.runs.sources import source_notes
from etude.runs.trackers.tracking import check_installed
from etude.system.plugins import load_plugin
from etude.teachers.roster import Teachers
from etude.teachers.teacher import Student
from etude.trainer.prompted import PromptedModel, check_template_options, find_policy, template_of
from etude.trainer.resolved import Resolved
from etude.trainer.resuming import Resumption


class Plan:
    def __init__(self, config: Config, processes: int | None = None) -> None:
        """Every rank makes one. `processes` plans for another number of them than are running."""
        self.processes = processes or ranks.world_size()
        self.method = method = _make_method(config)
        self.settings = settings = method.settings  # which may have other defaults
        check_installed(settings.trackers)
        self.policy = find_policy(settings)
        self.teacher = self._find_teachers() if method.uses_teacher else None
        self.resolved = Resolved(method)
        self.folder = RunFolder(settings.out, writes=not ranks.rank())
        self.resumption = Resumption(self.folder, self.resolved, self.policy.template)
        self.hardware = Hardware.choose(settings.device, settings.precision).spread(
            self.processes, settings.parallel.shard_size, settings.parallel.timeout
        )
        self._check_frozen()
        self.rewards = Rewards(settings.rewards)
        self._comparing = [n for n, each in self.rewards.by_name.items() if each.compares_samples]
        if self._comparing and method.samples and settings.sample.group_size < 2:
            raise InputError(_needs_a_group(f"The reward {self._comparing[0]}"))

        method.check(self.policy.source, self.rewards.by_name)
        templates = [self.policy.template, *(one.template for one in self.teacher or ())]
        check_template_options(settings.data.template_options, templates)
        self.vllm = None
        if settings.sample.engine == "vllm":
            self.vllm = VllmSetup(settings, self.policy.source, self.hardware, self.processes)
        self.memory = self._plan_memory()

        self.train, self.validation = self._read_data()
        method.check_data(self.train)
        self._check_rewards()
        if self.teacher:
            self.teacher.check_sources(self.train.sources | (self.validation or self.train).sources)
        epochs = settings.epochs or 1
        steps = settings.steps or math.ceil(epochs * len(self.train) / settings.sample.prompts)
        self.steps = self.resumption.settle(self.train, self.validation, steps)

    def _check_frozen(self) -> None:
        frozen = self.settings.frozen
        if frozen.offload and self.hardware.device.type != "cuda":
            raise InputError("frozen.offload moves weights off a CUDA device, and there is none.")
        if frozen.four_bit and not find_spec("bitsandbytes"):
            raise InputError("frozen.four_bit needs bitsandbytes: pip install bitsandbytes")

    def _find_teachers(self) -> Teachers:
        settings, policy = self.settings, self.policy
        own = policy.template, policy.source.vocabulary, settings.sample.temperature
        teachers = Teachers(settings, Student(*own, template_of(settings)))
        for method in (self.method, *self.method.included):
            method.suit(teachers)
        return teachers

    def _plan_memory(self) -> MemoryPlan:
        settings, skeleton = self.settings, self.policy.source.skeleton()
        checkpointing = settings.optim.activation_checkpointing
        if checkpointing and not layers_of(skeleton):
            raise InputError(
                "optim.activation_checkpointing: this model has no layers that allow it."
            )
        frozen = self.teacher.parameter_count() if self.teacher else 0
        if settings.lora.rank:
            add_adapter(skeleton, settings.lora, settings.seed)
        elif self.method.uses_reference:
            frozen += ModelSize.of(skeleton).parameters
        size, methods = ModelSize.of(skeleton), (self.method, *self.method.included)
        extra = sum(method.extra_memory(size) for method in methods)
        whole = self.hardware.dtype.itemsize * self.rewards.parameter_count()
        whole += self.vllm.resident if self.vllm else 0
        return MemoryPlan(self.hardware, size, frozen, checkpointing, extra, settings.frozen, whole)

    def _read_data(self) -> tuple[TaskSet, TaskSet | None]:
        settings, data, samples = self.settings, self.settings.data, self.method.samples
        in_training = settings.sample.max_new_tokens if samples else 0
        in_validation = settings.eval_max_new_tokens if samples or self.rewards else 0

        # Rewards that are not trained on need suit only the rows that they are reported for.
        coverage = Coverage(self.rewards.by_name, strict=self.method.uses_rewards)

        def read(parts: list[Part], new_tokens: int, *checks: Callable[[Task], None]) -> TaskSet:
            teacher = self.teacher.admit if self.teacher else None
            limit = data.max_length, data.overlong == "truncate"
            encoder = Encoder(self.policy.template, teacher, not samples, new_tokens, *limit)
            tokens = partial(self._check_tokens, encoder)
            return TaskSet(parts, encoder, [*checks, tokens, *self._fits_vllm(new_tokens)])

        withheld = self._method_columns()
        parts = training_parts(data, needs_reply=not samples, withheld=withheld)
        scored = self.method.uses_rewards or bool(data.holdout) or not data.validates
        checks = [self.method.check_task, *[coverage.see] * scored]
        train = read(parts, max(in_training, in_validation if data.holdout else 0), *checks)
        if not data.validates:
            coverage.conclude()
            return train, None
        if data.holdout:
            train, validation = train.hold_out(data.holdout)
        else:
            parts = validation_parts(data, needs_reply=not samples, withheld=withheld)
            validation = read(parts, in_validation, coverage.see)
        coverage.conclude()
        return train, validation.first(settings.eval.prompts)

    def _check_tokens(self, encoder: Encoder, task: Task) -> None:
        self.policy.check_tokens(encoder.encode, task)
        if (teacher := self.teacher and self.teacher.of(task)) and teacher.source:
            encode = partial(teacher.template.encode, with_reply=False)
            PromptedModel(teacher.source, teacher.template).check_tokens(encode, task)

    def _method_columns(self) -> list[str]:
        return [c for each in (self.method, *self.method.included) for c in each.columns_read()]

    def _fits_vllm(self, new_tokens: int) -> list[Callable[[Task], Any]]:
        """A check of each row, where vLLM has a shorter context than the model."""
        template = copy.copy(self.policy.template)
        if not (self.vllm and new_tokens) or self.vllm.context == template.context:
            return []
        template.name, template.context = "vLLM (its max_model_len)", self.vllm.context
        return [Encoder(template, new_tokens=new_tokens).judge]

    def _check_rewards(self) -> None:
        scored = [self.train] if self.method.samples else []
        scored += [self.validation] if self.validation else []
        for tasks in scored:
            self.rewards.check(tasks.columns)
        self.rewards.probe()

    @property
    def token_budget(self) -> int:
        return self.settings.optim.token_budget or self.memory.token_budget()

    @property
    def kv_budget(self) -> int:
        return self.settings.sample.kv_budget or self.memory.kv_budget()

    def ways_to_save_memory(self, *, activations: bool = True) -> str:
        """Only those that this run can take and has not."""
        own, frozen = self.settings, self.memory.frozen_parameters
        cached = activations and self.method.samples and not self.vllm
        ways = {
            "set lora.rank": not own.lora.rank,
            "set optim.activation_checkpointing=true": activations
            and not own.optim.activation_checkpointing,
            "set frozen.four_bit=true": frozen and not (own.frozen.four_bit or own.frozen.offload),
            "lower optim.token_budget": activations and self.token_budget > 256,
            "lower sample.kv_budget": cached,
            "use more processes": self.hardware.device.type == "cuda",
            "shorten the episodes": activations,
        }
        listed = "".join(f"{way}, " for way, possible in ways.items() if possible)
        return f"To need less, {listed}{'or ' * bool(listed)}use a smaller model."

    def warnings(self) -> list[str]:
        """What should stay with the run, for whoever reads its results."""
        gpus = [*filter(None, ranks.gather(idle_gpu(self.settings.device)))]
        return self.resumption.warnings + gpus[:1]

    def notes(self) -> list[str]:
        """The row counts, and whatever else the user should know before the run."""
        held = f", {len(self.validation):,} to validate on" if self.validation else ""
        notes = [f"{len(self.train):,} rows to train on{held}."]
        separate = self.validation and not self.settings.data.holdout
        for tasks in (self.train, self.validation) if separate else (self.train,):
            for verdict in ("dropped", "truncated"):
                if tasks and (count := tasks.verdicts[verdict]):
                    notes.append(
                        f"{count:,} {tasks.judged} of {tasks.name} are over data.max_length: "
                        f"{verdict}."
                    )
        notes += self.policy.notes(self.settings) + self.method.notes() + source_notes()
        for one in self.teacher or ():
            if one.source:
                notes += PromptedModel(one.source, one.template).prompted_otherwise(self.settings)

        others = readers(self.rewards.by_name)
        others[f"the method {self.method.name}"] = self._method_columns()
        notes += self.train.notes(others, training=True)
        notes += self.validation.notes(others) if self.validation and separate else []
        if self._comparing and self.validation and self.settings.eval.samples < 2:
            notes.append(
                f"The reward {self._comparing[0]} compares the samples of a prompt, so it scores "
                "nothing in validation at eval.samples=1. Validate with another reward."
            )
        if self.memory.resident > self.hardware.total_memory():
            notes.append(
                f"The weights and the optimiser need {self.memory.resident / 1e9:.0f} GB, more "
                f"than this device has. {self.ways_to_save_memory(activations=False)}"
            )
        if count := self.train.with_special_text:
            notes.append(
                f"{count:,} training rows spell out a special token, which stays text. If it is "
                "meant as that token, set data.special_tokens=true."
            )
        if (idle := self.processes - self.settings.sample.prompts) > 0:
            notes.append(f"{idle} processes will have no prompt to work on. Raise sample.prompts.")
        if count := self.train.duplicates:
            notes.append(f"{count:,} training rows repeat another one.")
        if self.validation and (count := self.validation.prompts_also_in(self.train)):
            notes.append(f"{count:,} validation prompts are also in the training data.")
        return notes + (self.teacher.notes() if self.teacher else [])


def method_class(given: Any) -> type[Method]:
    kind = given
    if isinstance(kind, str):
        kind = pkgutil.resolve_name(METHODS[kind]) if kind in METHODS else load_plugin(kind)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"method: {given} is not a subclass of etude.Method.")
    return kind


def _make_method(config: Config) -> Method:
    settings, kind = config.settings, method_class(config.settings.method)
    if kind.name in Settings.model_fields:
        raise InputError(f"method: the name '{kind.name}' is taken by a setting. Choose another.")
    method = kind(config.options(kind.name, kind.Settings).with_defaults(**kind.preset), settings)
    method.included = [k(config.options(k.name, k.Settings), settings) for k in method.includes]
    config.refuse_tables_besides(*(each.name for each in (method, *method.included)))
    for other in method.included:
        method.uses_rewards |= other.uses_rewards
        method.uses_reference |= other.uses_reference
        method.unit = other.unit if method.unit == "token" else method.unit
    if settings.sample.group_size < 2:
        for name in (m.name for m in (method, *method.included) if m.compares_samples):
            raise InputError(_needs_a_group(name))
    own_episodes = not (isinstance(method, SFT) or kind.collect.__module__.startswith("etude."))
    if settings.data.turns == "together" and own_episodes:
        raise InputError(
            f"data.turns=together would have no effect: {method.name} has its own collect(), "
            "which takes a task as one turn. Set data.turns=all."
        )
    if method.uses_teacher and settings.teacher.model is None and not settings.teachers:
        raise InputError(f"{method.name} needs a teacher. Set teacher.model.")
    if method.uses_rewards and not any(reward.weight for reward in settings.rewards):
        raise InputError(
            f"{method.name} needs a reward with a weight. Set rewards, as in rewards=math."
        )
    whole = method.unit == "group" or not method.samples
    units = settings.sample.prompts * (1 if whole else settings.sample.group_size)
    if settings.optim.minibatches > units:
        raise InputError(
            f"optim.minibatches is more than the {units} that a batch can be cut into."
        )
    return method


def _needs_a_group(what: str) -> str:
    return (
        f"{what} compares the samples of a prompt with each other, so sample.group_size must be "
        "at least 2."
    )
