"""FlashInfer's wrappers as peers."""

from functools import cache, partial
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F

from accel.plugin import Contender, Problem
from accel_cuda.bench.common import fits_flash, int32, used_keys

XQA_SCRATCH_BYTES = 256 << 20
XQA_BLOCK_SIZES = 16, 32, 64, 128
HEAD_SIZES = 64, 128, 192, 256  # those that its kernels are built for


@cache
def _workspace() -> torch.Tensor:
    return torch.empty(1 << 29, dtype=torch.uint8, device="cuda")


def _pages(problem: Problem, skipped: int = 0) -> list[torch.Tensor]:
    """Where each table starts, all the tables, and how full each last block is."""
    tables = [table[skipped:] for table in problem.tables]
    starts = int32(accumulate(map(len, tables), initial=0))
    fills = int32((keys - 1) % problem.block_size + 1 for keys in problem.workload.kv_lens)
    return [starts, int32(chain(*tables), problem.device), fills]


def _planned(wrapper: Any, problem: Problem, *arguments: Any, **options: Any) -> Contender:
    keys = [(problem.k, problem.v)] if problem.tables else [problem.k, problem.v]
    scales = {}
    if problem.spec.kv_dtype:
        options["kv_data_type"] = problem.spec.kv_dtype
        scales = dict.fromkeys(("k_scale", "v_scale"), float(problem.scale))
    plan = partial(wrapper.plan, *arguments, q_data_type=problem.spec.dtype, **options)
    return Contender(partial(wrapper.run, problem.q, *keys, **scales), plan)


def _is_decode(problem: Problem) -> bool:
    has_size = problem.spec.head_size in HEAD_SIZES
    return bool(problem.tables) and problem.workload.descriptor.max_query_len == 1 and has_size


def _heads(problem: Problem) -> tuple[int, int, int]:
    return problem.spec.num_heads, problem.spec.num_kv_heads, problem.spec.head_size


def prefill(kernels: str, problem: Problem) -> Contender | None:
    import flashinfer

    spec = problem.spec
    if problem.mask is not None or not fits_flash(problem) or spec.head_size not in HEAD_SIZES:
        return None
    if problem.tables:
        kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        keys = [*_pages(problem), *_heads(problem), problem.block_size]
    else:
        kind = flashinfer.BatchPrefillWithRaggedKVCacheWrapper
        keys = [int32(problem.key_starts), *_heads(problem)]
    arguments: list[Any] = [int32(problem.cu_seqlens_q), *keys]
    options: dict[str, Any] = {"causal": spec.is_causal, "window_left": (spec.window or 0) - 1}
    options["head_dim_vo"] = spec.value_head_size
    if "mask" in problem.patterns:
        options["custom_mask"] = _whole_mask(problem)
        arguments = [x.to(problem.device) if torch.is_tensor(x) else x for x in arguments]
    return _planned(kind(_workspace(), backend=kernels), problem, *arguments, **options)


def _whole_mask(problem: Problem) -> torch.Tensor:
    """A tree as each sequence's queries x keys, end to end."""
    workload = problem.workload
    trees = zip(problem.patterns["mask"].split(workload.query_lens), workload.kv_lens, strict=True)
    rows = (F.pad(x[:, : len(x)], (keys - len(x), 0), value=True) for x, keys in trees)
    return torch.cat([x.flatten() for x in rows])


def decode(problem: Problem) -> Contender | None:
    import flashinfer

    if not _is_decode(problem):
        return None
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=True)
    arguments = *_pages(problem), *_heads(problem), problem.block_size
    return _planned(wrapper, problem, *arguments, window_left=(problem.spec.window or 0) - 1)


def mixed(problem: Problem) -> Contender | None:
    import flashinfer

    spec, device = problem.spec, problem.device
    if not problem.tables or spec.window or spec.head_size not in HEAD_SIZES:
        return None
    starts, blocks, _ = _pages(problem)
    lists = int32(problem.cu_seqlens_q), starts, blocks, int32(problem.workload.kv_lens)
    sizes = *_heads(problem), spec.value_head_size, problem.block_size
    options = {"causal": spec.is_causal, "kv_data_type": spec.dtype}
    return _planned(
        flashinfer.BatchAttention(), problem, *(x.to(device) for x in lists), *sizes, **options
    )


def cascade(problem: Problem) -> Contender | None:
    """It must be told where the shared prefix ends."""
    import flashinfer

    if not problem.workload.shared_prefix or problem.spec.window:
        return None
    size, rows = problem.block_size, problem.cu_seqlens_q
    shared = problem.tables[0][: problem.workload.shared_prefix // size]
    common = map(int32, ([0, rows[-1]], [0, len(shared)], shared, [size]))
    pairs = zip(common, [int32(rows), *_pages(problem, len(shared))], strict=True)
    levels = [[part.to(problem.device) for part in pair] for pair in pairs]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace())
    return _planned(
        wrapper, problem, *levels, *_heads(problem), size, causal=problem.spec.is_causal
    )


def xqa(problem: Problem) -> Contender | None:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    spec, device = problem.spec, problem.device
    if not _is_decode(problem) or spec.window or problem.block_size not in XQA_BLOCK_SIZES:
        return None
    scale = float(problem.scale) if spec.kv_dtype else 1.0
    scratch = torch.zeros(XQA_SCRATCH_BYTES, dtype=torch.uint8, device=device)
    tables = problem.padded_tables.to(device), used_keys(problem), max(problem.workload.kv_lens)
    attend = partial(xqa_batch_decode_with_kv_cache, problem.q, (problem.k, problem.v), scratch)
    return Contender(partial(attend, *tables, bmm1_scale=scale * spec.scale, bmm2_scale=scale))


def mla(problem: Problem) -> Contender | None:
    import flashinfer

    spec, latent = problem.spec, problem.spec.value_head_size
    if not spec.latent or not problem.tables or spec.num_kv_heads > 1 or spec.window:
        return None
    lists = int32(problem.cu_seqlens_q), *_pages(problem)[:2], used_keys(problem)
    sizes = spec.num_heads, latent, spec.head_size - latent, problem.block_size
    rest = *sizes, spec.is_causal, spec.scale, spec.dtype, spec.dtype
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    q, k = (x.tensor_split([latent], -1) for x in (problem.q, problem.k[:, :, 0]))
    plan = partial(wrapper.plan, *(x.to(problem.device) for x in lists), *rest)
    return Contender(partial(wrapper.run, *q, *k), plan)
