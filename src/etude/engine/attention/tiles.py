"""The attention kernel for any device: runs of queries over their keys, a tile at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from etude.engine.attention.interface import Layer, SeqLens

# Where a mask is needed, queries go in blocks, so that it is never length².
_BLOCK = 256
# The fused kernel skips what a triangle hides only 512 keys at a time, so blocks waste less.
_LONG = 2048


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    mask: Tensor | None  # to add to the scores


class TiledAttention:
    """All tensors are [tokens, heads, …]. A mass is the log-sum-exp of a query's scores."""

    def __init__(self, runs: SeqLens) -> None:
        self._runs = runs
        self._made: dict[tuple[bool, torch.dtype], list[_Tile]] = {}  # for every layer

    def forward(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The output and the mass."""
        fused, found = _fuses(layer, key, value), []
        for tile in self._tiles(fused, query):
            inputs = _by_head(query[tile.queries], key[tile.keys], value[tile.keys])
            if fused:
                parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    *inputs, 0.0, self._triangle(tile), attn_mask=tile.mask, scale=layer.scale
                )
            else:
                parts = _forward(layer, tile.mask, *inputs)
            found.append(_by_token(*parts))
        return joined(found)

    def backward(
        self, layer: Layer, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor,
        output: Tensor, mass: Tensor,
    ) -> list[Tensor]:  # fmt: skip
        """The gradients of query, key and value. `output` and `mass` may be over more keys."""
        fused = _fuses(layer, key, value)
        if fused and not torch.cpu._is_amx_tile_supported():  # fp32 is then twice as fast
            gradient, query, key, value, output = (
                x.float() for x in (gradient, query, key, value, output)
            )
        totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value)]
        for tile in self._tiles(fused, query):
            own, seen = tile.queries, tile.keys
            inputs = _by_head(
                gradient[own], query[own], key[seen], value[seen], output[own], mass[own]
            )
            if fused:
                parts = _fused_backward(layer, tile.mask, self._triangle(tile), *inputs)
            else:
                parts = _backward(layer, tile.mask, *inputs)
            for total, place, part in zip(
                totals, (own, seen, seen), _by_token(*parts), strict=True
            ):
                total[place].add_(part)
        return totals

    def _tiles(self, fused: bool, like: Tensor) -> list[_Tile]:
        if (kind := (fused, like.dtype)) not in self._made:
            self._made[kind] = [*self._cut(fused, like)]
        return self._made[kind]

    def _cut(self, fused: bool, like: Tensor) -> Iterator[_Tile]:
        runs, start, first = self._runs, 0, 0
        corner = cache(partial(self._corner, like))
        for queries, keys in zip(runs.queries, runs.keys, strict=True):
            # The fused kernel's own triangle lines the first query up with the first key.
            square = queries == keys <= (runs.window or keys) and not _BLOCK < keys < _LONG
            whole = fused and (square or not runs.causal)
            for low in range(0, queries, size := queries if whole else _BLOCK):
                high, before = min(low + size, queries), keys - queries
                oldest = max(0, before + low + 1 - runs.window) if runs.window else 0
                end = before + high if runs.causal else keys
                mask = corner()[low - high :, oldest - end :] if runs.causal and not whole else None
                yield _Tile(
                    slice(start + low, start + high), slice(first + oldest, first + end), mask
                )
            start, first = start + queries, first + keys

    def _corner(self, like: Tensor) -> Tensor:
        """Every tile's mask is the lower right corner of this."""
        queries, keys = min(_BLOCK, max(self._runs.queries)), max(self._runs.keys)
        hidden, before = like.new_full((queries, keys), -torch.inf), keys - queries
        return hidden.triu(before + 1) + hidden.tril(before - (self._runs.window or keys))

    def _triangle(self, tile: _Tile) -> bool:
        return self._runs.causal and tile.mask is None


def joined(results: Iterable[list[Tensor]]) -> list[Tensor]:
    """Several outputs and masses, end to end. A single one is not copied."""
    return [torch.cat(own) if len(own) > 1 else own[0] for own in zip(*results, strict=True)]


def _fuses(layer: Layer, key: Tensor, value: Tensor) -> bool:
    """SDPA's own kernel is called, as SDPA keeps the mass to itself."""
    return key.device.type == "cpu" and not layer.softcap and key.shape[-1] == value.shape[-1]


def _fused_backward(
    layer: Layer, mask: Tensor | None, triangle: bool, *inputs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, query, key, value, *rest = inputs
    heads = key.shape[1]
    if heads % torch.get_num_threads():  # a thread takes a key head, and none should be left idle
        key, value = (x.repeat_interleave(query.shape[1] // heads, 1) for x in (key, value))
    parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, *rest, 0.0, triangle, attn_mask=mask, scale=layer.scale
    )
    of_key, of_value = (x.unflatten(1, (heads, -1)).sum(2) for x in parts[1:])
    return parts[0], of_key, of_value


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1).unsqueeze(0) for x in tensors]


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [x.squeeze(0).transpose(0, 1) for x in tensors]


def _times(per_query: Tensor, per_key: Tensor) -> Tensor:
    """A product for each query head, with no copy of a key head for each that shares it."""
    folded = per_query.to(per_key.dtype).reshape(*per_key.shape[:2], -1, per_query.shape[-1])
    return (folded @ per_key).view(*per_query.shape[:3], -1)


def _scores(layer: Layer, query: Tensor, key: Tensor) -> Tensor:
    return layer.cap(_times(query, key.mT).float().mul_(layer.scale))


def _forward(
    layer: Layer, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    scores = _scores(layer, query, key)
    scores = scores if mask is None else scores.add_(mask)
    return _times(scores.softmax(-1), value), scores.logsumexp(-1)


def _backward(layer: Layer, mask: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    gradient, query, key, value, output, mass = inputs
    scores = _scores(layer, query, key)
    weights = ((scores if mask is None else scores + mask) - mass[..., None]).exp_()
    mean = (gradient.float() * output).sum(-1, keepdim=True)
    slopes = (_times(gradient, value.mT) - mean).mul_(weights).mul_(layer.scale)
    if layer.softcap:
        slopes *= 1 - (scores / layer.softcap).square()

    def over_queries(left: Tensor, right: Tensor) -> Tensor:
        left, right = (x.reshape(*key.shape[:2], -1, x.shape[-1]) for x in (left, right))
        return left.to(right.dtype).mT @ right

    return _times(slopes, key), over_queries(slopes, query), over_queries(weights, gradient)
