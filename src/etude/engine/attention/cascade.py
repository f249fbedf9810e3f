"""Cascade attention: queries attend to separate parts of their keys, and the results are merged.

A prefix that many queries share is then read once for them all. The merge weighs each part by its
log-sum-exp, and is the same on every device: only the kernel that runs a part differs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from etude.engine.attention.interface import Layer, SeqLens
from etude.engine.attention.tiles import TiledAttention, concatenated
from etude.engine.device import flash

Pair = tuple[range, Sequence[range]]  # some queries, and the keys that they see


class TokenIndex:
    """An index for some ranges of tokens. If they adjoin it is a slice, which copies nothing."""

    def __init__(self, spans: Sequence[range], device: torch.device) -> None:
        self.index: slice | Tensor = slice(spans[0].start, spans[-1].stop)
        if spans[0].step < 0 or any(one.stop != other.start for one, other in pairwise(spans)):
            ranges = [torch.arange(span.start, span.stop, span.step) for span in spans]
            self.index = torch.cat(ranges).to(device)

    def add(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.index, slice):
            total[self.index].add_(part)
        else:
            total.index_add_(0, self.index, part.to(total.dtype))


class PartialAttention:
    """One kernel call, for (queries, keys) pairs. No query is in two of the pairs."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        device: torch.device,
        *,
        causal: bool,
        window: int | None = None,
    ) -> None:
        self.queries = TokenIndex([queries for queries, _ in pairs], device)
        self.keys = TokenIndex([span for _, keys in pairs for span in keys], device)
        counts = [len(queries) for queries, _ in pairs], [sum(map(len, keys)) for _, keys in pairs]
        self.lengths, self._device = SeqLens(*counts, causal, window), device
        self._tiles = TiledAttention(self.lengths)

    @cached_property
    def _varlen(self) -> flash.Varlen:
        return flash.Varlen(self.lengths, self._device)

    def kernel(self, use_flash: bool) -> TiledAttention | flash.Varlen:
        return self._varlen if use_flash else self._tiles

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries.index], key[self.keys.index], value[self.keys.index]


def sliding_window_parts(
    pairs: Iterable[Pair], window: int, limit: int, device: torch.device
) -> list[PartialAttention]:
    """Causal parts for a sliding window, in which each branch gathers the keys that it can see.

    No part has more than `limit` keys, and one is gathered at a time.
    """
    groups: list[list[Pair]] = [[]]
    size = 0
    for queries, spans in pairs:
        keys, missing = list[range](), len(queries) + window - 1
        for span in reversed(spans):
            keys[:0] = [span[-missing:]] if missing > 0 and span else []
            missing -= len(span)
        if (size := size + (more := sum(map(len, keys)))) > limit:
            groups.append([])
            size = more
        groups[-1].append((queries, keys))
    return [PartialAttention(group, device, causal=True, window=window) for group in groups]


@dataclass(frozen=True)
class CascadeAttention:
    first: Sequence[PartialAttention]  # these hold every query once, in order
    rest: Sequence[PartialAttention] = ()  # these add more keys for some of the queries
    use_flash: bool = False

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = _Cascade.apply(query, key, value, layer.sinks, layer, self)  # type: ignore[no-untyped-call]
        return output


def apply_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score for each head, whose value is zero."""
    return output * (logsumexp - sinks).sigmoid()[..., None].to(output.dtype)


class _Cascade(torch.autograd.Function):
    """Saves its inputs and the merged output and log-sum-exp, and nothing of any one part."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, layer: Layer,
        cascade: CascadeAttention,
    ) -> Any:  # fmt: skip
        use_flash = cascade.use_flash and flash.serves(layer, key, value)

        def run(part: PartialAttention) -> list[Tensor]:
            with torch.autocast(query.device.type, enabled=False):  # as in backward
                return part.kernel(use_flash).forward(layer, *part.inputs(query, key, value))

        output, logsumexp = concatenated(map(run, cascade.first))
        for part in cascade.rest:
            (partial, more), rows, output = run(part), part.queries.index, output.float()
            share = (more - logsumexp[rows]).sigmoid()[..., None]
            output[rows] = output[rows].lerp_(partial.float(), share)
            logsumexp[rows] = torch.logaddexp(logsumexp[rows], more)
        if sinks is not None:
            output = apply_sinks(output, logsumexp, sinks)
            logsumexp = torch.logaddexp(logsumexp, sinks.float())
        # Contiguous, so that the next layer keeps this tensor and not a copy.
        output = output.to(value.dtype).contiguous()
        ctx.layer, ctx.cascade, ctx.use_flash = layer, cascade, use_flash
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *inputs, sinks, output, logsumexp = ctx.saved_tensors
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs]
        for part in (*ctx.cascade.first, *ctx.cascade.rest):
            rows = part.queries.index
            gradients = part.kernel(ctx.use_flash).backward(
                ctx.layer, gradient[rows], *part.inputs(*inputs), output[rows], logsumexp[rows]
            )
            indices = part.queries, part.keys, part.keys
            for index, *pair in zip(indices, totals, gradients, strict=True):
                index.add(*pair)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = -((sinks - logsumexp).exp() * (gradient.float() * output).sum(-1)).sum(0)
        return *totals, of_sinks, None, None
