"""vLLM's builds of FlashAttention 2 and 3, loaded as bare libraries: importing vLLM takes long."""

import importlib.util
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, DenseKernel, Result, VarlenTables, Visibility

OPERATORS = {2: "varlen_fwd", 3: "fwd"}
# torch's stable ABI names the call that failed, and loses the error's type.
FAILED_ALLOCATION = "aten::new_empty"
VERSION_3_DEFAULTS = {
    "is_rotary_interleaved": True,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}


def library(version: int) -> Path | None:
    try:
        package = importlib.util.find_spec("vllm")
    except ValueError:  # it was put into `sys.modules` by hand
        return None
    folders = (package and package.submodule_search_locations) or ()
    pattern = f"vllm_flash_attn/_vllm_fa{version}_C.*so"
    return next((file for folder in folders for file in Path(folder).glob(pattern)), None)


@cache
def operator(version: int) -> tuple[Callable[..., Any], dict[str, None]]:
    """With all of its arguments as `None`, since they have no defaults."""
    namespace = getattr(torch.ops, f"_vllm_fa{version}_C")
    if not hasattr(namespace, OPERATORS[version]):  # else vLLM has loaded it
        torch.ops.load_library(str(library(version)))
    found = getattr(namespace, OPERATORS[version]).default
    return found, dict.fromkeys(argument.name for argument in found._schema.arguments)


def slopes(inputs: AttentionInputs) -> dict[str, torch.Tensor]:
    """The keyword of every build of version 2, if the call has any."""
    return {} if inputs.alibi_slopes is None else {"alibi_slopes": inputs.alibi_slopes.contiguous()}


def kernel(version: int, spec: AttentionSpec, tables: VarlenTables, needs_lse: bool) -> DenseKernel:
    forward, options = operator(version)
    left, right = Visibility.of(spec).window_size() if spec.window else (-1, -1)
    is_paged = tables.page_table is not None
    given: dict[str, Any] = options | {
        "cu_seqlens_q": tables.cu_seqlens_q,
        "cu_seqlens_k": None if is_paged and version == 3 else tables.cu_seqlens_k,
        "seqused_k": tables.kv_lens if is_paged else None,
        "page_table" if version == 3 else "block_table": tables.page_table,
        "max_seqlen_q": tables.max_query_len,
        "max_seqlen_k": tables.max_kv_len,
        "softmax_scale": spec.scale,
        "is_causal": spec.is_causal,
        "window_size_left": left,
        "window_size_right": right,
        "softcap": spec.softcap or 0.0,
        "num_splits": 0,  # the library's choice
    }
    if version == 3:
        given |= VERSION_3_DEFAULTS
    else:
        given |= {"p_dropout": 0.0, "zero_tensors": False, "return_softmax": False}

    def attend(x: AttentionInputs) -> Result:
        target = x.out if version == 3 else None
        try:
            out, lse, *_ = forward(
                **given | {"q": x.q, "k": x.k, "v": x.v, "out": target} | slopes(x)
            )
        except RuntimeError as error:
            if FAILED_ALLOCATION in str(error):
                raise torch.OutOfMemoryError(f"FlashAttention is out of memory: {error}") from error
            raise
        return out if target is None else target, lse.mT if needs_lse else None

    return attend
