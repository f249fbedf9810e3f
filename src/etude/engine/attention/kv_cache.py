"""The sampler's keys, values and states: one copy of each prompt's, and each row's own."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, count, groupby, pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.engine.attention.cascade import (
    CascadeAttention,
    PartialAttention,
    apply_sinks,
    sliding_window_parts,
)
from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.scans import ScanBatches, with_zero_row
from etude.engine.attention.tree_layout import TreeLayout
from etude.engine.device import flash

T = TypeVar("T")


@dataclass(frozen=True)
class CacheShape:
    prompts: int
    prompt_tokens: int
    rows: int
    row_tokens: int
    seats: int  # the most rows that share one prompt


class KVCache:
    """Per layer, a (keys, values) pair of [slots × key heads, capacity, head_dim]."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.prompts: dict[int, list[Tensor]] = {}
        self.rows: dict[int, list[Tensor]] = {}
        # For each scan of a forward, the state after each prompt, and after each row's last token.
        self.states: list[tuple[Tensor, Tensor]] = []

    def tensors(self) -> list[Tensor]:
        return [
            x for own in (*self.prompts.values(), *self.rows.values(), *self.states) for x in own
        ]

    def allocate(self, layer: Layer, key: Tensor, value: Tensor) -> None:
        """On first use, when the layer has shown its own head count and widths."""
        if layer.number in self.rows:
            return
        for store, slots, tokens in (
            (self.prompts, self.shape.prompts, self.shape.prompt_tokens),
            (self.rows, self.shape.rows, self.shape.row_tokens),
        ):
            # Zeros, as a masked entry is still multiplied by its weight of 0.
            store[layer.number] = [
                x.new_zeros((slots * x.shape[1], tokens, x.shape[2])) for x in (key, value)
            ]

    def states_of(
        self, scan: int, recurrence: Recurrence, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        if scan == len(self.states):
            prompts, rows = self.shape.prompts, self.shape.rows
            self.states.append((recurrence.zeros(prompts, device), recurrence.zeros(rows, device)))
        return self.states[scan]

    def start_rows(self, rows: list[int], slots: list[int], blank: int | None) -> None:
        """Fork the states of prompts. The `blank` slot has the empty one, which is never read."""
        for of_prompts, of_rows in self.states:
            if blank is not None:
                of_prompts[blank] = 0
            of_rows[rows] = of_prompts[slots]

    def move_rows(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a source, a target and a number of tokens. Two rows may change places."""
        stores = [
            x.unflatten(0, (self.shape.rows, -1)) for pair in self.rows.values() for x in pair
        ]
        overwritten, targets, sources = {target for _, target, _ in moves}, [], []
        for source, target, tokens in moves:
            parts = [x[source, :, :tokens] for x in stores] + [x[source] for _, x in self.states]
            sources += [part.clone() for part in parts] if source in overwritten else parts
            targets += [x[target, :, :tokens] for x in stores] + [x[target] for _, x in self.states]
        if targets:
            torch._foreach_copy_(targets, sources)

    def resized(self, shape: CacheShape, prompts: list[int], rows: list[int]) -> "KVCache":
        """A cache that starts with those prompts and rows. This one is emptied, layer by layer."""
        new, old = KVCache(shape), self.shape
        for source, target, kept, before, after, tokens in (
            (self.prompts, new.prompts, prompts, old.prompts, shape.prompts, shape.prompt_tokens),
            (self.rows, new.rows, rows, old.rows, shape.rows, shape.row_tokens),
        ):
            for layer in [*source]:
                pair = [x.unflatten(0, (before, -1))[kept] for x in source.pop(layer)]
                padding = (0, 0, 0, tokens - pair[0].shape[2], 0, 0, 0, after - len(kept))
                target[layer] = [F.pad(x, padding).flatten(0, 1) for x in pair]

        def first(states: Tensor, kept: list[int], size: int) -> Tensor:
            return F.pad(states[kept], (0, 0) * (states.dim() - 1) + (0, size - len(kept)))

        while self.states:
            of_prompts, of_rows = self.states.pop(0)
            new.states += [
                (first(of_prompts, prompts, shape.prompts), first(of_rows, rows, shape.rows))
            ]
        return new


@dataclass(frozen=True)
class Prefill:
    """Attends over a tree of prompts, and keeps each prompt's keys and values in its slot."""

    cache: KVCache
    line_slots: Tensor  # the slot of each of its lines
    sources: Tensor  # for each token to keep: its place in the tree,
    slots: Tensor  # its prompt's slot,
    positions: Tensor  # and its place in that prompt
    tree: TreeLayout
    scans: Iterator[int] = field(default_factory=count)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.allocate(layer, key, value)
        for store, new in zip(self.cache.prompts[layer.number], (key, value), strict=True):
            store.unflatten(0, (-1, new.shape[1]))[self.slots, :, self.positions] = new[
                self.sources
            ]
        return self.tree.attend(layer, query, key, value)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        states, _ = self.cache.states_of(next(self.scans), recurrence, self.slots.device)
        output, ends = self.tree.scan_to_ends(recurrence, inputs)
        states[self.line_slots] = torch.cat(ends)[self.tree.last_state_indices]
        return output


@dataclass(frozen=True)
class Stretch:
    """Some tokens that one row lacks."""

    slot: int
    prompt_length: int
    row: int
    tokens: range  # their places in the row


class CatchUp:
    """Several tokens for each of some rows, attending to its prompt and to its own past.

    The rows of one prompt come side by side, so that it is read once for them all.
    """

    def __init__(
        self, cache: KVCache, stretches: Sequence[Stretch], device: torch.device, use_flash: bool
    ) -> None:
        self._cache, self._stretches, self._scans = cache, stretches, count()
        self._device, self._use_flash = device, use_flash
        self._passes: dict[int | None, CascadeAttention] = {}
        self._prompts = {stretch.slot: stretch.prompt_length for stretch in stretches}
        self._queries = _end_to_end(len(stretch.tokens) for stretch in stretches)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.allocate(layer, key, value)
        stores, seen = (self._cache.prompts[layer.number], self._cache.rows[layer.number]), []
        for *pair, new in zip(*stores, (key, value), strict=True):
            prompts, rows = (x.unflatten(0, (-1, new.shape[1])) for x in pair)
            rows[self._places[0], :, self._places[1]] = new
            parts = [prompts[slot, :, :length] for slot, length in self._prompts.items()]
            parts += [rows[stretch.row, :, : stretch.tokens.stop] for stretch in self._stretches]
            seen.append(torch.cat(parts, 1).transpose(0, 1))
        if layer.window not in self._passes:
            self._passes[layer.window] = CascadeAttention(
                *self._plan(layer.window), self._use_flash
            )
        return self._passes[layer.window].attend(layer, query, *seen)

    @cached_property
    def _places(self) -> Tensor:
        """[2, tokens]: each one's row, and its place there."""
        places = [(stretch.row, place) for stretch in self._stretches for place in stretch.tokens]
        return torch.tensor(places, device=self._device).T

    def _plan(self, window: int | None) -> tuple[list[PartialAttention], list[PartialAttention]]:
        """The keys are each prompt's, once, and then each row's."""
        stretches, device = self._stretches, self._device
        spans = _end_to_end([*self._prompts.values(), *(each.tokens.stop for each in stretches)])
        of_slot = dict(zip(self._prompts, spans, strict=False))
        prompts = [of_slot[stretch.slot] for stretch in stretches]
        every = [*zip(self._queries, prompts, spans[len(of_slot) :], strict=True)]
        if window and any(len(prompt) + len(own) > window for _, prompt, own in every):
            pairs = ((queries, keys) for queries, *keys in every)
            return sliding_window_parts(pairs, window, spans[-1].stop, device), []
        shared = []
        for prompt, group in groupby(every, lambda each: each[1]):
            runs = [queries for queries, _, _ in group]
            shared += [(range(runs[0].start, runs[-1].stop), [prompt])] if prompt else []
        first = PartialAttention(
            [(queries, [own]) for queries, _, own in every], device, causal=True
        )
        return [first], [PartialAttention(shared, device, causal=False)] if shared else []

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        _, states = self._cache.states_of(next(self._scans), recurrence, self._device)
        stretches, rows = self._scanned
        output, states[rows] = stretches.scan(recurrence.step, states[rows], with_zero_row(inputs))
        return output[stretches.tokens.argsort()]

    @cached_property
    def _scanned(self) -> tuple[ScanBatches, Tensor]:
        rows = torch.tensor([stretch.row for stretch in self._stretches], device=self._device)
        return ScanBatches(self._queries, self._device), rows


def _end_to_end(lengths: Iterable[int]) -> list[range]:
    return [range(*pair) for pair in pairwise(accumulate(lengths, initial=0))]


class DecodeStep:
    """One new token for each of the first rows, attending to its prompt and to its own past.

    A step is hundreds of tiny operations, so whatever layers have in common is worked out once.
    """

    def __init__(
        self,
        cache: KVCache,
        state: Tensor,
        use_flash: bool,
        extent: tuple[int, int, int] | None,
    ) -> None:
        """state: [4, rows]. `extent` is the prompt slots, prompt tokens and row tokens in use.

        Without an extent the whole cache is read, so that the step's shapes never change.
        An idle row, which only rounds a CUDA graph's batch up, has a negative seat.
        """
        self._cache, self._use_flash = cache, use_flash
        self._slot, self._seat, self._prompt_length, self._length = state
        self._row = torch.arange(state.shape[1], device=state.device)
        shape = cache.shape
        self._extent = extent or (shape.prompts, shape.prompt_tokens, shape.row_tokens)
        self._memo: dict[object, Any] = {}
        self._scans, self._has_idle = count(), extent is None

    def _once(self, method: Callable[..., T], *arguments: Hashable) -> T:
        key = (method.__name__, arguments)
        if key not in self._memo:
            self._memo[key] = method(*arguments)
        result: T = self._memo[key]
        return result

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.allocate(layer, key, value)
        prompts, rows = self._cache.prompts[layer.number], self._cache.rows[layer.number]
        heads = key.shape[1]
        places = self._once(self._write_places, heads)
        for store, new in zip(rows, (key, value), strict=True):
            store.view(-1, new.shape[-1]).index_copy_(0, places, new.flatten(0, 1))
        # [rows × key heads, the query heads that share each, head_dim]
        folded = query.reshape(len(places), -1, query.shape[-1])
        kernel = self._flash if self._use_flash and flash.serves(layer, key, value) else self._plain
        return kernel(layer, heads, folded, prompts, rows).view(*query.shape[:2], -1)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        _, every = self._cache.states_of(next(self._scans), recurrence, self._row.device)
        states, lengths = every[: len(self._row)], self._once(torch.ones_like, self._row)
        output, after = recurrence.step(states, lengths, *(x[:, None] for x in inputs))
        if self._has_idle:
            after = after.where(self._seat.view(-1, *[1] * len(recurrence.shape)) >= 0, states)
        states.copy_(after)
        return output[:, 0]

    def _blocks(self, slots: Tensor, heads: int) -> Tensor:
        """[rows] → [rows, heads]: where each key head of a slot lies in a cache."""
        return slots[:, None] * heads + torch.arange(heads, device=slots.device)

    def _write_places(self, heads: int) -> Tensor:
        starts: Tensor = self._blocks(self._row, heads) * self._cache.shape.row_tokens
        return starts.add(self._length[:, None]).flatten()

    def _visible(self, window: int | None) -> Sequence[tuple[Tensor, Tensor]]:
        """Each row's [first, end) in its prompt's cache and in its own."""
        end = self._length + 1
        total = self._prompt_length + end
        hidden = (total - window).clamp(min=0) if window else torch.zeros_like(end)
        in_prompt = torch.minimum(hidden, self._prompt_length)
        return (in_prompt, self._prompt_length), (hidden - in_prompt, end)

    def _flash(
        self, layer: Layer, heads: int, query: Tensor, prompts: list[Tensor], rows: list[Tensor]
    ) -> Tensor:
        in_prompt, in_row = self._once(self._spans, layer.window, heads, query.shape[1])
        shared, shared_mass = flash.attend_cached(layer, query, prompts, in_prompt)
        own, own_mass = flash.attend_cached(layer, query, rows, in_row)
        output = torch.lerp(own, shared, (shared_mass - own_mass).sigmoid().to(own.dtype))
        if layer.sinks is None:
            return output
        return _past_sinks(output, torch.logaddexp(shared_mass, own_mass), layer.sinks)

    def _spans(self, window: int | None, heads: int, repeats: int) -> list[flash.Spans]:
        shape = self._cache.shape
        caches = (self._slot, shape.prompt_tokens), (self._row, shape.row_tokens)
        return [
            flash.Spans.of(
                (self._blocks(slots, heads) * capacity + first[:, None]).flatten(),
                (end - first)[:, None].expand(-1, heads).flatten(),
                repeats,
            )
            for (slots, capacity), (first, end) in zip(caches, self._visible(window), strict=True)
        ]

    def _plain(
        self, layer: Layer, heads: int, query: Tensor, prompts: list[Tensor], rows: list[Tensor]
    ) -> Tensor:
        slots, prompt_tokens, row_tokens = self._extent
        used = [x[: slots * heads, :prompt_tokens] for x in prompts]
        used += [x[: len(query), :row_tokens] for x in rows]
        if query.is_cpu and query.dtype == torch.bfloat16:  # or bmm copies them, and transposed
            used = [x.contiguous() for x in used]
        prompt_keys, prompt_values, row_keys, row_values = used
        on_prompt = self._by_prompt(query, prompt_keys.mT, heads)
        scores = torch.cat([on_prompt, torch.bmm(query, row_keys.mT)], dim=-1)
        scores = layer.cap(scores.float().mul_(layer.scale))
        weights = scores.add_(self._once(self._bias, layer.window, heads)).softmax(-1)
        shared, own = weights.to(query.dtype).split_with_sizes([prompt_tokens, row_tokens], -1)
        output = self._by_prompt(shared, prompt_values, heads).add_(torch.bmm(own, row_values))
        if layer.sinks is None:
            return output
        return _past_sinks(output, scores.logsumexp(-1), layer.sinks)

    def _by_prompt(self, per_row: Tensor, per_prompt: Tensor, heads: int) -> Tensor:
        """Each row's matrix times its prompt's, with one read of a prompt for all its rows."""
        occupants, seats = self._once(self._seating, heads)
        grid = per_row.index_select(0, occupants).view(len(per_prompt), -1, per_row.shape[-1])
        product = torch.bmm(grid, per_prompt).view(len(occupants), per_row.shape[1], -1)
        return product.index_select(0, seats)

    def _seating(self, heads: int) -> tuple[Tensor, Tensor]:
        """Who sits in each seat of a [slots, heads, seats] grid, and each (row, head)'s seat."""
        size = self._extent[0] * heads * self._cache.shape.seats
        seats = self._blocks(self._slot, heads) * self._cache.shape.seats + self._seat[:, None]
        seats = seats.masked_fill(self._seat[:, None] < 0, size).flatten()
        occupants = seats.new_zeros(size + 1)  # empty seats repeat the first row, harmlessly
        occupants.scatter_(0, seats, torch.arange(len(seats), device=seats.device))
        return occupants[:size], seats % size

    def _bias(self, window: int | None, heads: int) -> Tensor:
        seen = []
        for (first, end), tokens in zip(self._visible(window), self._extent[1:], strict=True):
            places = torch.arange(tokens, device=first.device)
            seen.append((first[:, None] <= places) & (places < end[:, None]))
        bias = torch.where(torch.cat(seen, -1), 0.0, -torch.inf)
        return bias[:, None].expand(-1, heads, -1).flatten(0, 1)[:, None]


def _past_sinks(output: Tensor, mass: Tensor, sinks: Tensor) -> Tensor:
    """For a decode step, whose heads are folded into its rows."""
    by_head = (-1, len(sinks))
    return apply_sinks(output.view(*by_head, output.shape[-1]), mass.view(by_head), sinks)
