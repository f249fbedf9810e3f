"""Run a recurrent layer over many spans of tokens at once, each from its initial state."""

from collections.abc import Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.engine.attention.interface import Step

CHUNK = 64  # the kernels pad to a multiple of this; Mamba's default of 256 would mostly be padding


class ScanBatches:
    """Spans of similar length go in one padded batch, so that padding at most doubles the work."""

    def __init__(self, spans: Sequence[range], device: torch.device) -> None:
        def size(number: int) -> int:
            return ((len(spans[number]) - 1) // CHUNK).bit_length()

        order = sorted(range(len(spans)), key=size)
        self._batches: list[list[Tensor]] = []
        for _, group in groupby(order, size):
            numbers = torch.tensor([*group])
            starts, lengths = torch.tensor([(spans[n].start, len(spans[n])) for n in numbers]).T
            steps = torch.arange(int(lengths.max()))
            # Padding reads row 0, which `with_zero_row` puts before the tokens.
            indices = (starts[:, None] + steps + 1) * (steps < lengths[:, None])
            real = indices.flatten().nonzero()[:, 0]
            self._batches.append([x.to(device) for x in (numbers, lengths, indices, real)])
        self._unsort = torch.tensor(order).argsort().to(device)
        # The token of each row of the output.
        self.tokens = torch.tensor([token for n in order for token in spans[n]], device=device)

    def scan(self, step: Step, states: Tensor, padded: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The outputs for `tokens`, and each span's last state. `padded`: see `with_zero_row`."""
        outputs, ends = [], []
        for numbers, lengths, indices, real in self._batches:
            inputs = (
                x.index_select(0, indices.flatten()).unflatten(0, indices.shape) for x in padded
            )
            output, end = step(states.index_select(0, numbers), lengths, *inputs)
            outputs.append(output.flatten(0, 1).index_select(0, real))
            ends.append(end.to(states.dtype))
        return torch.cat(outputs), torch.cat(ends).index_select(0, self._unsort)


def with_zero_row(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [F.pad(x, (0, 0) * (x.dim() - 1) + (1, 0)) for x in inputs]
