"""Paged attention for a decode step, in which each row has one new token.

FlashAttention reads the page table itself. Without it the pages are read in place, and the queries
are gathered instead: each page is multiplied by the queries of the rows that read it.
"""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.engine.attention.cascade import apply_sinks
from etude.engine.attention.interface import Layer, Recurrence
from etude.engine.attention.kv_cache import KVCache, PageRuns
from etude.engine.device import flash

T = TypeVar("T")


class DecodeStep:
    """A step is hundreds of tiny operations, so whatever layers have in common is worked out once.

    A *cell* is one query head of one row on one page. Cells are numbered in two ways: by row,
    as [rows, query heads, the row's pages], and by page, as the products with the pages give them.
    """

    def __init__(self, cache: KVCache, indices: Tensor, runs: PageRuns, *, padded: bool) -> None:
        """indices: [rows, 3 + pages]. Each row has the number of tokens before its new one, the
        number of its pages that are shared, its index in its group, and then its pages.

        A row that only pads a CUDA graph's batch has the spare page, and a group index of −1.
        """
        if runs.group_size == 1:  # no page has two readers, so one product serves them all
            runs = PageRuns(0, 0, runs.private_end, 1)
        self._cache, self._runs, self._padded = cache, runs, padded
        self._length, self._shared, self._group_index = indices[:, :3].T[..., None]  # [rows, 1]
        self._table = indices[:, 3:]
        self._memo: dict[object, Any] = {}
        self._scans = count()

    def _once(self, method: Callable[..., T], *arguments: Hashable) -> T:
        key = (method.__name__, arguments)
        if key not in self._memo:
            self._memo[key] = method(*arguments)
        result: T = self._memo[key]
        return result

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores = self._cache.of_layer(layer, key, value)
        slots = self._once(self._slot_mapping, key.shape[1])
        for store, new in zip(stores, (key, value), strict=True):
            store.view(-1, new.shape[-1]).index_copy_(0, slots, new.flatten(0, 1))
        if not (flash.serves(layer, key, value) and flash.reads_pages()):
            return self._plain(layer, query, *stores)
        output, logsumexp = self._once(self._flash_pages).attend(layer, query, *stores)
        return output if layer.sinks is None else apply_sinks(output, logsumexp, layer.sinks)

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        states = self._cache.of_scan(next(self._scans), recurrence, self._table.device)
        states, lengths = states[: len(self._table)], self._once(self._ones)
        output, after = recurrence.step(states, lengths, *(x[:, None] for x in inputs))
        if self._padded:
            real = self._group_index.view(-1, *[1] * len(recurrence.shape)) >= 0
            after = after.where(real, states)
        states.copy_(after)
        return output[:, 0]

    def _ones(self) -> Tensor:
        return self._table.new_ones(len(self._table))

    def _range(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._table.device)

    def _slot_mapping(self, key_heads: int) -> Tensor:
        """[rows × key heads]: where each new key goes among a layer's flattened pages."""
        size = self._cache.page_tokens
        heads = self._table.gather(1, self._length // size) * key_heads + self._range(key_heads)
        slots: Tensor = heads * size + self._length % size
        return slots.flatten()

    def _flash_pages(self) -> flash.Paged:
        return flash.Paged(self._table, self._length.flatten() + 1)

    def _plain(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend with explicit scores, and one softmax over all of a row's pages."""
        (rows, heads, width), scale = query.shape, layer.scale
        if query.dtype == torch.float16:  # whose range the scores may pass, unless scaled first
            query, scale = query * scale, 1.0
        by_page, by_row, queries, held = self._once(self._cells, heads, keys.shape[1])
        scores = self._times_pages(query.reshape(-1, width).index_select(0, queries), keys.mT)
        scores = scores.index_select(0, by_page.flatten()).view(rows, heads, -1)
        scores = layer.cap(scores.float().mul_(scale))
        weights = scores.add_(self._once(self._mask, layer.window)).softmax(-1).to(query.dtype)
        weights = weights.view(-1, self._cache.page_tokens).index_select(0, by_row)
        parts = self._times_pages(weights, values)
        output = F.embedding_bag(
            by_page, parts, mode="sum", per_sample_weights=held.to(parts.dtype)
        )
        output = output.view(rows, heads, -1)
        if layer.sinks is None:
            return output
        return apply_sinks(output, scores.logsumexp(-1), layer.sinks)

    def _times_pages(self, cells: Tensor, pages: Tensor) -> Tensor:
        """Each cell's vector times its page. A group's are stacked, to read a shared page once."""
        runs, (inner, outer) = self._runs, pages.shape[2:]
        private = pages[runs.private_start : runs.private_end].flatten(0, 1)
        if not runs.shared_end:
            return torch.bmm(cells.view(private.shape[0], -1, inner), private).view(-1, outer)
        shared, total = pages[: runs.shared_end].flatten(0, 1), cells.shape[0]
        repeats = total // (shared.shape[0] * runs.group_size + private.shape[0])
        sizes = [shared.shape[0] * runs.group_size * repeats, private.shape[0] * repeats]
        products = cells.new_empty(total, outer)
        parts = cells.split_with_sizes(sizes), products.split_with_sizes(sizes)
        for run, given, found in zip((shared, private), *parts, strict=True):
            batch = run.shape[0]
            torch.bmm(given.view(batch, -1, inner), run, out=found.view(batch, -1, outer))
        return products

    def _cells(self, heads: int, key_heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The indices that turn one numbering of the cells into the other.

        They are each cell's number by page, [rows × heads, pages]; the reverse of that; the query
        of each cell by page; and, like the first, whether the row holds that page.
        """
        runs, repeats, head = self._runs, heads // key_heads, self._range(heads)[:, None]
        page, column = self._table[:, None], self._range(self._table.shape[1])
        length, shared, member = (
            x[..., None] for x in (self._length, self._shared, self._group_index)
        )
        of_shared = (page * key_heads + head // repeats) * runs.group_size + member
        first_private = runs.shared_end * heads * runs.group_size
        of_private = first_private + (page - runs.private_start) * heads + head
        cells = torch.where(column < shared, of_shared * repeats + head % repeats, of_private)
        # Cells that pad the table go to one spare cell. Those that no row reads repeat the first.
        total = first_private + (runs.private_end - runs.private_start) * heads
        held = (column * self._cache.page_tokens <= length) & (member >= 0)
        cells = cells.where(held, total).flatten(0, 1)
        by_row = cells.new_zeros(total + 1).scatter_(0, cells.flatten(), self._range(cells.numel()))
        return cells % total, by_row[:total], by_row[:total] // len(column), cells < total

    def _mask(self, window: int | None) -> Tensor:
        """[rows, 1, tokens], to add to the scores: 0 where a row sees a token, and −∞ elsewhere."""
        age = self._length - self._range(self._table.shape[1] * self._cache.page_tokens)
        seen = (age >= 0) & (age < window) if window else age >= 0
        return torch.where(seen, 0.0, -torch.inf)[:, None]
