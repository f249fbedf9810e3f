"""The built-in sampler's KV cache, and the three attention layouts that fill and read it.

A sequence is a prefix, which its group shares and the cache holds once, and then its suffix.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, count, pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.engine.attention.cascade import CascadeAttention, apply_sinks
from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.recurrent import ScanBatches, with_zero_row
from etude.engine.attention.tree_layout import TreeLayout
from etude.engine.device import flash

T = TypeVar("T")
KeysValues = list[Tensor]  # the two, each [slots × key heads, a slot's tokens, head_dim]


@dataclass(frozen=True)
class CacheShape:
    prefix_slots: int = 0
    prefix_tokens: int = 0  # the length of each of those slots
    slots: int = 0  # for suffixes
    suffix_tokens: int = 0
    group_size: int = 0  # the most running sequences that share one prefix


class KVCache:
    def __init__(self, shape: CacheShape | None = None) -> None:
        self.shape = shape or CacheShape()
        self.prefixes: dict[int, KeysValues] = {}  # by layer
        self.suffixes: dict[int, KeysValues] = {}
        # For each scan of a forward, the recurrent state after each prefix and after each suffix.
        self.states: list[list[Tensor]] = []

    def tensors(self) -> Iterator[Tensor]:
        return chain(*self.prefixes.values(), *self.suffixes.values(), *self.states)

    def of_layer(self, layer: Layer, key: Tensor, value: Tensor) -> tuple[KeysValues, KeysValues]:
        """A layer's prefixes and suffixes, which are allocated when it first shows its shapes."""
        if layer.number not in self.suffixes:
            for store, slots, tokens in self._stores(self.shape):
                # Zeros, as a masked entry is still multiplied by its weight of 0.
                store[layer.number] = [
                    x.new_zeros((slots * x.shape[1], tokens, x.shape[2])) for x in (key, value)
                ]
        return self.prefixes[layer.number], self.suffixes[layer.number]

    def of_scan(self, scan: int, recurrence: Recurrence, device: torch.device) -> list[Tensor]:
        """A scan's states for prefixes and for suffixes, which are allocated on first use."""
        if scan == len(self.states):
            counts = self.shape.prefix_slots, self.shape.slots
            self.states.append([recurrence.zeros(slots, device) for slots in counts])
        return self.states[scan]

    def fork_states(self, prefix_slots: list[int], slots: list[int], empty: int | None) -> None:
        """Copy prefixes' states to suffixes. `empty` is the slot of a prefix with no tokens."""
        for of_prefixes, of_suffixes in self.states:
            if empty is not None:
                of_prefixes[empty] = 0
            of_suffixes[slots] = of_prefixes[prefix_slots]

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Copy suffixes, given as (source slot, target slot, tokens). Two may change places."""
        stores = [x.unflatten(0, (self.shape.slots, -1)) for x in chain(*self.suffixes.values())]

        def views(slot: int, tokens: int) -> list[Tensor]:
            return [x[slot, :, :tokens] for x in stores] + [x[slot] for _, x in self.states]

        overwritten, targets, sources = {target for _, target, _ in moves}, [], []
        for source, target, tokens in moves:
            sources += [x.clone() if source in overwritten else x for x in views(source, tokens)]
            targets += views(target, tokens)
        if targets:
            torch._foreach_copy_(targets, sources)

    def resize(self, shape: CacheShape, prefix_slots: list[int], slots: list[int]) -> None:
        """Take a new shape, a layer at a time. The given slots become the first, and others go."""
        old, self.shape = self.shape, shape
        sides = zip(self._stores(old), self._stores(shape), (prefix_slots, slots), strict=True)
        for side, ((store, before, _), (_, after, tokens), kept) in enumerate(sides):
            added = after - len(kept)
            for layer in store:
                store[layer] = [x.unflatten(0, (before, -1))[kept] for x in store[layer]]
                padding = (0, 0, 0, tokens - store[layer][0].shape[2], 0, 0, 0, added)
                store[layer] = [F.pad(x, padding).flatten(0, 1) for x in store[layer]]
            for pair in self.states:
                pair[side] = F.pad(pair[side][kept], (0, 0) * (pair[side].dim() - 1) + (0, added))

    def _stores(self, shape: CacheShape) -> list[tuple[dict[int, KeysValues], int, int]]:
        """The prefixes and the suffixes, each with its number of slots and a slot's length."""
        return [
            (self.prefixes, shape.prefix_slots, shape.prefix_tokens),
            (self.suffixes, shape.slots, shape.suffix_tokens),
        ]


