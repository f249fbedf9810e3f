"""Replay a function from a CUDA graph, which spares the launch of each of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphs:
    """One graph for each length of the inputs."""

    def __init__(self) -> None:
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def replay(
        self, function: Callable[..., Tensor], rehearse: Callable[..., None], *given: Tensor
    ) -> Tensor:
        """`rehearse` runs the same kernels, and must change nothing that `function` reads."""
        if (size := len(given[0])) not in self._graphs:
            inputs = [tensor.cuda() for tensor in given]
            rehearse(*inputs)  # a real run first, in which it may allocate
            graph = torch.cuda.CUDAGraph()
            # Restores the stream even when a failed capture does not.
            with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
                self._graphs[size] = graph, inputs, function(*inputs)
        graph, inputs, output = self._graphs[size]
        for own, tensor in zip(inputs, given, strict=True):
            own.copy_(tensor)
        graph.replay()
        return output
