"""A decode step on pages, against attention over each row's own keys."""

import pytest
import torch
import torch.nn.functional as F

from etude.engine.attention.interface import Layer
from etude.engine.attention.kv_cache import KVCache, PageRuns
from etude.engine.attention.paged import DecodeStep
from etude.engine.device import flash

PAGE, KEY_HEADS, WIDTH = 4, 2, 8
# The tokens so far, the shared pages, the index in the group, and then the pages.
ROWS = [[13, 2, 0, 1, 0, 5, 2], [2, 0, 0, 6, 0, 0, 0], [8, 2, 1, 1, 0, 3, 0], [7, 0, 0, 7, 4, 0, 0]]
PADDING = [0, 0, -1, 8, 0, 0, 0]


def paged_kernel(query, keys, values, query_offsets, _, queries, longest, *flags, **given):
    """What torch's FlashAttention does with a page table, and what it asks of its arguments."""
    table, lengths = given["block_table"], given["seqused_k"]
    assert query_offsets.tolist() == [*range(len(query) + 1)]
    assert {x.dtype for x in (table, lengths, query_offsets)} == {torch.int32}
    assert (queries, table.stride(-1), keys.stride(-1), values.stride(-1)) == (1, 1, 1, 1)
    assert keys.shape[1:] == values.shape[1:] == (PAGE, KEY_HEADS, WIDTH)
    assert longest >= lengths.max()
    outputs, sums = [], []
    for row, pages, length in zip(query, table, lengths.tolist(), strict=True):
        seen = slice(max(0, length - 1 - given.get("window_size_left", length)), length)
        repeats = len(row) // KEY_HEADS
        k, v = (x[pages].flatten(0, 1)[seen].repeat_interleave(repeats, 1) for x in (keys, values))
        scores = torch.einsum("hd,thd->ht", row, k) * given["scale"]
        outputs.append(torch.einsum("ht,thd->hd", scores.softmax(-1), v))
        sums.append(scores.logsumexp(-1))
    return torch.stack(outputs), torch.stack(sums, 1), None


@pytest.mark.parametrize("kernel", ["in place", "in a graph", "flash"])
@pytest.mark.parametrize(("heads", "window", "has_sinks"), [(2, 0, 0), (6, 5, 0), (6, 0, 1)])
def test_each_row_attends_to_its_own_pages(kernel, heads, window, has_sinks, monkeypatch):
    torch.manual_seed(0)
    if kernel == "flash":
        monkeypatch.setattr(flash, "reads_pages", lambda: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", paged_kernel, raising=False)
    sinks = torch.randn(heads) if has_sinks else None
    layer, cache = Layer(0, 0.3, window or None, None, sinks, kernel == "flash"), KVCache(PAGE)
    cache.pages.grow(8)
    padded = kernel != "in place"
    rows = torch.tensor(ROWS + [PADDING] * padded)
    query, *new = (torch.randn(len(rows), n, WIDTH) for n in (heads, KEY_HEADS, KEY_HEADS))
    before = [store.normal_().clone() for store in cache.of_layer(layer, *new)]
    runs = PageRuns(4, 0, 8, 4) if padded else PageRuns(2, 2, 8, 2)

    found = DecodeStep(cache, rows, runs, padded=padded).attend(layer, query, *new)

    for number, (length, _, _, *pages) in enumerate(ROWS):
        keys, values = (
            torch.cat([old[pages].transpose(0, 1).flatten(1, 2)[:, :length], x[number, :, None]], 1)
            .repeat_interleave(heads // KEY_HEADS, 0)[:, -window:]
            for old, x in zip(before, new, strict=True)
        )  # fmt: skip
        scores = 0.3 * (keys * query[number, :, None]).sum(-1)
        if has_sinks:
            scores, values = torch.cat([scores, sinks[:, None]], 1), F.pad(values, (0, 0, 0, 1))
        torch.testing.assert_close(found[number], (scores.softmax(-1)[..., None] * values).sum(1))
    written = (cache.of_layer(layer, *new)[0] != before[0]).any(-1).any(1)[:8].nonzero()
    assert written.tolist() == [[2, 1], [3, 0], [4, 3], [6, 2]]
