"""The CUDA headers stand alone, and the host packs the structs that they define."""

from itertools import product

import pytest
import torch

from accel_cuda.jit import abi, nvrtc
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.params import PAGED_CACHE, PARAMS, PROBLEM
from accel_cuda.kernels.sm90.decode import DECODE_PARAMS, HEADERS, HopperDecodeTraits
from accel_cuda.kernels.sm90.params import TILE_PARAMS
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT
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


@pytest.mark.parametrize(
    "fields",
    [
        {"head_size": 128, "kv_dtype": torch.float8_e4m3fn},
        {"head_size": 256, "window": 999, "softcap": 5.0, "has_sinks": True},
        {"head_size": 64, "window": 128},
    ],
)
def test_hoppers_decode_kernel_spills_nothing(fields):
    traits = HopperDecodeTraits.of(make_spec("paged", dtype=torch.bfloat16, **fields), 16)
    assert " 0 bytes stack frame, 0 bytes spill" in nvrtc.compile_cubin(traits.program())[1]


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_an_sm_holds_just_the_decode_ctas_that_were_planned(kv_dtype):
    for size, value_size in product(range(16, 257, 16), repeat=2):
        sizes = {"head_size": size, "value_head_size": value_size}
        spec = make_spec("paged", dtype=torch.bfloat16, kv_dtype=kv_dtype, **sizes)
        traits = HopperDecodeTraits.of(spec, 16)
        assert [SHARED_LIMIT // traits.shared_bytes(ctas) for ctas in (1, 2)] == [1, 2]


def test_the_structs_are_laid_out_as_the_host_packs_them():
    """The compiler checks the offset at which each field's bytes are found."""
    checks = ""
    for struct in (PROBLEM, PARAMS, PAGED_CACHE, TILE_PARAMS, DECODE_PARAMS):
        zeros = struct.unpack(bytes(struct.size))
        ones = struct.unpack(b"\1" * struct.size)
        for i, field in enumerate(struct.fields, bool(struct.base)):
            offset = struct.pack(*zeros[:i], ones[i], *zeros[i + 1 :]).index(1)
            checks += f"static_assert((u64)__INTADDR__(&(({struct.name}*)0)->{field}) == {offset});"
    source = '#include "sm90/params.cuh"\n#include "generated/sm90_decode_params.cuh"\n' + checks
    nvrtc.compile_cubin(nvrtc.Program(source, SM90, "sm_90a"))
    with pytest.raises(RuntimeError, match="static assertion"):
        nvrtc.compile_cubin(nvrtc.Program(source.replace("== 8)", "== 12)"), SM90, "sm_90a"))


def test_packing_by_name_refuses_an_unknown_field():
    pair = abi.Struct("Pair", a="int", b="i64")
    assert pair.pack_named(b=1) == bytes(8) + (1).to_bytes(8, "little")
    with pytest.raises(TypeError, match="Pair has no field c"):
        pair.pack_named(c=1)
