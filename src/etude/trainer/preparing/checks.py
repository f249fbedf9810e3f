"""Refuse the settings that do not suit a run's model or its rows."""

from dataclasses import replace
from typing import Any

import transformers

from etude.config.tables.top import Settings
from etude.config.tables.training import OptimSettings
from etude.config.unused import no_effect
from etude.data.tasks import TaskSet
from etude.engine.attention.interface import UnsupportedModelError
from etude.engine.attention.support import attention_layers
from etude.engine.device.memory import layer_matrices
from etude.engine.load.selfcheck import unsplittable_error
from etude.engine.mesh import Mesh
from etude.engine.model.routing import routers_of
from etude.engine.parallel.plans import Plan, expert_count, planned_experts, planned_linears
from etude.engine.parallel.sharding import layers_of
from etude.errors import InputError
from etude.methods.method import Method
from etude.teachers.roster import Teachers


def check_model(settings: Settings, name: str, skeleton: Any) -> None:
    """`skeleton` is the policy on the meta device, with its adapter."""
    if settings.optim.activation_checkpointing and not layers_of(skeleton):
        raise InputError("optim.activation_checkpointing: this model has no layers that allow it.")
    if (settings.moe.balance or settings.moe.replay) and not routers_of(skeleton):
        raise no_effect("moe", f"{name} has no routers that etude can follow")
    if settings.sample.engine != "vllm":
        return
    ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if settings.lora.four_bit or any(hasattr(end, "base_layer") for end in ends):
        raise InputError(
            "etude cannot send vLLM a 4-bit base, or an adapter on the embeddings or the head. "
            "Remove sample.engine, to use the built-in sampler."
        )


def check_parallel(
    settings: Settings, mesh: Mesh, name: str, skeleton: Any, teachers: Teachers | None
) -> None:
    """What a model cannot do is refused, even if there are too few processes for it to matter."""
    given, version = settings.parallel, f"transformers {transformers.__version__}"
    sources = filter(None, (teacher.source for teacher in teachers or ()))
    splits = max(given.context, given.tensor, given.experts) > 1
    models = [(name, skeleton), *((x.name, x.skeleton()) for x in sources if splits)]
    if given.experts > 1:
        mixtures = [x for x in models if any(hasattr(m, "experts") for m in x[1].modules())]
        if not mixtures:
            raise no_effect("parallel.experts", f"{name} has no experts")
        _check_experts(given.experts, version, *mixtures[0])
    if given.tensor > 1 and not (planned_experts(skeleton) or planned_linears(skeleton)):
        raise InputError(
            f"parallel.tensor: {version} has no plan to split the layers of {name}. Remove it; "
            "parallel.context needs no plan."
        )
    plan = Plan.of(skeleton, replace(mesh, experts=1))
    if mesh.tensor > 1 and not (plan.linears or plan.experts):
        raise InputError(f"parallel.tensor={mesh.tensor} divides no matrix of {name} evenly.")
    # A teacher that has no plan for its layers is only sharded, but must split tokens too.
    for each, module in models if mesh.context * mesh.tensor > 1 else ():
        try:
            attention_layers(module)
        except UnsupportedModelError as error:
            raise unsplittable_error(each, mesh, str(error)) from None


def _check_experts(degree: int, version: str, name: str, skeleton: Any) -> None:
    if not (experts := planned_experts(skeleton)):
        raise InputError(
            f"parallel.experts: {version} has no plan by which etude can split the experts of "
            f"{name}. Remove it."
        )
    for count in {*map(expert_count, experts)}:
        if count % degree:
            raise InputError(f"parallel.experts must divide the {count} experts of {name} evenly.")


def check_optimizer(method: Method, skeleton: Any) -> None:
    optim, matrices = method.settings.optim, layer_matrices(skeleton)
    if optim.name != "adamw" and not matrices:
        raise no_effect("optim.name", "no matrix of a layer is trained")
    others = sum(p.requires_grad for p in skeleton.parameters()) - len(matrices)
    methods = method.with_included
    others += sum(type(m).parameter_groups is not Method.parameter_groups for m in methods)
    for key in ("betas", "eps") if optim.name == "muon" and not others else ():
        # Not whether it was given, as a run's config.toml spells the defaults out.
        if getattr(optim, key) != OptimSettings.model_fields[key].default:
            raise no_effect(f"optim.{key}", "it is AdamW's, and Muon takes every trained weight")


def check_images(settings: Settings, train: TaskSet, validation: TaskSet | None) -> None:
    if settings.optim.train_vision and not train.pictured:
        raise no_effect("optim.train_vision", "no training row has an image that the model sees")
    origin = train.pictured or (validation and validation.pictured)
    if settings.data.images and not origin:
        raise no_effect("data.images", "no row has an image")
