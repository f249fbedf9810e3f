"""The hardware that a run is planned for: its devices, their precision and their mesh."""

import math
from datetime import timedelta
from importlib.util import find_spec

import torch

from etude.config.tables.top import Settings
from etude.engine.device.hardware import DTYPES, Hardware
from etude.engine.mesh import Mesh
from etude.errors import InputError
from etude.runs.folder import RunFolder


def choose_hardware(settings: Settings, mesh: Mesh, gpu_memory: float | None = None) -> Hardware:
    """A collective. With `gpu_memory`, the devices are GPUs of so many GiB that are not here."""
    mesh, folder = arranged(settings, mesh), RunFolder(settings.out, writes=False)
    keeps = settings.precision == "auto" and folder.checkpoints()  # its choice, on any machine
    precision = mesh.broadcast(folder.inputs().precision if keeps else settings.precision)
    if not gpu_memory:
        hardware = Hardware.choose(settings.device, precision, mesh)
    elif (device := settings.device) in ("auto", "cuda"):
        dtype = DTYPES["bf16" if precision == "auto" else precision]
        hardware = Hardware(torch.device("cuda"), dtype, mesh, int(gpu_memory * 2**30))
    else:
        raise InputError(f"--gpu-memory plans for a GPU, but device is '{device}'. Remove one.")
    if settings.frozen.offload and hardware.device.type != "cuda":
        raise InputError("frozen.offload moves weights off a CUDA device, and there is none.")
    quantized = "frozen.four_bit" if settings.frozen.four_bit else _quantizes_policy(settings)
    if quantized and not (gpu_memory or find_spec("bitsandbytes")):
        raise InputError(f"{quantized} needs bitsandbytes: pip install bitsandbytes")
    return hardware.compiling(settings.compile)


def _quantizes_policy(settings: Settings) -> str | None:
    """The setting that quantizes the policy's weights or its optimiser's state, if one does."""
    if settings.lora.four_bit:
        return "lora.four_bit"
    return "optim.name=adamw_8bit" if settings.optim.name == "adamw_8bit" else None


def arranged(settings: Settings, mesh: Mesh) -> Mesh:
    """The same processes along the axes of `[parallel]`. Of too few, each takes all it can."""
    given, lora, processes = settings.parallel, settings.lora, mesh.processes
    shard = min(given.shard_size or processes, processes)
    # An adapter is never sharded, so its optimiser's state may be quantized.
    if (quantized := _quantizes_policy(settings)) and (lora.four_bit or not lora.rank):
        if (given.shard_size or 1) > 1:
            raise InputError(
                f"With {quantized}, weights cannot be sharded. Remove parallel.shard_size."
            )
        shard = 1
    if processes % shard:
        raise InputError(f"parallel.shard_size must divide the {processes} processes evenly.")
    tensor, experts = (
        math.gcd(n, processes) if n > processes else n for n in (given.tensor, given.experts)
    )
    for key, degree in {"tensor": tensor, "experts": experts}.items():
        if not shard % degree:
            continue
        if quantized and shard == 1:
            raise InputError(f"With {quantized}, weights cannot be split. Remove parallel.{key}.")
        ranks = f"the {shard} processes" if shard == processes else f"parallel.shard_size={shard}"
        raise InputError(f"parallel.{key}={degree} must divide {ranks} evenly.")
    if processes % (tensor * (context := min(given.context, processes // tensor))):
        times = f" times parallel.tensor={tensor}" * (tensor > 1)
        raise InputError(
            f"parallel.context={context}{times} must divide the {processes} processes evenly."
        )
    timeout = timedelta(seconds=given.timeout)
    return Mesh(processes // shard, shard, context, tensor, experts, mesh.group, timeout)
