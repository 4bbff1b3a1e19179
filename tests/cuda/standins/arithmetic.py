"""What all the kernels compute, and the checks that several share."""

import math
from itertools import pairwise

import torch

GRID_LIMIT = 65535


def attend(q, k, v, scale, left=None, right=None, softcap=None, bias=None):
    """`[..., tokens, heads, size]`, aligned at the end. The lse is `[..., queries, heads]`."""
    queries, keys = q.shape[-3], k.shape[-3]
    k, v = (x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = scale * torch.einsum("...ihd,...jhd->...hij", q.float(), k)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    for reach, distance in ((left, behind), (right, -behind)):
        if reach is not None and reach >= 0:
            scores = scores.masked_fill(distance > reach, -math.inf)
    # A row that sees no key comes out as NaN, so it shows wherever an adapter lets one through.
    out = torch.einsum("...hij,...jhd->...ihd", scores.softmax(-1), v)
    return out.to(q.dtype), scores.logsumexp(-1).mT


def attend_each(q, query_starts, keys, **options):
    """`keys` holds a pair of tensors per sequence."""
    parts = split(q, query_starts)
    assert sum(map(len, parts)) == len(q), "some rows belong to no sequence"
    results = [attend(own, *pair, **options) for own, pair in zip(parts, keys, strict=True)]
    return tuple(map(torch.cat, zip(*results, strict=True)))


def split(rows, starts):
    check_indices(starts)
    assert starts[0] == 0 and starts[-1] <= len(rows)
    return [rows[a:b] for a, b in pairwise(starts.tolist())]


def packed_keys(k, v, starts):
    return list(zip(split(k, starts), split(v, starts), strict=True))


def paged_keys(k, v, tables, lens, reads_tails=False):
    pairs = []
    for table, length in zip(tables, lens.tolist(), strict=True):
        check_indices(table)
        assert ((table >= 0) & (table < len(k))).all(), "a block id lies outside the cache"
        keys, values = (x[table[: -(-length // k.shape[1])]].flatten(0, 1) for x in (k, v))
        assert len(keys) >= length
        tail = 0 * values[length:].sum(0) if reads_tails else 0
        pairs.append((keys[:length], values[:length] + tail))
    return pairs


def check_indices(*tensors):
    assert all(x.dtype is torch.int32 and x.is_contiguous() for x in tensors)


def check_rows(*tensors, dtypes=(torch.float16, torch.bfloat16)):
    """Kernels load 16 bytes at a time."""
    for x in tensors:
        steps = [stride * x.element_size() for stride in x.stride()[:-1]]
        assert x.dtype in dtypes and x.dtype is tensors[0].dtype
        assert x.stride(-1) == 1 and not any(step % 16 for step in (x.data_ptr(), *steps))


def check_grid(sequences, heads):
    assert max(sequences, heads) <= GRID_LIMIT, "CUDA error: invalid configuration argument"


def check_no_empty_sequence(*starts):
    assert all((each.diff() > 0).all() for each in starts), "an empty sequence"
