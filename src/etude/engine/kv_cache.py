"""The sampler's keys and values: one copy of each prompt's, and each row's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from etude.engine import flash
from etude.engine.attention import Layer, Layout


@dataclass(frozen=True)
class CacheShape:
    prompts: int
    prompt_tokens: int
    rows: int
    row_tokens: int
    seats: int  # the most rows that share one prompt


class KVCache:
    """Per layer, a (keys, values) pair of [slots, key heads, capacity, head_dim]."""

    def __init__(self, shape: CacheShape) -> None:
        self.shape = shape
        self.prompts: dict[int, list[Tensor]] = {}
        self.rows: dict[int, list[Tensor]] = {}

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
                x.new_zeros((slots, x.shape[1], tokens, x.shape[2])) for x in (key, value)
            ]

    def move_row(self, source: int, target: int, tokens: int) -> None:
        tensors = [tensor[:, :, :tokens] for pair in self.rows.values() for tensor in pair]
        torch._foreach_copy_([x[target] for x in tensors], [x[source] for x in tensors])


@dataclass(frozen=True)
class Prefill:
    """Attends over a tree of prompts, and keeps each prompt's keys and values in its slot."""

    cache: KVCache
    tree: Layout
    sources: Tensor  # for each token to keep: its place in the tree,
    slots: Tensor  # its prompt's slot,
    positions: Tensor  # and its place in that prompt

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.allocate(layer, key, value)
        for store, new in zip(self.cache.prompts[layer.number], (key, value), strict=True):
            store[self.slots, :, self.positions] = new[self.sources]
        return self.tree.attend(layer, query, key, value)


class DecodeStep:
    """One new token for each of the first rows, attending to its prompt and to its own past."""

    def __init__(
        self,
        cache: KVCache,
        state: Tensor,
        use_flash: bool,
        extent: tuple[int, int, int] | None,
    ) -> None:
        """state: [4, rows]. `extent` is the prompt slots, prompt tokens and row tokens in use.

        Without an extent the whole cache is read, so that the step's shapes never change.
        """
        self._cache, self._use_flash = cache, use_flash
        self._slot, self._seat, self._prompt_length, self._length = state
        self._row = torch.arange(state.shape[1], device=state.device)
        shape = cache.shape
        self._extent = extent or (shape.prompts, shape.prompt_tokens, shape.row_tokens)
        self._memo: dict[object, Any] = {}  # what layers with the same window have in common

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._cache.allocate(layer, key, value)
        prompts, rows = self._cache.prompts[layer.number], self._cache.rows[layer.number]
        for store, new in zip(rows, (key, value), strict=True):
            store[self._row, :, self._length] = new
        if self._use_flash and flash.serves(layer, key, value):
            return self._flash(layer, query, prompts, rows)
        return self._plain(layer, query, prompts, rows)

    def _visible(self, window: int | None) -> Sequence[tuple[Tensor, Tensor]]:
        """Each row's [first, end) in its prompt's cache and in its own."""
        end = self._length + 1
        total = self._prompt_length + end
        hidden = (total - window).clamp(min=0) if window else torch.zeros_like(end)
        in_prompt = torch.minimum(hidden, self._prompt_length)
        return (in_prompt, self._prompt_length), (hidden - in_prompt, end)

    def _flash(
        self, layer: Layer, query: Tensor, prompts: list[Tensor], rows: list[Tensor]
    ) -> Tensor:
        repeats = query.shape[1] // rows[0].shape[1]
        key = (layer.window, query.shape[1], repeats)
        if key not in self._memo:
            in_prompt, in_row = self._visible(layer.window)
            self._memo[key] = (
                flash.Spans.of(self._slot, *in_prompt, prompts[0], repeats),
                flash.Spans.of(self._row, *in_row, rows[0], repeats),
            )
        query = query.contiguous()
        shared, shared_mass = flash.attend_cached(layer, query, prompts, self._memo[key][0])
        own, own_mass = flash.attend_cached(layer, query, rows, self._memo[key][1])
        return torch.lerp(own, shared, (shared_mass - own_mass).sigmoid().to(own.dtype))

    def _plain(
        self, layer: Layer, query: Tensor, prompts: list[Tensor], rows: list[Tensor]
    ) -> Tensor:
        slots, prompt_tokens, row_tokens = self._extent
        prompt_keys, prompt_values = (x[:slots, :, :prompt_tokens] for x in prompts)
        row_keys, row_values = (x[: len(query), :, :row_tokens] for x in rows)
        query = query.unflatten(1, (row_keys.shape[1], -1))  # [rows, key heads, repeats, head_dim]
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ row_keys.mT], dim=-1)
        scores = layer.cap(scores.float() * layer.scale) + self._bias(layer.window)
        shared, own = scores.softmax(-1).to(query.dtype).split([prompt_tokens, row_tokens], dim=-1)
        output: Tensor = self._by_prompt(shared, prompt_values) + own @ row_values
        return output.flatten(1, 2)

    def _by_prompt(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """Each row's matrix times its prompt's, with one read of a prompt for all its rows."""
        _, heads, repeats, width = per_row.shape
        # The spare seat is for the idle rows that round a CUDA graph's batch up.
        seats = self._cache.shape.seats + (per_row.device.type == "cuda")
        grid = per_row.new_zeros((len(per_prompt), heads, seats, repeats, width))
        grid[self._slot, :, self._seat] = per_row
        product: Tensor = (grid.flatten(2, 3) @ per_prompt).unflatten(2, (seats, repeats))
        return product[self._slot, :, self._seat]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._memo:
            seen = []
            for (first, end), tokens in zip(self._visible(window), self._extent[1:], strict=True):
                places = torch.arange(tokens, device=first.device)
                seen.append((first[:, None] <= places) & (places < end[:, None]))
            self._memo[window] = torch.where(torch.cat(seen, -1), 0.0, -torch.inf)[:, None, None]
        bias: Tensor = self._memo[window]
        return bias