class Prefill:
    """Attends over a tree of prefixes, and stores each one's keys and values in its slot."""

    def __init__(self, cache: KVCache, slots: Sequence[int], layout: TreeLayout) -> None:
        self._cache, self._layout, self._scans = cache, layout, count()
        tree, device = layout.tree, layout.device
        self._slots = torch.tensor(slots, device=device)
        # For each token to store: its place in the tree, its prefix's slot, and its place there.
        sources = [index for path in tree.paths for index in tree.indices(path)]
        self._sources = torch.tensor(sources, device=device)
        lengths = torch.tensor([*map(len, tree.sequences)])
        self._token_slots = torch.tensor(slots).repeat_interleave(lengths).to(device)
        self._places = torch.tensor(tree.positions, device=device)[self._sources]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefixes, _ = self._cache.of_layer(layer, key, value)
        for store, new in zip(prefixes, (key, value), strict=True):
            by_slot = store.unflatten(0, (-1, new.shape[1]))
            by_slot[self._token_slots, :, self._places] = new[self._sources]
        return self._layout.attend(layer, query, key, value)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        states, _ = self._cache.of_scan(next(self._scans), recurrence, self._layout.device)
        output, ends = self._layout.scan_to_ends(recurrence, inputs)
        states[self._slots] = torch.cat(ends)[self._layout.last_state_indices]
        return output


@dataclass(frozen=True)
class Extent:
    """Where in the cache one sequence's chunk goes."""

    prefix_slot: int
    prefix_length: int
    slot: int
    span: range  # its tokens' places in the suffix


class ChunkedPrefill:
    """A chunk of tokens for each of some sequences, attending to its prefix and its suffix so far.

    Sequences that share a prefix must be adjacent, so that it is read once for them all.
    """

    def __init__(self, cache: KVCache, chunks: Sequence[Extent], device: torch.device) -> None:
        self._cache, self._chunks, self._device, self._scans = cache, chunks, device, count()
        self._prefix_lengths = {chunk.prefix_slot: chunk.prefix_length for chunk in chunks}
        self._queries = _end_to_end(len(chunk.span) for chunk in chunks)
        places = [(chunk.slot, place) for chunk in chunks for place in chunk.span]
        self._slots, self._places = torch.tensor(places, device=device).T  # of each token
        # `attend` gathers the keys of each prefix once, and then those of each suffix.
        spans = _end_to_end([*self._prefix_lengths.values(), *(c.span.stop for c in chunks)])
        prefixes = dict(zip(self._prefix_lengths, spans, strict=False))
        branches = []
        for chunk, queries, suffix in zip(
            chunks, self._queries, spans[len(prefixes) :], strict=True
        ):
            prefix = prefixes[chunk.prefix_slot]
            branches.append((queries, [prefix, suffix] if prefix else [suffix]))
        self._cascade = CascadeAttention(branches)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        gathered = []
        for *pair, new in zip(*self._cache.of_layer(layer, key, value), (key, value), strict=True):
            prefixes, suffixes = (x.unflatten(0, (-1, new.shape[1])) for x in pair)
            suffixes[self._slots, :, self._places] = new
            parts = [prefixes[slot, :, :length] for slot, length in self._prefix_lengths.items()]
            parts += [suffixes[chunk.slot, :, : chunk.span.stop] for chunk in self._chunks]
            gathered.append(torch.cat(parts, 1).transpose(0, 1))
        return self._cascade.attend(layer, query, *gathered)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        _, states = self._cache.of_scan(next(self._scans), recurrence, self._device)
        batch, slots = self._scan_batch
        output, states[slots] = batch.scan(recurrence.step, states[slots], with_zero_row(inputs))
        return output[batch.tokens.argsort()]

    @cached_property
    def _scan_batch(self) -> tuple[ScanBatches, Tensor]:
        slots = torch.tensor([chunk.slot for chunk in self._chunks], device=self._device)
        return ScanBatches(self._queries, self._device), slots


