"""Everything about a run that can be known, and refused, before any weights load."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from etude.config.reading import Config
from etude.config.unused import no_effect
from etude.data.chat.lengths import Encoder
from etude.data.checking import Check
from etude.data.tasks import TaskSet
from etude.engine.device.hardware import Hardware, idle_gpu
from etude.engine.device.memory import MemoryPlan, ModelSize, layer_matrices
from etude.engine.load.policy import choose_trained
from etude.engine.mesh import SOLO, Mesh
from etude.engine.model.routing import routers_of
from etude.engine.parallel.sharding import layers_of
from etude.engine.vllm.start import VllmSetup
from etude.errors import InputError
from etude.methods.method import Method
from etude.rollouts.choose import rollout_of
from etude.runs.folder import RunFolder
from etude.runs.sources import source_notes
from etude.runs.trackers.tracking import check_installed
from etude.teachers.roster import Teachers
from etude.teachers.teacher import Student
from etude.trainer.preparing.inputs import (
    Inputs,
    RewardCheck,
    check_group_size,
    comparing,
    rewards_of,
)
from etude.trainer.preparing.prompted import (
    PromptedModel,
    check_template_options,
    find_policy,
    template_of,
)
from etude.trainer.preparing.resolved import Resolved, make_method
from etude.trainer.resuming import Resumption
from etude.trainer.steering import Steering


class Plan:
    def __init__(
        self,
        config: Config,
        processes: int | None = None,
        gpu_memory: float | None = None,
        *,
        mesh: Mesh = SOLO,
    ) -> None:
        """Every rank makes one, and closes it.

        `processes` plans for another number of them than are running, and `gpu_memory` for GPUs
        of so many GB.
        """
        with ExitStack() as cleanup:  # unless all goes well
            self._settle(config, mesh, processes, gpu_memory, cleanup)
            self.close = cleanup.pop_all().close

    def _settle(
        self,
        config: Config,
        mesh: Mesh,
        processes: int | None,
        gpu_memory: float | None,
        cleanup: ExitStack,
    ) -> None:
        self.method = method = make_method(config)
        self.settings = settings = method.settings  # which may have other defaults
        self.mesh = mesh = self._arranged(Mesh(shard=processes) if processes else mesh)
        check_installed(settings.trackers)
        self.steering = Steering(settings, mesh)
        self.policy = find_policy(settings)
        if not method.uses_logits:
            self.policy = replace(self.policy, source=self.policy.source.without_need_of_head())
        self.policy.source.check_trainable()
        self.teacher = self._find_teachers() if method.uses_teacher else None
        self.resolved = Resolved(method, config.typed)
        self.folder = RunFolder(settings.out, writes=not mesh.rank)
        self.resumption = Resumption(mesh, self.folder, self.resolved, self.policy.template)
        precision = mesh.broadcast(self.resumption.precision)
        hardware = (
            Hardware.imagined(settings.device, precision, gpu_memory, mesh)
            if gpu_memory
            else Hardware.choose(settings.device, precision, mesh)
        )
        self.hardware = replace(hardware, compiles=settings.compile)
        self._check_savings()
        self.rollout = cleanup.enter_context(
            closing(rollout_of(settings.env, self.policy.template))
        )
        self.rewards = rewards_of(settings, self.rollout, needed=method.uses_rewards)
        check_group_size(settings, comparing(self.rewards) if method.samples else ())

        method.check(self.policy.source, self.rewards.by_name)
        templates = [self.policy.template, *(one.template for one in self.teacher or ())]
        check_template_options(settings, templates)
        self.vllm = None
        if settings.sample.engine == "vllm":
            self.vllm = VllmSetup(
                settings,
                self.policy.source,
                self.hardware,
                self.mesh.processes,
                starts=processes is None,
            )
        self.memory = self._plan_memory()

        # Rewards that are not trained on need suit only the rows that they are reported for.
        scoring = RewardCheck(self.rewards, "all" if method.uses_rewards else "some")
        withheld = [c for each in (method, *method.included) for c in each.columns_read()]
        self._inputs = Inputs(
            settings,
            scoring,
            self.policy,
            self.teacher,
            method.given_replies(),
            withheld,
            method.name,
            self.rollout,
            [each.options for each in (method, *method.included)],
        )
        self.train, self.validation = self._read_data()
        self._check_images()
        method.check_data(self.train)
        scored = [self.train if method.samples else None, self.validation]
        scoring.conclude(*(tasks for tasks in scored if tasks))
        self.rewards.probe()
        if self.teacher:
            self.teacher.check_sources(self.train.sources | (self.validation or self.train).sources)
        epochs = settings.epochs or 1
        steps = settings.steps or math.ceil(epochs * len(self.train) / settings.sample.prompts)
        self.steps = self.resumption.settle(self.train, self.validation, steps)
        self.resumption.inputs["precision"] = self.hardware.precision

    def _arranged(self, mesh: Mesh) -> Mesh:
        """The same processes, along the axes that `[parallel]` asks for."""
        shard = min(self._shard_size() or mesh.processes, mesh.processes)
        replicate, left_over = divmod(mesh.processes, shard)
        if left_over:
            raise InputError(
                f"parallel.shard_size must divide the {mesh.processes} processes evenly."
            )
        timeout = timedelta(seconds=self.settings.parallel.timeout)
        return Mesh(replicate, shard, group=mesh.group, timeout=timeout)

    def _shard_size(self) -> int | None:
        settings, size = self.settings, self.settings.parallel.shard_size
        eight_bit = settings.optim.name == "adamw_8bit" and not settings.lora.rank
        if not (settings.lora.four_bit or eight_bit):
            return size
        if (size or 1) > 1:
            key = "optim.name=adamw_8bit" if eight_bit else "lora.four_bit"
            raise InputError(f"With {key}, weights cannot be sharded. Remove parallel.shard_size.")
        return 1

    def _check_savings(self) -> None:
        settings, frozen = self.settings, self.settings.frozen
        if frozen.offload and self.hardware.device.type != "cuda":
            raise InputError("frozen.offload moves weights off a CUDA device, and there is none.")
        packed = {
            "frozen.four_bit": frozen.four_bit,
            "lora.four_bit": settings.lora.four_bit,
            "optim.name=adamw_8bit": settings.optim.name == "adamw_8bit",
        }
        for key in filter(packed.get, packed):
            if not (self.hardware.memory or find_spec("bitsandbytes")):
                raise InputError(f"{key} needs bitsandbytes: pip install bitsandbytes")

    def _check_images(self) -> None:
        settings = self.settings
        if settings.optim.train_vision and not self.train.pictured:
            raise no_effect(
                "optim.train_vision", "no training row has an image that the model sees"
            )
        if origin := self.train.pictured or (self.validation and self.validation.pictured):
            if self.vllm:
                raise InputError(
                    f"{origin}: the row has an image, and etude sends none to vLLM. Remove "
                    "sample.engine, to use the built-in sampler."
                )
        elif settings.data.images:
            raise no_effect("data.images", "no row has an image")

    def _find_teachers(self) -> Teachers:
        settings, policy = self.settings, self.policy
        own = policy.template, policy.source.vocabulary, settings.sample.temperature
        teachers = Teachers(settings, Student(*own, template_of(settings)))
        for method in (self.method, *self.method.included):
            method.suit(teachers)
        return teachers

    def _check_optimiser(self, skeleton: Any, methods: Sequence[Method]) -> None:
        optim, matrices = self.settings.optim, layer_matrices(skeleton)
        if optim.name != "adamw" and not matrices:
            raise no_effect("optim.name", "no matrix of a layer is trained")
        others = sum(p.requires_grad for p in skeleton.parameters()) - len(matrices)
        others += sum(type(m).parameter_groups is not Method.parameter_groups for m in methods)
        for key in ("betas", "eps") if optim.name == "muon" and not others else ():
            # Not whether it was given, as a run's config.toml spells the defaults out.
            if getattr(optim, key) != getattr(type(optim)(), key):
                raise no_effect(
                    f"optim.{key}", "it is AdamW's, and Muon takes every trained weight"
                )

    def _plan_memory(self) -> MemoryPlan:
        settings, skeleton = self.settings, self.policy.source.skeleton()
        checkpointing = settings.optim.activation_checkpointing
        if checkpointing and not layers_of(skeleton):
            raise InputError(
                "optim.activation_checkpointing: this model has no layers that allow it."
            )
        if (settings.moe.balance or settings.moe.replay) and not routers_of(skeleton):
            raise no_effect(
                "moe", f"{self.policy.source.name} has no routers that etude can follow"
            )
        if settings.moe.replay and self.vllm:
            raise no_effect("moe.replay", "vLLM does not report its routing to etude")
        frozen = self.teacher.parameter_count() if self.teacher else 0
        trained = settings.lora, settings.seed, settings.optim.train_vision
        if (
            not choose_trained(skeleton, self.policy.source, *trained)
            and self.method.uses_reference
        ):
            frozen += ModelSize.of(skeleton).parameters
        ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        if self.vllm and (settings.lora.four_bit or any(hasattr(e, "base_layer") for e in ends)):
            raise InputError(
                "etude cannot send vLLM a 4-bit base, or an adapter on the embeddings or the head. "
                "Remove sample.engine, to use the built-in sampler."
            )
        size, methods = ModelSize.of(skeleton), (self.method, *self.method.included)
        self._check_optimiser(skeleton, methods)
        extra = sum(method.extra_memory(size) for method in methods)
        whole = self.hardware.dtype.itemsize * self.rewards.parameter_count()
        whole += self.vllm.resident if self.vllm else 0
        return MemoryPlan(
            self.hardware, size, frozen, checkpointing, extra, settings.frozen, whole,
            settings.optim.name, settings.lora.four_bit, self.method.samples and not self.vllm,
            sleeping=self.vllm.sleeping if self.vllm else 0,
        )  # fmt: skip

    def _read_data(self) -> tuple[TaskSet, TaskSet | None]:
        settings, data, samples = self.settings, self.settings.data, self.method.samples
        in_training = settings.sample.max_new_tokens if samples else 0
        in_validation = settings.eval_max_new_tokens if samples or self.rewards else 0
        scored = self.method.uses_rewards or data.holdout or not data.validates
        admit = self._inputs.admit if scored else self._inputs.check_tokens
        longest = max(in_training, in_validation if data.holdout else 0)
        # A user's own check may count on seeing every row, here and at every start.
        check = self.method.check_task
        built_in = [check] if check.__module__.startswith("etude.") else []
        train = self._inputs.training(longest, *built_in, admit, *self._fits_vllm(longest))
        for task in () if built_in else train.turns():
            check(task)
        if not data.validates:
            return train, None
        if data.holdout:
            train, validation = train.hold_out(data.holdout)
        else:
            validation = self._inputs.validation(in_validation, *self._fits_vllm(in_validation))
        return train, validation.first(settings.eval.prompts)

    def _fits_vllm(self, new_tokens: int) -> list[Check]:
        """A check of each row, where vLLM has a shorter context than the model."""
        template = copy.copy(self.policy.template)
        if not (self.vllm and new_tokens) or self.vllm.context == template.context:
            return []
        template.name, template.context = "vLLM (its max_model_len)", self.vllm.context
        return [Encoder(template, new_tokens=new_tokens).judge]

    @property
    def samples_builtin(self) -> bool:
        """Whether the built-in sampler runs, to train or to validate."""
        return not self.vllm and (self.method.samples or bool(self.rewards and self.validation))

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
        gpus = self.hardware.device.type == "cuda"
        gathers = activations and gpus and self.samples_builtin and self.hardware.mesh.shard > 1
        ways = {
            "set lora.rank": not own.lora.rank,
            "set lora.four_bit=true": own.lora.rank and not (own.lora.four_bit or self.vllm),
            "set optim.activation_checkpointing=true": activations
            and not own.optim.activation_checkpointing,
            "set frozen.four_bit=true": frozen and not (own.frozen.four_bit or own.frozen.offload),
            "lower optim.token_budget": activations and self.token_budget > 256,
            "lower sample.kv_budget": cached,
            "set sample.engine=vllm": gathers,
            "use more processes": gpus,
            "shorten the episodes": activations,
        }
        listed = "".join(f"{way}, " for way, possible in ways.items() if possible)
        return f"To need less, {listed}{'or ' * bool(listed)}use a smaller model."

    def warnings(self) -> list[str]:
        """What should stay with the run, for whoever reads its results."""
        idle = None if self.hardware.memory else idle_gpu(self.settings.device)
        gpus = [*filter(None, self.mesh.gather(idle))]
        lasting = self.resumption.warnings + self._inputs.warnings
        return lasting + gpus[:1] + (self.vllm.warnings if self.vllm else [])

    def notes(self) -> list[str]:
        """The row counts, and whatever else the user should know before the run."""
        held = f", {len(self.validation):,} to validate on" if self.validation else ""
        notes = [f"{len(self.train):,} rows to train on{held}.", *self._inputs.notes]
        notes += self.method.notes() + source_notes()
        for one in self.teacher or ():
            if one.source:
                notes += PromptedModel(one.source, one.template, self.settings).prompted_otherwise()
        if self.validation and self.settings.eval.samples < 2:
            notes += [
                f"{reward} compares the samples of a prompt, so it scores nothing in validation "
                "at eval.samples=1. Validate with another reward."
                for reward in comparing(self.rewards)[:1]
            ]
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
        env, turn = self.settings.env, self.settings.sample.max_new_tokens
        if env.active and self.method.samples and turn > env.max_tokens:
            notes.append(
                f"env.max_tokens ends an episode at {env.max_tokens:,} tokens, before "
                f"sample.max_new_tokens ends a turn at {turn:,}. Raise it."
            )
        if (idle := self.mesh.processes - self.settings.sample.prompts) > 0:
            notes.append(f"{idle} processes will have no prompt to work on. Raise sample.prompts.")
        fixed = not self.rollout.makes_prompts  # or else rows that read alike are other tasks
        if fixed and (count := self.train.duplicates):
            notes.append(f"{count:,} training rows repeat another one.")
        if fixed and self.validation and (count := self.validation.prompts_also_in(self.train)):
            notes.append(f"{count:,} validation prompts are also in the training data.")
        return notes + (self.teacher.notes() if self.teacher else [])
