"""FlashAttention 2, 3 and 4, and the Hub's builds of the first two."""

from types import SimpleNamespace

import torch

from tests.cuda.standins.arithmetic import (
    attend,
    attend_each,
    check_rows,
    packed_keys,
    paged_keys,
    within_grid,
)
from tests.cuda.standins.runtime import flash_2
from tests.cuda.standins.signatures import as_published

MAJORS = {2: (8, 9, 10, 12), 3: (9,), 4: (8, 9, 10, 11, 12)}


def version_2(runtime):
    def call(q, k, v, starts, keys, softmax_scale, causal, return_attn_probs=False, **options):
        runtime.compile()  # it may have been built for other cards
        started(runtime, 2)
        window = options.pop("window_size", (None, None))
        out, lse = flash_2(q, k, v, starts, causal, window, softmax_scale, keys=keys, **options)
        return (out, lse, None) if return_attn_probs else out

    def flash_attn_func(q, k, v, **options):
        return call(q, k, v, None, None, **options)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=None, **options
    ):
        keys = None
        if block_table is not None:
            assert k.shape[1] % 256 == 0
            keys = paged_keys(k, v, block_table, cu_seqlens_k.diff())
        starts = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return call(q, k, v, starts, keys, **options)

    functions = published("flash-attn-2", flash_attn_func, flash_attn_varlen_func)
    return {"flash_attn": {"__version__": "2.8.3", **functions}}


def version_3(runtime, package="flash-attn-3"):
    def call(q, k, v, with_lse, **options):
        started(runtime, 3)
        out, lse = newer(q, k, v, **options)
        return (out, lse) if with_lse else out

    def flash_attn_func(q, k, v, return_attn_probs=False, **options):
        return call(q, k, v, return_attn_probs, **options)

    def flash_attn_varlen_func(q, k, v, return_attn_probs=False, **options):
        return call(q, k, v, return_attn_probs, **options)

    def flash_attn_with_kvcache(
        q, k_cache, v_cache, cache_seqlens, return_softmax_lse=False, **options
    ):
        return call(q, k_cache, v_cache, return_softmax_lse, seqused_k=cache_seqlens, **options)

    functions = flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
    return {"flash_attn_interface": published(package, *functions)}


def forward_only(runtime):
    def limited(function):
        def call(q, *tensors, **options):
            assert (
                q.dtype is torch.bfloat16 and "window_size" not in options and not q.requires_grad
            )
            return function(q, *tensors, **options)

        return call

    functions = version_3(runtime, "fa3-fwd")["flash_attn_interface"]
    del functions["flash_attn_with_kvcache"]  # it was built without pages
    return {"fa3_fwd_interface": {name: limited(f) for name, f in functions.items()}}


def version_4(runtime):
    def flash_attn_func(q, k, v, return_lse=False, **options):
        runtime.compile()
        started(runtime, 4)
        size, major = q.shape[-1], runtime.capability[0]
        assert size <= 128 or major == 9 or (size == 256 and major in (10, 11))
        if "page_table" in options and major in (9, 10, 11):
            assert size % 16 == 0, "Paged KV does not support irregular head dim"
        out, lse = newer(q, k, v, least_tma=1, **options)
        return out, lse if return_lse else None

    def flash_attn_varlen_func(q, k, v, **options):
        return flash_attn_func(q, k, v, **options)

    return {"flash_attn.cute": published("flash-attn-4", flash_attn_func, flash_attn_varlen_func)}


def hub(runtime):
    builds = {
        "kernels-community/flash-attn2": version_2(runtime)["flash_attn"],
        "kernels-community/flash-attn3": version_3(runtime)["flash_attn_interface"],
    }

    def get_kernel(repo_id, version):
        runtime.calls.append("download")
        return SimpleNamespace(**builds[repo_id])

    return {"kernels": published("kernels", get_kernel)}


def newer(
    q,
    k,
    v,
    softmax_scale,
    causal,
    window_size=(None, None),
    softcap=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    page_table=None,
    seqused_k=None,
    least_tma=64,
    attention_chunk=0,
):
    check_rows(q, k, v)
    left, right = window_size
    options = {"scale": softmax_scale, "left": left, "right": 0 if causal else right}
    options["chunk"] = attention_chunk
    if cu_seqlens_q is None:
        out, lse = attend(q, k, v, softcap=softcap, **options)
    else:
        if page_table is None:
            keys = packed_keys(k, v, cu_seqlens_k, reads_ahead=True)
        else:
            assert cu_seqlens_k is None
            keys = paged_keys(k, v, page_table, seqused_k, reads_tails=k.shape[1] >= least_tma)
        assert max_seqlen_k is None or all(len(own) <= max_seqlen_k for own, _ in keys)
        result = attend_each(q, cu_seqlens_q, keys, softcap=softcap, **options)
        out, lse = within_grid(result, cu_seqlens_q, max_seqlen_q)
    return out, lse.mT.contiguous().detach()


def started(runtime, version):
    runtime.calls.append(f"flash {version}")
    assert runtime.capability[0] in MAJORS[version], "no kernel image for the device"


def published(package, *functions):
    return {f.__name__: as_published(package, f.__name__, f) for f in functions}
