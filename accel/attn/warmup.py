"""Small calls of every kind that a spec allows, to make a backend compile its kernels."""

from typing import Any

import torch

from accel.attn.batch import Batch
from accel.attn.capabilities import Feature
from accel.attn.spec import Layout

QUERY_LENS = (1, 256)  # decode and prefill
KV_LEN = 2048  # long enough to be split
TOP_K = 64


@torch.inference_mode()
def run_samples(backend: Any) -> None:
    spec, device = backend.spec, backend.device

    def rows(count: int, heads: int, size: int) -> torch.Tensor:
        return torch.zeros(count, heads, size, dtype=spec.dtype, device=device)

    k = rows(KV_LEN, spec.num_kv_heads, spec.head_size)
    v = None if spec.latent else rows(KV_LEN, spec.num_kv_heads, spec.value_head_size)
    for queries in QUERY_LENS:
        q = rows(queries, spec.num_heads, spec.head_size)
        for given in _sample_inputs(backend, queries):
            if spec.layout is Layout.DENSE:
                for mask in _sample_masks(backend, queries):
                    backend.run(q[None], k[None], v if v is None else v[None], mask, **given)
                continue
            fields: dict[str, Any] = {"query_lens": [queries], "kv_lens": [KV_LEN]}
            cache = None
            if spec.layout is Layout.PAGED:
                blocks = range(-(-KV_LEN // backend.block_size))
                fields |= {"new_kv_lens": [KV_LEN], "block_tables": [blocks]}
                cache = backend.new_cache(len(blocks))
            for spans in [None] + [[[(KV_LEN - 2, KV_LEN)]]] * spec.has_spans:
                backend.plan(Batch(**fields, spans=spans)).run(q, k, v, cache, **given)


def _sample_inputs(backend: Any, queries: int) -> list[dict[str, torch.Tensor]]:
    """Keywords for `run`: without what a call may leave out, and with it."""
    spec, device = backend.spec, backend.device
    always = {"sinks": torch.zeros(spec.num_heads, device=device)} if spec.has_sinks else {}
    is_dense, extra = spec.layout is Layout.DENSE, {}
    if spec.has_mask and not is_dense:
        extra["mask"] = torch.ones(queries, queries, dtype=torch.bool, device=device)
    if spec.has_key_indices:
        indices = torch.arange(TOP_K, dtype=torch.int32, device=device).repeat(queries, 1)
        extra["key_indices"] = indices[None] if is_dense else indices
    if spec.has_alibi:
        extra["alibi_slopes"] = torch.zeros(spec.num_heads, dtype=torch.float32, device=device)
    if spec.sparse_block:
        extra["block_mask"] = torch.ones(1, dtype=torch.bool, device=device)
    return [always, always | extra] if extra else [always]


def _sample_masks(backend: Any, queries: int) -> list[torch.Tensor | None]:
    if not backend.spec.has_mask:
        return [None]
    full = torch.ones(backend.spec.num_heads, queries, KV_LEN, device=backend.device)
    masks = [None, full[0, 0].bool()]
    if backend.capabilities.supports(Feature.GENERAL_MASK):
        masks += [full.bool(), full, full.to(backend.spec.dtype)]
    return masks
