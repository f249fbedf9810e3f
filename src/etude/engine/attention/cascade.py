"""Attention as passes of queries over some of their keys, merged by their log-sum-exp.

It is one algorithm for every device: only the kernel that runs a pass differs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from etude.engine.attention.interface import Layer, SeqLens
from etude.engine.attention.tiles import TiledAttention, joined
from etude.engine.device import flash

Pair = tuple[range, Sequence[range]]  # some queries, and the keys that they see


class Places:
    """Some ranges of tokens, end to end. If they adjoin, taking them copies nothing."""

    def __init__(self, spans: Sequence[range], device: torch.device) -> None:
        self.index: slice | Tensor = slice(spans[0].start, spans[-1].stop)
        if spans[0].step < 0 or any(one.stop != other.start for one, other in pairwise(spans)):
            places = [torch.arange(span.start, span.stop, span.step) for span in spans]
            self.index = torch.cat(places).to(device)

    def add(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.index, slice):
            total[self.index].add_(part)
        else:
            total.index_add_(0, self.index, part.to(total.dtype))


class PartialAttention:
    """No query is in two of its pairs."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        device: torch.device,
        *,
        causal: bool,
        window: int | None = None,
    ) -> None:
        self.queries = Places([queries for queries, _ in pairs], device)
        self.keys = Places([span for _, keys in pairs for span in keys], device)
        lengths = [len(queries) for queries, _ in pairs], [sum(map(len, keys)) for _, keys in pairs]
        self.runs, self._device = SeqLens(*lengths, causal, window), device
        self._tiles = TiledAttention(self.runs)

    @cached_property
    def _varlen(self) -> flash.Varlen:
        return flash.Varlen(self.runs, self._device)

    def kernel(self, use_flash: bool) -> TiledAttention | flash.Varlen:
        return self._varlen if use_flash else self._tiles

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries.index], key[self.keys.index], value[self.keys.index]


def sliding_window_parts(
    pairs: Iterable[Pair], window: int, limit: int, device: torch.device
) -> list[PartialAttention]:
    """Causal passes. Each branch sees another part of its prefix, so that part is gathered.

    No pass has more than `limit` keys, and one is gathered at a time.
    """
    groups: list[list[Pair]] = [[]]
    size = 0
    for queries, spans in pairs:
        keys, wanted = list[range](), len(queries) + window - 1
        for span in reversed(spans):
            keys[:0] = [span[-wanted:]] if wanted > 0 and span else []
            wanted -= len(span)
        if (size := size + (more := sum(map(len, keys)))) > limit:
            groups.append([])
            size = more
        groups[-1].append((queries, keys))
    return [PartialAttention(group, device, causal=True, window=window) for group in groups]


@dataclass(frozen=True)
class CascadeAttention:
    first: Sequence[PartialAttention]  # which hold every query once, in order
    further: Sequence[PartialAttention] = ()
    use_flash: bool = False

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = _Merged.apply(query, key, value, layer.sinks, layer, self)  # type: ignore[no-untyped-call]
        return output


def apply_sinks(output: Tensor, mass: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score for each head, whose value is zero. mass: [tokens, heads]."""
    return output * (mass - sinks).sigmoid()[..., None].to(output.dtype)


class _Merged(torch.autograd.Function):
    """Keeps its inputs, its output and its mass, and nothing of any one pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, layer: Layer,
        passes: CascadeAttention,
    ) -> Any:  # fmt: skip
        use_flash = passes.use_flash and flash.serves(layer, key, value)

        def run(each: PartialAttention) -> list[Tensor]:
            with torch.autocast(query.device.type, enabled=False):  # as in backward
                return each.kernel(use_flash).forward(layer, *each.inputs(query, key, value))

        output, mass = joined(map(run, passes.first))
        for each in passes.further:
            (part, more), places, output = run(each), each.queries.index, output.float()
            share = (more - mass[places]).sigmoid()[..., None]
            output[places] = output[places].lerp_(part.float(), share)
            mass[places] = torch.logaddexp(mass[places], more)
        if sinks is not None:
            output = apply_sinks(output, mass, sinks)
            mass = torch.logaddexp(mass, sinks.float())
        # Contiguous, so that the next layer keeps this tensor and not a copy.
        output = output.to(value.dtype).contiguous()
        ctx.layer, ctx.passes, ctx.use_flash = layer, passes, use_flash
        ctx.save_for_backward(query, key, value, sinks, output, mass)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *inputs, sinks, output, mass = ctx.saved_tensors
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs]
        for each in (*ctx.passes.first, *ctx.passes.further):
            own = each.queries.index
            parts = each.kernel(ctx.use_flash).backward(
                ctx.layer, gradient[own], *each.inputs(*inputs), output[own], mass[own]
            )
            for places, *pair in zip(
                (each.queries, each.keys, each.keys), totals, parts, strict=True
            ):
                places.add(*pair)
        sunk = None
        if ctx.needs_input_grad[3]:
            sunk = -((sinks - mass).exp() * (gradient.float() * output).sum(-1)).sum(0)
        return *totals, sunk, None, None
