"""Attention of one sequence, and the ways in which the operators find its keys and its mask."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from accel_npu.standin.operator import require

UNBOUNDED = 2**31 - 1
SCORES_AT_ONCE = 2**22
HALF = (torch.float16, torch.bfloat16)
Bias = Callable[[torch.Tensor], torch.Tensor]  # query indices -> what to add to their scores


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, bias: Bias | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Of `[tokens, heads, size]`. Gives float32: the output, and each row's maximum and sum.

    A row that sees no key is NaN, and so is one beside a hidden value that is NaN.
    """
    queries, heads, _ = q.shape
    if not queries or not len(k):
        undefined = torch.full((queries, heads, v.shape[-1]), math.nan)
        return undefined, undefined[..., 0], undefined[..., 0]
    keys, values = k.float().permute(1, 2, 0), v.float().transpose(0, 1)
    parts = []
    for rows in torch.arange(queries).split(SCORES_AT_ONCE // (heads * len(k)) + 1):
        grouped = q[rows].float().transpose(0, 1).reshape(len(keys), -1, q.shape[-1])
        scores = (grouped @ keys).view(heads, len(rows), -1) * scale
        if bias is not None:
            scores = scores + bias(rows)
        top = scores.detach().amax(-1, keepdim=True)
        weights = (scores - top).exp()
        total = weights.sum(-1, keepdim=True)
        rounded = weights.to(q.dtype).float()  # the matrix unit multiplies in the inputs' dtype
        out = (rounded.view(len(keys), -1, len(k)) @ values).view(heads, len(rows), -1) / total
        parts.append((out, top[..., 0], total[..., 0]))
    out, top, total = (torch.cat(part, 1).transpose(0, 1) for part in zip(*parts, strict=True))
    return out, top, total


def with_rope(
    query: torch.Tensor,
    query_rope: torch.Tensor | None,
    key: torch.Tensor,
    key_rope: torch.Tensor | None,
    heads: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole queries and keys of absorbed latent attention, each given in two parts."""
    require(heads in [2**n for n in range(8)], "the heads must be a power of two, up to 128")
    wholes = []
    for latent, rope in ((query, query_rope), (key, key_rope)):
        require(rope is not None, "query_rope and key_rope go together")
        assert rope is not None
        require(
            latent.shape[-1] == 512, "with rope, the head size is 512, and there is one KV head"
        )
        require(rope.shape == (*latent.shape[:-1], 64), "rope has 64 columns for each row")
        require(rope.dtype is latent.dtype and rope.is_contiguous(), "rope must be contiguous")
        wholes.append(torch.cat([latent, rope], -1))
    return wholes[0], wholes[1]


def hiding(hidden: torch.Tensor) -> torch.Tensor:
    return torch.where(hidden, -math.inf, 0.0)


def slide(template: torch.Tensor, offset: int, keys: int, rows: torch.Tensor) -> torch.Tensor:
    """`[rows, keys]`: the template's entries, with its diagonal laid on key `row + offset`."""
    size = len(template)
    diagonals = torch.cat([template[1:, 0].flip(0), template[0]])
    ahead = torch.arange(keys) - (rows[:, None] + offset)
    return diagonals[ahead.clamp(1 - size, size - 1) + size - 1]


def compressed_bias(
    mask: torch.Tensor | None, mode: int, before: int, after: int, queries: int, keys: int
) -> Bias:
    """CANN's modes 3 and 4. The device trusts the mask's contents, so they shape the result."""
    require(mask is not None, f"sparse_mode {mode} needs atten_mask")
    assert mask is not None
    require(
        mask.shape[-2:] == (2048, 2048) and mask.numel() == 2048**2 and mask.ndim <= 4,
        f"atten_mask must be (2048, 2048) in sparse_mode {mode}, got {tuple(mask.shape)}",
    )
    require(mode == 3 or before + after >= 0, "the band must not be empty")
    template, shift = mask.view(2048, 2048), keys - queries

    def bias(rows: torch.Tensor) -> torch.Tensor:
        hidden = slide(template, shift + (after if mode == 4 else 0), keys, rows) != 0
        if mode == 4:
            hidden |= slide(template, shift - before - 1, keys, rows) == 0
        return hiding(hidden)

    return bias


def spans(name: str, ends: Sequence[int] | None, total: int) -> list[slice]:
    """The rows of each sequence, from cumulative lengths."""
    require(ends is not None and len(ends), f"{name} is required")
    assert ends is not None
    require(all(type(end) is int for end in ends), f"{name} must be a host list of integers")
    pairs = list(pairwise([0, *ends]))
    require(all(a <= b for a, b in pairs), f"{name} must be cumulative, got {ends}")
    require(ends[-1] == total, f"{name} must end at the {total} rows, not at {ends[-1]}")
    return [slice(a, b) for a, b in pairs]


def check_table(table: torch.Tensor, lengths: Sequence[int], block_size: int) -> None:
    require(table.dtype is torch.int32 and table.ndim == 2, "block_table must be 2-D int32")
    require(len(table) == len(lengths), "block_table needs one row per key length")
    require(min(lengths) >= 0, "key lengths must not be negative")
    require(table.shape[1] * block_size >= max(lengths), "block_table is too narrow")


def read_blocks(cache: torch.Tensor, ids: torch.Tensor, length: int) -> torch.Tensor:
    """The first `length` rows of these blocks."""
    ids = ids[: math.ceil(length / cache.shape[1])]
    require(((ids >= 0) & (ids < len(cache))).all(), "the device would read outside the cache")
    return cache[ids.long()].flatten(0, 1)[:length]


def check_heads(q: torch.Tensor, heads: int, kv_heads: int) -> None:
    require(q.shape[-2] == heads, f"the query has {q.shape[-2]} heads, not {heads}")
    require(heads <= 256, "there may be at most 256 heads")
    require(kv_heads > 0 and heads % kv_heads == 0, "the heads must be a multiple of the KV heads")
