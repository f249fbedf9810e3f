"""What a run will hold in memory, and the settings that would make it less."""

from typing import Any

from etude.config.tables import Settings
from etude.engine.device.hardware import Hardware
from etude.engine.device.memory import MemoryPlan, ModelSize
from etude.engine.vllm.start import VllmSetup
from etude.methods.method import Method
from etude.rewards.weighted import Rewards
from etude.teachers.roster import Teachers


def plan_memory(
    method: Method,
    hardware: Hardware,
    skeleton: Any,
    teacher: Teachers | None,
    rewards: Rewards,
    vllm: VllmSetup | None,
) -> MemoryPlan:
    """`skeleton` is the policy on the meta device, with its adapter."""
    settings, size = method.settings, ModelSize.of(skeleton)
    copied = method.uses_reference and not settings.lora.rank  # an adapter's base is the reference
    reward_models = hardware.dtype.itemsize * rewards.parameter_count()
    return MemoryPlan(
        hardware,
        size,
        frozen_parameters=(teacher.parameter_count() if teacher else 0) + size.parameters * copied,
        checkpointing=settings.optim.activation_checkpointing,
        extra=sum(each.extra_memory(size) for each in method.with_included),
        frozen=settings.frozen,
        unsharded=reward_models + (vllm.resident if vllm else 0),
        optimizer=settings.optim.name,
        four_bit=settings.lora.four_bit,
        samples=method.samples and not vllm,
        sleeping=vllm.sleeping if vllm else 0,
    )


def ways_to_save_memory(
    settings: Settings, memory: MemoryPlan, token_budget: int = 0, *, sampler: bool = False
) -> str:
    """Those that the run can take and has not. Without a `token_budget`, only for its weights.

    `sampler` says whether the built-in sampler runs.
    """
    lora, frozen, vllm = settings.lora, settings.frozen, settings.sample.engine == "vllm"
    gpus = memory.hardware.device.type == "cuda"
    ways = {
        "set lora.rank": not lora.rank,
        "set lora.four_bit=true": lora.rank and not (lora.four_bit or vllm),
        "set optim.activation_checkpointing=true": token_budget and not memory.checkpointing,
        "set frozen.four_bit=true": memory.frozen_parameters
        and not (frozen.four_bit or frozen.offload),
        "lower optim.token_budget": token_budget > 256,
        "lower sample.kv_budget": sampler and memory.samples,
        "set sample.engine=vllm": sampler and gpus and memory.hardware.mesh.shard > 1,
        "use more processes": gpus,
        "shorten the episodes": token_budget,
    }
    listed = "".join(f"{way}, " for way, possible in ways.items() if possible)
    return f"To need less, {listed}{'or ' * bool(listed)}use a smaller model."
