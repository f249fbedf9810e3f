"""Replay a function from a CUDA graph, which spares the launch of each of its kernels.

A graph reads its tensors by address, so it outlasts a step only if they stay where they are.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from etude.engine.device.hardware import Hardware

StaticBuffers = dict[Hashable, Tensor]


def to_static_buffer(places: StaticBuffers | None, key: Hashable, value: Tensor) -> Tensor:
    """The value, at the address that this key's first one had, if there are `places` to keep."""
    if places is None or places.setdefault(key, value) is value:
        return value
    return places[key].copy_(value)


def available(module: nn.Module, hardware: Hardware) -> bool:
    """A graph cannot wait for the host, as experts do unless torch has a grouped kernel for them.

    transformers would then copy an expert for each token: 26 GB a layer for OLMoE at 256 rows.
    """
    if hardware.device.type != "cuda":
        return False
    return not any(hasattr(block, "experts") for block in module.modules()) or (
        hardware.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(hardware.device)[0] in (9, 10)
    )


def group_experts(module: Any) -> None:
    """Rule those copies out. Elsewhere they can save launches, but a graph has none to save."""
    if (config := module.config.get_text_config())._experts_implementation == "auto":
        config._experts_implementation = "grouped_mm"


class Graphs:
    """One graph for each length of the inputs. They share their memory, so a result lasts only
    until the next replay."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[list[Tensor], torch.cuda.CUDAGraph, Tensor]] = {}
        self._reading: object = None

    def invalidate_if_changed(self, addresses: object) -> None:
        """`addresses` stands for all that the function reads, besides its inputs."""
        if addresses != self._reading:
            self._graphs, self._reading = {}, addresses

    def replay(
        self,
        function: Callable[..., Tensor],
        rehearse: Callable[..., None],
        device: torch.device,
        *given: Tensor,
    ) -> Tensor:
        """`rehearse` runs the same kernels, and must change nothing that `function` reads."""
        if (size := len(given[0])) not in self._graphs:
            inputs = [tensor.to(device, copy=True) for tensor in given]
            rehearse(*inputs)  # a real run first, in which it may allocate
            self._graphs[size] = inputs, *self._capture(lambda: function(*inputs))
        inputs, graph, output = self._graphs[size]
        for own, tensor in zip(inputs, given, strict=True):
            own.copy_(tensor)
        graph.replay()
        return output

    def _capture(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for _, other, _ in self._graphs.values()), None)
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # which a failed capture leaves changed
            # In the default mode, a tool that uses CUDA on its own thread would break the capture.
            torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
        ):
            return graph, function()
