"""Small calls of every kind that a spec allows, to make a backend compile its kernels."""

from typing import Any

import torch

from accel.attn.batch import Batch
from accel.attn.capabilities import Feature
from accel.attn.spec import Layout

QUERY_LENS = (1, 256)  # decode and prefill
KV_LEN = 2048  # long enough to be split


@torch.inference_mode()
def run_samples(backend: Any) -> None:
    spec, device = backend.spec, backend.device

    def rows(count: int, heads: int, size: int) -> torch.Tensor:
        return torch.zeros(count, heads, size, dtype=spec.dtype, device=device)

    k = rows(KV_LEN, spec.num_kv_heads, spec.head_size)
    v = rows(KV_LEN, spec.num_kv_heads, spec.value_head_size)
    sinks = torch.zeros(spec.num_heads, device=device) if spec.has_sinks else None
    for queries in QUERY_LENS:
        q = rows(queries, spec.num_heads, spec.head_size)
        if spec.layout is Layout.DENSE:
            for mask in _sample_masks(backend, queries):
                backend.run(q[None], k[None], v[None], mask, sinks=sinks)
        elif spec.layout is Layout.PACKED:
            backend.plan(Batch(query_lens=[queries], kv_lens=[KV_LEN])).run(q, k, v, sinks=sinks)
        else:
            blocks = range(-(-KV_LEN // backend.block_size))
            batch = Batch(
                query_lens=[queries], kv_lens=[KV_LEN], new_kv_lens=[KV_LEN], block_tables=[blocks]
            )
            backend.plan(batch).run(q, k, v, backend.new_cache(len(blocks)), sinks=sinks)


def _sample_masks(backend: Any, queries: int) -> list[torch.Tensor | None]:
    if not backend.spec.has_mask:
        return [None]
    full = torch.ones(backend.spec.num_heads, queries, KV_LEN, device=backend.device)
    masks = [None, full[0, 0].bool()]
    if backend.capabilities.supports(Feature.GENERAL_MASK):
        masks += [full.bool(), full, full.to(backend.spec.dtype)]
    return masks
