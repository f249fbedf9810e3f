"""Refuse the settings that do not suit a run's model or its rows."""

from typing import Any

from etude.config.tables.top import Settings
from etude.config.tables.training import OptimSettings
from etude.config.unused import no_effect
from etude.data.tasks import TaskSet
from etude.engine.device.memory import layer_matrices
from etude.engine.model.routing import routers_of
from etude.engine.parallel.sharding import layers_of
from etude.errors import InputError
from etude.methods.method import Method

_USE_BUILTIN = "Remove sample.engine, to use the built-in sampler."


def check_model(settings: Settings, name: str, skeleton: Any) -> None:
    """`skeleton` is the policy on the meta device, with its adapter."""
    if settings.optim.activation_checkpointing and not layers_of(skeleton):
        raise InputError("optim.activation_checkpointing: this model has no layers that allow it.")
    if (settings.moe.balance or settings.moe.replay) and not routers_of(skeleton):
        raise no_effect("moe", f"{name} has no routers that etude can follow")
    if settings.sample.engine != "vllm":
        return
    if settings.moe.replay:
        raise no_effect("moe.replay", "vLLM does not report its routing to etude")
    ends = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if settings.lora.four_bit or any(hasattr(end, "base_layer") for end in ends):
        raise InputError(
            "etude cannot send vLLM a 4-bit base, or an adapter on the embeddings or the head. "
            + _USE_BUILTIN
        )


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
    if origin and settings.sample.engine == "vllm":
        raise InputError(
            f"{origin}: the row has an image, and etude sends none to vLLM. {_USE_BUILTIN}"
        )
    if settings.data.images and not origin:
        raise no_effect("data.images", "no row has an image")
