"""vLLM's builds of FlashAttention, under the schemas that the libraries of vLLM 0.35.0 register."""

import json
import sys
from pathlib import Path

import torch

from tests.cuda.standins.arithmetic import paged_keys
from tests.cuda.standins.flash import newer
from tests.cuda.standins.runtime import flash_2

BUILDS = json.loads(Path(__file__).with_name("vllm_schemas.json").read_text())


def install(runtime, package, patch, folder, stack):
    """A package that must not be imported, with a library that registers when it is loaded."""
    version = int(package[-1])
    file = folder / "vllm" / "vllm_flash_attn" / f"_vllm_fa{version}_C.abi3.so"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    (folder / "vllm" / "__init__.py").write_text("raise SystemExit('vLLM was imported')")
    patch.syspath_prepend(folder)
    sys.modules.pop("vllm", None)
    schema = torch._C.parse_schema(BUILDS[package])

    def call(*values):
        runtime.calls.append(f"vllm {version}")
        given = {x.name: value for x, value in zip(schema.arguments, values, strict=True)}
        return list((version_2 if version == 2 else version_3)(runtime, **given))

    def load_library(path):
        assert Path(path) == file
        runtime.compile()
        library = stack.enter_context(torch.library._scoped_library(file.name[:11], "FRAGMENT"))
        library.impl(library.define(BUILDS[package]), call, "CPU")

    patch.setattr(torch.ops, "load_library", load_library)


def version_2(runtime, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, seqused_k, **given):
    assert runtime.capability >= (8, 0) and given.pop("num_splits") <= 1
    keys = None
    if block_table is not None:
        assert k.shape[1] % 16 == 0, "Paged KV cache block size must be divisible by 16"
        keys = paged_keys(k, v, block_table, seqused_k)
    starts = cu_seqlens_q, cu_seqlens_k, given.pop("max_seqlen_q"), given.pop("max_seqlen_k")
    window = given.pop("window_size_left"), given.pop("window_size_right")
    options = given.pop("is_causal"), window, given.pop("softmax_scale"), given.pop("softcap")
    slopes = given.pop("alibi_slopes")
    assert all(value is None or value == 0 for value in given.values()), given
    return flash_2(q, k, v, starts, *options, keys=keys, alibi_slopes=slopes)


def version_3(runtime, q, k, v, out, is_causal, window_size_left, window_size_right, **given):
    assert runtime.capability[0] == 9 and given["cu_seqlens_q"] is not None
    assert given.pop("cp_world_size") == 1 and given.pop("is_rotary_interleaved")
    assert not any(given.pop(name) for name in ("cp_rank", "sm_margin", "num_splits"))
    options = {name: value for name, value in given.items() if value is not None}
    window = window_size_left, window_size_right
    result, lse = newer(q, k, v, causal=is_causal, window_size=window, **options)
    return result if out is None else out.copy_(result), lse, torch.empty(0), torch.empty(0)