def _end_to_end(lengths: Iterable[int]) -> list[range]:
    return [range(*pair) for pair in pairwise(accumulate(lengths, initial=0))]


class DecodeStep:
    """One new token in each row, attending to its prefix and its suffix. Row n has slot n.

    A step is hundreds of tiny operations, so whatever layers have in common is worked out once.
    """

    def __init__(
        self, cache: KVCache, indices: Tensor, in_use: tuple[int, int, int] | None
    ) -> None:
        """indices: [4, rows], of prefix slots, group indices, prefix lengths and suffix lengths.

        `in_use` is the prefix slots, prefix tokens and suffix tokens that have to be read. Without
        it the whole cache is read, so that shapes never change, as a CUDA graph requires. A row
        that only pads such a graph's batch has a group index of −1.
        """
        self._cache = cache
        self._prefix_slot, self._group_index, self._prefix_length, self._length = indices
        self._slot = torch.arange(indices.shape[1], device=indices.device)
        shape = cache.shape
        self._in_use = in_use or (shape.prefix_slots, shape.prefix_tokens, shape.suffix_tokens)
        self._memo: dict[object, Any] = {}
        self._scans, self._padded = count(), in_use is None

    def _once(self, method: Callable[..., T], *arguments: Hashable) -> T:
        key = (method.__name__, arguments)
        if key not in self._memo:
            self._memo[key] = method(*arguments)
        result: T = self._memo[key]
        return result

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefixes, suffixes = self._cache.of_layer(layer, key, value)
        heads = key.shape[1]
        places = self._once(self._slot_mapping, heads)
        for store, new in zip(suffixes, (key, value), strict=True):
            store.view(-1, new.shape[-1]).index_copy_(0, places, new.flatten(0, 1))
        # [rows × key heads, the query heads that share each, head_dim]
        folded = query.reshape(len(places), -1, query.shape[-1])
        kernel = self._flash if flash.serves(layer, key, value) else self._plain
        return kernel(layer, heads, folded, prefixes, suffixes).view(*query.shape[:2], -1)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        _, of_suffixes = self._cache.of_scan(next(self._scans), recurrence, self._slot.device)
        states, lengths = of_suffixes[: len(self._slot)], self._once(torch.ones_like, self._slot)
        output, after = recurrence.step(states, lengths, *(x[:, None] for x in inputs))
        if self._padded:
            real = self._group_index.view(-1, *[1] * len(recurrence.shape)) >= 0
            after = after.where(real, states)
        states.copy_(after)
        return output[:, 0]

    def _slot_mapping(self, heads: int) -> Tensor:
        """[rows × key heads]: where each new key goes among a layer's flattened suffixes."""
        starts: Tensor = _head_indices(self._slot, heads) * self._cache.shape.suffix_tokens
        return starts.add(self._length[:, None]).flatten()

    def _visible(self, window: int | None) -> Sequence[tuple[Tensor, Tensor]]:
        """The [first, end) of the tokens that each row sees in its prefix, and in its suffix."""
        end = self._length + 1
        total = self._prefix_length + end
        hidden = (total - window).clamp(min=0) if window else torch.zeros_like(end)
        in_prefix = torch.minimum(hidden, self._prefix_length)
        return (in_prefix, self._prefix_length), (hidden - in_prefix, end)

    def _flash(
        self, layer: Layer, heads: int, query: Tensor, prefixes: KeysValues, suffixes: KeysValues
    ) -> Tensor:
        """Attend to the prefix and to the suffix apart, and merge them by their log-sum-exp."""
        in_prefix, in_suffix = self._once(self._spans, layer.window, heads, query.shape[1])
        of_prefix, prefix_lse = flash.attend_cached(layer, query, prefixes, in_prefix)
        of_suffix, suffix_lse = flash.attend_cached(layer, query, suffixes, in_suffix)
        share = (prefix_lse - suffix_lse).sigmoid().to(of_suffix.dtype)
        output = torch.lerp(of_suffix, of_prefix, share)
        if layer.sinks is None:
            return output
        return _with_sinks(output, torch.logaddexp(prefix_lse, suffix_lse), layer.sinks)

    def _spans(self, window: int | None, heads: int, repeats: int) -> list[flash.Spans]:
        shape = self._cache.shape
        stores = (self._prefix_slot, shape.prefix_tokens), (self._slot, shape.suffix_tokens)
        return [
            flash.Spans(
                (_head_indices(slots, heads) * capacity + first[:, None]).flatten(),
                (end - first)[:, None].expand(-1, heads).flatten(),
                repeats,
            )
            for (slots, capacity), (first, end) in zip(stores, self._visible(window), strict=True)
        ]

    def _plain(
        self, layer: Layer, heads: int, query: Tensor, prefixes: KeysValues, suffixes: KeysValues
    ) -> Tensor:
        """Attend with explicit scores, and one softmax over the prefix and the suffix."""
        prefix_slots, *lengths = self._in_use
        used = [x[: prefix_slots * heads, : lengths[0]] for x in prefixes]
        used += [x[: len(query), : lengths[1]] for x in suffixes]
        if query.is_cpu and query.dtype == torch.bfloat16:  # or bmm makes a slower, transposed copy
            used = [x.contiguous() for x in used]
        prefix_keys, prefix_values, keys, values = used
        on_prefix = self._times_prefix(query, prefix_keys.mT, heads)
        scores = torch.cat([on_prefix, torch.bmm(query, keys.mT)], dim=-1)
        scores = layer.cap(scores.float().mul_(layer.scale))
        weights = scores.add_(self._once(self._mask, layer.window, heads)).softmax(-1)
        on_prefix, on_suffix = weights.to(query.dtype).split_with_sizes(lengths, -1)
        output = self._times_prefix(on_prefix, prefix_values, heads)
        output.add_(torch.bmm(on_suffix, values))
        if layer.sinks is None:
            return output
        return _with_sinks(output, scores.logsumexp(-1), layer.sinks)

    def _times_prefix(self, per_row: Tensor, per_prefix: Tensor, heads: int) -> Tensor:
        """Each row's matrix times its prefix's. A group's rows are stacked, to read that once."""
        to_grid, from_grid = self._once(self._group_grid, heads)
        grid = per_row.index_select(0, to_grid).view(len(per_prefix), -1, per_row.shape[-1])
        product = torch.bmm(grid, per_prefix).view(len(to_grid), per_row.shape[1], -1)
        return product.index_select(0, from_grid)

    def _group_grid(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices that gather [rows × heads] into [prefix slots × heads × group size], and back."""
        group_size, index = self._cache.shape.group_size, self._group_index[:, None]
        size = self._in_use[0] * heads * group_size
        cells = _head_indices(self._prefix_slot, heads) * group_size + index
        cells = cells.masked_fill(index < 0, size).flatten()  # padding rows go to one spare cell
        rows = cells.new_zeros(size + 1)  # empty cells repeat the first row, and are not read back
        rows.scatter_(0, cells, torch.arange(len(cells), device=cells.device))
        return rows[:size], cells % size

    def _mask(self, window: int | None, heads: int) -> Tensor:
        """What is added to the scores: 0 where a row sees a token, and −∞ elsewhere."""
        seen = []
        for (first, end), tokens in zip(self._visible(window), self._in_use[1:], strict=True):
            places = torch.arange(tokens, device=first.device)
            seen.append((first[:, None] <= places) & (places < end[:, None]))
        mask = torch.where(torch.cat(seen, -1), 0.0, -torch.inf)
        return mask[:, None].expand(-1, heads, -1).flatten(0, 1)[:, None]


def _head_indices(slots: Tensor, heads: int) -> Tensor:
    """[rows] → [rows, heads]: where each key head of a slot lies along a store's first axis."""
    return slots[:, None] * heads + torch.arange(heads, device=slots.device)


def _with_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """Apply attention sinks to a decode step's output, whose heads are folded into its rows."""
    by_head = (-1, len(sinks))
    return apply_sinks(output.view(*by_head, output.shape[-1]), logsumexp.view(by_head), sinks)
