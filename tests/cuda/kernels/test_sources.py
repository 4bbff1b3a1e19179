"""The CUDA headers stand alone, and the host packs the structs that they define."""

import dataclasses

import pytest
import torch

from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.params import PAGED_CACHE, PARAMS, PROBLEM
from accel_cuda.kernels.sm90.decode import DECODE_PARAMS, HEADERS, HopperDecodeTraits
from accel_cuda.kernels.sm90.params import TILE_PARAMS
from accel_cuda.kernels.sources import read_sources
from tests.support import make_spec

pytest.importorskip("cuda.bindings.nvrtc")
COMMON = read_sources("common") | HEADERS | cache_write.HEADERS
SM90 = COMMON | read_sources("sm90")


@pytest.mark.parametrize("name", [n for n in SM90 if n.endswith(".cuh") and "generated" not in n])
def test_a_header_compiles_alone_and_may_be_included_twice(name):
    headers, architecture = (COMMON, "sm_80") if name in COMMON else (SM90, "sm_90a")
    _, log = nvrtc.compile_cubin(nvrtc.Program(f'#include "{name}"\n' * 2, headers, architecture))
    assert "error" not in log


def test_the_common_headers_make_a_decode_kernel_for_sm_80():
    """Templates meet the assembler only when they are used."""
    spec = make_spec("paged", dtype=torch.bfloat16, softcap=5.0)
    program = HopperDecodeTraits.of(spec, 1).program()
    source = program.source.replace("sm90/decode.cu", "common/warp_attention.cuh")
    source += """
    using T = AttentionTraits<Config>;
    __global__ void decode(Params p, KvIterator<T> at, DecodePartial<T>* partials, PagedCache k) {
      WarpAttention<T> warp;
      pdl_wait(), at.advance(p, 9), warp.load_q(p, at), warp.reset(), warp.compute_qk(0);
      gather_rows<T, T::WARP_KEYS, 64, true>(0, 0, k, lane_source(k, 0), at.key, at.blocks[0]);
      warp.compute_logits(p, at), warp.update_softmax(), warp.accumulate_pv(0);
      warp.store(*partials, 16), combine_sequence(p, partials, at, 1, partials, counters<T>[0]);
    }"""
    program = dataclasses.replace(program, source=source, headers=COMMON, architecture="sm_80")
    assert "for 'sm_80'" in nvrtc.compile_cubin(program)[1]


def test_the_structs_are_laid_out_as_the_host_packs_them():
    """The compiler checks the offset at which each field's bytes are found."""
    checks = ""
    for struct in (PROBLEM, PARAMS, PAGED_CACHE, TILE_PARAMS, DECODE_PARAMS):
        zeros = struct.unpack(bytes(struct.size))
        ones = struct.unpack(b"\1" * struct.size)
        for i, field in enumerate(struct.fields, bool(struct.base)):
            offset = struct.pack(*zeros[:i], ones[i], *zeros[i + 1 :]).index(1)
            checks += f"static_assert((u64)__INTADDR__(&(({struct.name}*)0)->{field}) == {offset});"
    source = '#include "sm90/decode.cuh"\n' + checks
    nvrtc.compile_cubin(nvrtc.Program(source, SM90, "sm_90a"))
    with pytest.raises(RuntimeError, match="static assertion"):
        nvrtc.compile_cubin(nvrtc.Program(source.replace("== 8)", "== 12)"), SM90, "sm_90a"))


def test_packing_by_name_refuses_an_unknown_field():
    pair = abi.Struct("Pair", a="int", b="i64")
    assert pair.pack_named(b=1) == bytes(8) + (1).to_bytes(8, "little")
    with pytest.raises(TypeError, match="Pair has no field c"):
        pair.pack_named(c=1)
