"""A few queries over a long cache, gathered a split at a time so that it stays near the core."""

import math
from collections.abc import Callable

import torch

from accel.attn.backends.sdpa.varlen import Group
from accel.attn.merge import add_sinks, merge_attention
from accel.attn.spec import AttentionSpec
from accel.utils.tensors import Result, accumulator_dtype

MAX_QUERIES = 16
Gather = Callable[[Group], torch.Tensor]


def can_split(spec: AttentionSpec, group: Group) -> bool:
    queries, keys = group.queries, group.slots.shape[1]
    is_plain = spec.softcap is None and spec.scale > 0 and spec.head_size == spec.value_head_size
    sees_all_but_a_tail = group.kv_lens is None and (
        queries == 1 or not (spec.window or spec.chunk)
    )
    # Parts are merged in float32.
    return (
        is_plain
        and sees_all_but_a_tail
        and queries <= min(MAX_QUERIES, keys)
        and spec.dtype.itemsize <= 4
    )


def attend_in_splits(
    spec: AttentionSpec,
    group: Group,
    q: torch.Tensor,
    gathers: tuple[Gather, Gather],
    split_keys: int,
    sinks: torch.Tensor | None,
) -> Result:
    """`q` is `[sequences, queries, heads, size]`. A split has at least as many keys as queries."""
    (count, queries, heads, size), keys = q.shape, group.slots.shape[1]
    # A KV head's queries become the rows of one product, and read their keys once.
    rows = q.transpose(1, 2).reshape(count, spec.num_kv_heads, -1, size).contiguous()
    parts = []
    for end in range(keys, 0, -split_keys):
        slots = group.slots[:, max(end - split_keys, 0) : end].contiguous()
        split = Group(group.rows, queries, slots)
        k, v = (gather(split).transpose(1, 2) for gather in gathers)
        future = None
        if spec.is_causal and queries > 1 and end == keys:
            future = q.new_full((queries, k.shape[2]), -math.inf).triu_(k.shape[2] - queries + 1)
            future = future.repeat(spec.group_size, 1)
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            rows, k, v, attn_mask=future, scale=spec.scale
        )
        parts.append((out.to(accumulator_dtype(q.dtype)), lse))
    out, lse = merge_attention(*zip(*parts, strict=True))
    out = out.reshape(count, heads, queries, size).transpose(1, 2).to(q.dtype)
    lse = lse.reshape(count, heads, queries).transpose(1, 2)
    return (out, lse) if sinks is None else add_sinks(out, lse, sinks)
