"""FlashAttention 3 and 4, and FlashMLA, as peers."""

import importlib
from functools import cache, partial
from typing import Any

import torch

from accel.plugin import Contender, Layout, Problem
from accel_cuda.backends import flash, flash_vllm
from accel_cuda.bench.common import fits_flash, int32, starts, used_keys

FP8 = torch.float8_e4m3fn
MAX_HEAD_SIZE = 256
GRAPH_SPLITS = 32  # what vLLM asks for under a CUDA graph
LEAST_PREFILL = 8  # queries. Version 4 has no decode kernel for Hopper.
MLA_FORM = 1, 576, 512  # KV heads, and the sizes of a key and of its value
MLA_BLOCK_SIZE = 64


def vllm(splits: int, problem: Problem) -> Contender | None:
    """vLLM's build, scheduled ahead as vLLM does. Rounding its inputs to fp8 is not timed."""
    spec, sizes, device = problem.spec, problem.workload.descriptor, problem.device
    is_paged, value_size = spec.layout is Layout.PAGED, spec.value_head_size
    if not fits_flash(problem) or (splits and not is_paged):
        return None
    if spec.head_size > MAX_HEAD_SIZE and not spec.latent:
        return None
    forward, unset = flash_vllm.operator(3)
    q, k, v = problem.q, problem.k, problem.v
    query_starts, key_starts = starts(problem)
    given: dict[str, Any] = {
        "cu_seqlens_q": query_starts,
        "cu_seqlens_k": None if is_paged else key_starts,
        "seqused_k": used_keys(problem) if is_paged or problem.mask is not None else None,
        "max_seqlen_q": sizes.max_query_len,
        "max_seqlen_k": sizes.max_kv_len,
        "is_causal": spec.is_causal,
        "window_size_left": (spec.window or 0) - 1,
        "window_size_right": 0 if spec.window else -1,
        "num_splits": splits,
        "sm_margin": 0,
    }
    call = unset | flash_vllm.VERSION_3_DEFAULTS | given
    if spec.kv_dtype or spec.matmul_dtype:
        q, k, v = (x.to(FP8) for x in (q, k, v))
        ones = torch.ones(sizes.sequences, spec.num_kv_heads, device=device)
        scale = ones * problem.scale if spec.kv_dtype else ones
        call |= {"q_descale": ones, "k_descale": scale, "v_descale": scale}
    if spec.latent:  # the columns that are also the value go apart
        call["q_v"], q, k = q[..., :value_size], q[..., value_size:], k[..., value_size:]
    call |= {"q": q, "k": k, "v": v, "s_aux": problem.sinks}
    call |= {"softmax_scale": spec.scale, "softcap": 0.0}
    if not is_paged:
        return Contender(lambda: forward(**call)[0])
    call["page_table"] = problem.padded_tables.to(device)
    schedule = partial(
        torch.ops._vllm_fa3_C.get_scheduler_metadata,
        **given,
        **dict.fromkeys(("cu_seqlens_k_new", "seqused_q", "leftpad_k", "pack_gqa")),
        batch_size=sizes.sequences,
        num_heads=spec.num_heads,
        num_heads_k=spec.num_kv_heads,
        headdim=q.shape[-1],
        headdim_v=value_size,
        qkv_dtype=q.dtype,
        page_size=problem.block_size,
        max_seqlen_k_new=0,
        has_softcap=False,
    )
    return Contender(lambda: forward(**call)[0], lambda: call.update(scheduler_metadata=schedule()))


def dense(package: str, problem: Problem) -> Contender | None:
    """Version 3's kernels for equal lengths, which vLLM's build leaves out."""
    spec = problem.spec
    if spec.layout is not Layout.DENSE or spec.window or problem.mask is not None:
        return None
    module = importlib.import_module(flash.MODULES[package])
    inputs = [x.to(spec.matmul_dtype or spec.dtype) for x in problem.dense]
    return Contender(partial(module.flash_attn_func, *inputs, causal=spec.is_causal))


def version_4(problem: Problem) -> Contender | None:
    spec, sizes = problem.spec, problem.workload.descriptor
    if spec.head_size > MAX_HEAD_SIZE or min(problem.workload.query_lens) < LEAST_PREFILL:
        return None
    if not fits_flash(problem):
        return None
    module = importlib.import_module(flash.MODULES["flash-attn-4"])
    given: dict[str, Any] = {"causal": spec.is_causal}
    if spec.window:
        given["window_size"] = spec.window - 1, 0
    if spec.layout is Layout.DENSE and problem.mask is None:
        return Contender(partial(module.flash_attn_func, *problem.dense, **given))
    given["cu_seqlens_q"], key_starts = starts(problem)
    given |= {"max_seqlen_q": sizes.max_query_len, "max_seqlen_k": sizes.max_kv_len}
    if problem.tables:
        given["page_table"] = problem.padded_tables.to(problem.device)
    else:
        given["cu_seqlens_k"] = key_starts
    if problem.tables or problem.mask is not None:
        given["seqused_k"] = used_keys(problem)
    return Contender(
        partial(module.flash_attn_varlen_func, problem.q, problem.k, problem.v, **given)
    )


def mla(problem: Problem) -> Contender | None:
    """Turning key indices into cache slots, and scheduling, are not timed."""
    spec, query_lens = problem.spec, problem.workload.query_lens
    form = spec.num_kv_heads, spec.head_size, spec.value_head_size
    if not spec.latent or not problem.tables or form != MLA_FORM or spec.window:
        return None
    size, table = problem.block_size, problem.padded_tables.to(problem.device)
    if spec.has_key_indices:
        indices = problem.patterns["key_indices"]
        own = table.repeat_interleave(int32(query_lens, problem.device), 0)
        slots = own.gather(1, indices.clamp(min=0).long() // size) * size + indices % size
        inputs = problem.q, problem.k.flatten(0, 1), slots.where(indices >= 0, -1)[:, None]
        sparse = partial(_flashmla().sparse_prefill_fwd, *inputs, spec.scale, form[2])
        return Contender(lambda: sparse(None, None, None)[0])
    if size != MLA_BLOCK_SIZE or len(set(query_lens)) > 1:
        return None
    q = problem.q.unflatten(0, (len(query_lens), -1))
    rest = form[2], used_keys(problem), table, spec.scale, spec.is_causal
    decode = partial(_flashmla().dense_decode_fwd, q, problem.k, *rest)
    schedule = decode(None, None, None)[2:]
    return Contender(lambda: decode(*schedule, None)[0])


@cache
def _flashmla() -> Any:
    """vLLM's build of it, as a bare library."""
    beside = flash_vllm.library(3)
    assert beside is not None
    torch.ops.load_library(str(beside.parents[1] / "_flashmla_C.abi3.so"))
    return torch.ops._flashmla_C
