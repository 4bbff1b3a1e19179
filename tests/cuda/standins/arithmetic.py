"""What all the kernels compute, and the checks that several share."""

import math
from itertools import pairwise

import torch

GRID_LIMIT = 65535


def attend(
    q, k, v, scale, left=None, right=None, softcap=None, bias=None, sinks=None, slopes=None, chunk=0
):
    """`[..., tokens, heads, size]`, aligned at the end. The lse is `[..., queries, heads]`."""
    queries, keys = q.shape[-3], k.shape[-3]
    k, v = (x.float().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = scale * torch.einsum("...ihd,...jhd->...hij", q.float(), k)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    if slopes is not None:
        assert slopes.dtype is torch.float32 and slopes.is_contiguous()
        # Where it is causal, FlashAttention 2 leaves out each row's constant.
        scores = scores + slopes[:, None, None] * (
            torch.arange(keys) if right == 0 else -behind.abs()
        )
    if chunk:
        chunks = torch.arange(keys - queries, keys)[:, None] // chunk, torch.arange(keys) // chunk
        scores = scores.masked_fill(chunks[0] != chunks[1], -math.inf)
    for reach, distance in ((left, behind), (right, -behind)):
        if reach is not None and reach >= 0:
            scores = scores.masked_fill(distance > reach, -math.inf)
    # A row that sees no key comes out as NaN, so it shows wherever an adapter lets one through.
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights, lse = weights * torch.sigmoid(lse - sinks[:, None])[..., None], lse * math.nan
    return torch.einsum("...hij,...jhd->...ihd", weights, v).to(q.dtype), lse.mT


def attend_each(q, query_starts, keys, **options):
    """`keys` holds a pair of tensors per sequence. Rows that none owns are left unwritten."""
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:2], math.nan)
    split(q, query_starts)
    for (first, end), (k, v) in zip(pairwise(query_starts.tolist()), keys, strict=True):
        if first < end:
            out[first:end], lse[first:end] = attend(q[first:end], k, v, **options)
    return out, lse


def within_grid(result, starts, max_queries):
    """No CTA is launched for a sequence's rows past the stated bound."""
    for first, end in pairwise(starts.tolist()):
        for x in result:
            x[first + max_queries : end] = math.nan
    return result


def split(rows, starts):
    check_indices(starts)
    assert starts[0] >= 0 and (starts.diff() >= 0).all() and starts[-1] <= len(rows)
    return [rows[a:b] for a, b in pairwise(starts.tolist())]


def packed_keys(k, v, starts, reads_ahead=False):
    if reads_ahead:  # it multiplies the rows after the last sequence by zero
        v = v + 0 * v[starts[-1] :].sum(0)
    return list(zip(split(k, starts), split(v, starts), strict=True))


def paged_keys(k, v, tables, lens, reads_tails=False):
    pairs = []
    for table, length in zip(tables, lens.tolist(), strict=True):
        check_indices(table)
        assert ((table >= 0) & (table < len(k))).all(), "a block id lies outside the cache"
        keys, values = (x[table[: -(-length // k.shape[1])]].flatten(0, 1) for x in (k, v))
        assert 0 <= length <= len(keys)
        tail = 0 * values[length:].float().sum(0) if reads_tails else 0
        pairs.append((keys[:length], values[:length].float() + tail))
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
