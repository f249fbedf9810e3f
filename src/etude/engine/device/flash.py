"""The variable-length FlashAttention kernel that ships inside torch, for CUDA.

The operators are called directly because `torch.nn.attention.varlen` lacks grouped heads and
partly filled caches in torch 2.11. The start-up check guards against a change in them.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from etude.engine.device.hardware import Hardware

if TYPE_CHECKING:
    from etude.engine.attention.interface import Layer


def available(hardware: Hardware) -> bool:
    return (
        hardware.device.type == "cuda"
        and hardware.dtype == torch.bfloat16
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(hardware.device) >= (8, 0)
    )


def serves(layer: Layer, key: Tensor, value: Tensor) -> bool:
    width = key.shape[-1]
    return not layer.softcap and width == value.shape[-1] and width <= 256 and width % 8 == 0


@dataclass(frozen=True)
class Gather:
    """Which keys each run of queries sees, as the kernel wants it."""

    index: Tensor
    bounds: tuple[Tensor, Tensor, int, int]  # query offsets, key offsets, and the longest of each

    @classmethod
    def of(cls, index: Tensor, queries: list[int], keys: list[int]) -> Gather:
        def offsets(lengths: list[int]) -> Tensor:
            return index.new_tensor([0, *accumulate(lengths)], dtype=torch.int32)

        return cls(index, (offsets(queries), offsets(keys), max(queries), max(keys)))


def attend_gathered(
    layer: Layer, query: Tensor, key: Tensor, value: Tensor, gather: Gather
) -> Tensor:
    output: Tensor = _Gathered.apply(query.contiguous(), key, value, layer, gather)  # type: ignore[no-untyped-call]
    return output


class _Gathered(torch.autograd.Function):
    """Gathers again in backward, so that a prompt's keys are not kept once per completion."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layer: Layer, gather: Gather
    ) -> Any:
        ctx.gather, ctx.options = gather, {"scale": layer.scale}
        if layer.window:
            ctx.options |= {"window_size_left": layer.window - 1, "window_size_right": 0}
        output, logsumexp, seed, offset, _ = torch.ops.aten._flash_attention_forward(
            query, key[gather.index], value[gather.index], *gather.bounds, 0.0, True, False,
            **ctx.options,
        )  # fmt: skip
        ctx.save_for_backward(query, key, value, output, logsumexp, seed, offset)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        query, key, value, output, logsumexp, seed, offset = ctx.saved_tensors
        index = ctx.gather.index
        query_gradient, *gathered = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), query, key[index], value[index], output, logsumexp,
            *ctx.gather.bounds, 0.0, True, seed, offset, **ctx.options,
        )  # fmt: skip
        key_gradient, value_gradient = (
            part.new_zeros(key.shape, dtype=torch.float32).index_add_(0, index, part.float())
            for part in gathered
        )
        return query_gradient, key_gradient.to(key.dtype), value_gradient.to(key.dtype), None, None


@dataclass(frozen=True)
class Spans:
    """The part of a cache that each (row, key head) attends to."""

    query_offsets: Tensor
    starts: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, starts: Tensor, lengths: Tensor, repeats: int) -> Spans:
        """starts, lengths: [rows × key heads], in the flattened cache."""
        offsets = torch.arange(len(starts) + 1, device=starts.device, dtype=torch.int32) * repeats
        return cls(offsets, torch.cat([starts, starts[-1:]]).int(), lengths.int().contiguous())


def attend_cached(
    layer: Layer, query: Tensor, cache: list[Tensor], spans: Spans
) -> tuple[Tensor, Tensor]:
    """One decode step. query: [rows × key heads, repeats, head_dim].

    Each (row, key head) is a sequence of its own, whose queries are the heads that share the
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
