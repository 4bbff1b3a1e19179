"""Random values for what a spec declares. Made on the host, they are the same for each device."""

from collections.abc import Sequence

import torch

from accel.attn.cache import KVCache
from accel.attn.spec import AttentionSpec, Layout
from accel.utils.index import cdiv

INT32 = torch.iinfo(torch.int32)
TOP_K = 24
PORTABLE_FP8_MAX = 240  # some devices read a larger fp8 number as NaN


def optional_inputs(
    spec: AttentionSpec,
    query_lens: Sequence[int],
    kv_lens: Sequence[int],
    device: torch.device,
    random: torch.Generator | None = None,
) -> dict[str, torch.Tensor]:
    """Keywords for `run`, but for sinks and a dense mask. Some indices lie outside any sequence."""
    given, is_dense = {}, spec.layout is Layout.DENSE
    if spec.has_mask and not is_dense:
        width = max(query_lens, default=0) + 2
        given["mask"] = torch.rand(sum(query_lens), width, generator=random) < 0.6
    if spec.has_key_indices:
        wild = torch.tensor([-1, INT32.min, INT32.max])
        rows = []
        for queries, keys in zip(query_lens, kv_lens, strict=True):
            pool = torch.cat([torch.arange(max(keys + 1, TOP_K)), wild]).int()
            rows.append(pool[torch.rand(queries, len(pool), generator=random).topk(TOP_K).indices])
        given["key_indices"] = torch.stack(rows) if is_dense else torch.cat(rows)
    if spec.has_alibi:
        given["alibi_slopes"] = torch.rand(spec.num_heads, generator=random) / 8
    if size := spec.sparse_block:
        blocks = cdiv(query_lens[0], size), cdiv(kv_lens[0], size)
        shape = len(kv_lens), spec.num_heads, *blocks
        given["block_mask"] = torch.rand(shape, generator=random) < 0.4
    return {name: tensor.to(device) for name, tensor in given.items()}


def random_spans(
    spec: AttentionSpec, kv_lens: Sequence[int], random: torch.Generator | None = None
) -> list[list[list[int]]] | None:
    """Three for each sequence, if the spec has spans. The last often ends past the last key."""
    if not spec.has_spans:
        return None
    spans = []
    for keys in kv_lens:
        anywhere = torch.randint(keys + 1, (4,), generator=random)
        near_the_end = (keys + torch.randint(-9, 4, (2,), generator=random)).clamp(min=0)
        spans.append(torch.cat([anywhere, near_the_end]).sort().values.view(3, 2).tolist())
    return spans


def fill_cache(
    cache: KVCache, random: torch.Generator | None = None, saturate_fp8: bool = True
) -> KVCache:
    """With rows of about unit spread. A quantised cache gets new scales, at which some saturate.

    Devices differ in where fp8 saturates, so a comparison of two gives `saturate_fp8=False`.
    """
    for store, scale in ((cache.key, cache.key_scale), (cache.value, cache.value_scale)):
        if store is None:
            continue
        rows = torch.randn(store.shape, generator=random)
        if scale is not None:
            most = (torch.finfo if store.is_floating_point() else torch.iinfo)(store.dtype).max
            if store.is_floating_point() and not saturate_fp8:
                most /= 4
            scale.copy_((2.5 + 2 * torch.rand(scale.shape, generator=random)) / most)
            limit = min(most, PORTABLE_FP8_MAX)
            rows = (rows * most / 3.5).clamp(-limit, limit)
        store.copy_(rows.to(store.dtype))
    return cache
