"""Replay a function from a CUDA graph, which spares the launch of each of its kernels.

A graph reads its tensors by address, so it outlasts a step only if they stay where they are.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

Places = dict[Hashable, Tensor]


def in_place(places: Places | None, key: Hashable, value: Tensor) -> Tensor:
    """The value, at the address that this key's first one had, if there are `places` to keep."""
    if places is None or places.setdefault(key, value) is value:
        return value
    return places[key].copy_(value)


def capture(function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
    """What replays it, and the tensor that each replay writes."""
    graph = torch.cuda.CUDAGraph()
    # Restores the stream even when a failed capture does not.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        output = function()
    return graph.replay, output


class Graphs:
    """One graph for each length of the inputs."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[list[Tensor], Callable[[], None], Tensor]] = {}
        self._reading: object = None

    def keep_if_reading(self, addresses: object) -> None:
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
            self._graphs[size] = inputs, *capture(lambda: function(*inputs))
        inputs, replay, output = self._graphs[size]
        for own, tensor in zip(inputs, given, strict=True):
            own.copy_(tensor)
        replay()
        return output
