"""The variable-length FlashAttention kernel that ships inside torch, for CUDA.

The operators are called directly because `torch.nn.attention.varlen` lacks grouped heads and
partly filled caches in torch 2.11. The start-up check guards against a change in them.
"""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from etude.engine.device.hardware import Hardware

if TYPE_CHECKING:
    from etude.engine.attention.interface import Layer, SeqLens


def available(hardware: Hardware) -> bool:
    return (
        hardware.device.type == "cuda"
        and hardware.dtype == torch.bfloat16
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(hardware.device) >= (8, 0)
    )


def serves(layer: Layer, key: Tensor, value: Tensor) -> bool:
    width = key.shape[-1]
    fits = width == value.shape[-1] and width <= 256 and width % 8 == 0
    return layer.use_flash and not layer.softcap and fits


class Varlen:
    """Has the interface of `TiledAttention`, and runs all the sequences in one kernel."""

    def __init__(self, lengths: SeqLens, device: torch.device) -> None:
        offsets = (
            torch.tensor([0, *accumulate(each)], dtype=torch.int32, device=device)
            for each in (lengths.queries, lengths.keys)
        )
        self._shape = *offsets, max(lengths.queries), max(lengths.keys), 0.0, lengths.causal
        self._window = {}
        if lengths.window:
            self._window = {"window_size_left": lengths.window - 1, "window_size_right": 0}
        self._dropout_state: list[Tensor] = []  # which backward asks for, and never reads

    def forward(self, layer: Layer, *inputs: Tensor) -> list[Tensor]:
        output, logsumexp, *self._dropout_state, _ = torch.ops.aten._flash_attention_forward(
            *map(Tensor.contiguous, inputs), *self._shape, False, scale=layer.scale, **self._window
        )
        return [output, logsumexp.T]

    def backward(self, layer: Layer, *inputs: Tensor) -> list[Tensor]:
        *others, logsumexp = inputs
        gradients = torch.ops.aten._flash_attention_backward(
            *map(Tensor.contiguous, (*others, logsumexp.T)), *self._shape, *self._dropout_state,
            scale=layer.scale, **self._window,
        )  # fmt: skip
        return [*gradients]


class Spans:
    """The part of a cache that each (row, key head) attends to."""

    def __init__(self, starts: Tensor, lengths: Tensor, repeats: int) -> None:
        """starts, lengths: [rows × key heads], in the flattened cache."""
        numbers = torch.arange(len(starts) + 1, device=starts.device, dtype=torch.int32)
        self.query_offsets = numbers * repeats
        self.starts = torch.cat([starts, starts[-1:]]).int()
        self.lengths = lengths.int().contiguous()


def attend_cached(
    layer: Layer, query: Tensor, cache: list[Tensor], spans: Spans
) -> tuple[Tensor, Tensor]:
    """One decode step. query: [rows × key heads, repeats, head_dim].

    Each (row, key head) is a separate sequence, whose queries are the heads that share the
    key head, so that the cache is read once. Returns the output and its log-sum-exp.
    """
    _, repeats, width = query.shape
    flat = [x.contiguous().view(-1, 1, width) for x in (query, *cache)]
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        *flat, spans.query_offsets, spans.starts, repeats, cache[0].shape[1], 0.0, False, False,
        scale=layer.scale, seqused_k=spans.lengths,
    )  # fmt: skip
    # The kernel reports +inf for an empty span.
    logsumexp = logsumexp.view(-1, repeats, 1).nan_to_num(posinf=-torch.inf)
    return output.view(query.shape), logsumexp
