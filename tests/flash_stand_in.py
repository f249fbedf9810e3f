"""CPU kernels that keep the contract of torch's FlashAttention operators, and check their inputs.

The log-sum-exp is [heads, tokens], and +∞ for a query that sees no key. The causal mask and the
window are aligned bottom right, heads may be grouped, and `seqused_k` shortens a span.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.library import _scoped_library


@contextmanager
def kernels():
    """Register them for the CPU, and yield how often each has been called."""
    calls = Counter()

    def forward(*arguments, **given):
        calls["paged" if "block_table" in given else "forward"] += 1
        return _forward(*arguments, **given)

    def backward(*arguments, **given):
        calls["backward"] += 1
        return _backward(*arguments, **given)

    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls


def _spans(offsets, longest, tokens):
    assert offsets.dtype == torch.int32
    assert (offsets[0], offsets[-1]) == (0, tokens)
    assert offsets.diff().max() <= longest
    return [slice(*pair) for pair in pairwise(offsets.tolist())]


def _scores(query, key, causal, scale, window_size_left=None, window_size_right=None):
    """[heads, queries, keys], with −∞ where a query does not see a key."""
    scores = torch.einsum("qhd,khd->hqk", query.float(), _repeated(key, query)) * scale
    age = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if window_size_left is not None:
        scores.masked_fill_(age > window_size_left, -torch.inf)
    if (ahead := 0 if causal else window_size_right) is not None:
        scores.masked_fill_(age < -ahead, -torch.inf)
    return scores


def _repeated(key, query):
    assert query.shape[1] % key.shape[1] == 0
    return key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)


def _forward(
    query, key, value, query_offsets, key_offsets, most_queries, most_keys, dropout, causal, _,
    *, seqused_k=None, block_table=None, **options,
):  # fmt: skip
    assert query.dtype == key.dtype == value.dtype
    assert (query.stride(-1), key.stride(-1), value.stride(-1), dropout) == (1, 1, 1, 0)
    assert key.shape == value.shape
    assert query.shape[-1] % 8 == 0
    if block_table is None:
        spans = [(key[s], value[s]) for s in _spans(key_offsets, most_keys, len(key))]
    else:  # the keys are [pages, page tokens, key heads, head_dim]
        assert query_offsets.tolist() == [*range(len(query) + 1)]
        assert {x.dtype for x in (block_table, seqused_k, key_offsets)} == {torch.int32}
        assert (most_queries, block_table.stride(-1), key.dim()) == (1, 1, 4)
        assert seqused_k.max() <= most_keys <= block_table.shape[1] * key.shape[1]
        spans = [(key[row].flatten(0, 1), value[row].flatten(0, 1)) for row in block_table]
    used = [None] * len(spans) if seqused_k is None else seqused_k.tolist()
    outputs, sums = [], []
    queries = _spans(query_offsets, most_queries, len(query))
    for rows, (keys, values), length in zip(queries, spans, used, strict=True):
        scores = _scores(query[rows], keys[:length], causal, **options)
        sums.append(scores.logsumexp(-1).nan_to_num(torch.nan, neginf=torch.inf))
        weights = (scores - sums[-1][..., None]).exp()
        outputs.append(torch.einsum("hqk,khd->qhd", weights, _repeated(values[:length], query)))
    unused = (torch.empty(0) for _ in range(3))
    return torch.cat(outputs).to(query.dtype), torch.cat(sums, 1), *unused


def _backward(
    gradient, query, key, value, output, logsumexp, query_offsets, key_offsets, most_queries,
    most_keys, dropout, causal, *_, **options,
):  # fmt: skip
    """Like the real one, it trusts the output and the log-sum-exp that it is given."""
    assert gradient.dtype == query.dtype == key.dtype == value.dtype == output.dtype
    assert (logsumexp.shape, logsumexp.dtype) == ((query.shape[1], len(query)), torch.float32)
    assert logsumexp.is_contiguous()
    of_query, of_key, of_value = (torch.zeros_like(x) for x in (query, key, value))
    queries = _spans(query_offsets, most_queries, len(query))
    for rows, span in zip(queries, _spans(key_offsets, most_keys, len(key)), strict=True):
        scores, given = _scores(query[rows], key[span], causal, **options), gradient[rows].float()
        weights = (scores - logsumexp[:, rows, None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", given, _repeated(value[span], query))
        mean = (given * output[rows]).sum(-1).T[..., None]
        of_scores = weights * (of_weights - mean) * options["scale"]
        of_query[rows] = torch.einsum("hqk,khd->qhd", of_scores, _repeated(key[span], query))
        for total, left, right in ((of_key, of_scores, query[rows]), (of_value, weights, given)):
            by_head = torch.einsum("hqk,qhd->khd", left, right.float())
            total[span] = by_head.unflatten(1, (key.shape[1], -1)).sum(2)
    return of_query, of_key, of_value
