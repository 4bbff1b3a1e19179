"""Hopper's 8-bit tile kernels without a GPU: how they compile, and when and how they are run."""

import pytest
import torch

from accel.plugin import AttentionInputs, BatchDescriptor, MaskKind
from accel_cuda.jit import nvrtc, runtime
from accel_cuda.kernels.params import PAGED_CACHE
from accel_cuda.kernels.sm90 import launch
from accel_cuda.kernels.sm90.params import QUANTIZE_PARAMS, QUANTIZED, TILE_PARAMS
from accel_cuda.kernels.sm90.quantize import STATISTICS_BYTES, gains_in_8_bits
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT, KernelTraits
from accel_cuda.kernels.work import Work
from tests.cuda.kernels.test_hopper import traits
from tests.cuda.kernels.test_launch import SCRATCH, fields, mock_driver  # noqa: F401
from tests.support import make_spec

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    "chosen",
    [
        traits("paged", head_size=128, kv_dtype=torch.int8),
        traits("paged", head_size=128, kv_dtype=FP8, matmul_dtype=FP8),
        traits("dense", head_size=128).in_8_bits(),
    ],
)
def test_the_kernels_keep_their_wgmmas_asynchronous_and_spill_nothing(chosen):
    _, log = nvrtc.compile_cubin(chosen.program())
    assert "Performance Loss" not in log
    assert log.count(" 0 bytes spill stores") == log.count("spill stores") > 0


@pytest.mark.parametrize("matmul_dtype", [None, FP8])
def test_every_head_size_has_room_for_a_slot(matmul_dtype):
    for size in range(16, 257, 16):
        for value_size in (16, size, 256):
            sizes = {"head_size": size, "value_head_size": value_size}
            chosen = traits("paged", kv_dtype=FP8, matmul_dtype=matmul_dtype, **sizes)
            assert chosen.slots >= 1 and chosen.shared_bytes <= SHARED_LIMIT


@pytest.mark.parametrize(
    ("queries", "keys", "changes", "gains"),
    [
        (20_000, 20_000, {}, True),
        (30_000, 30_000, {"attn_type": "decoder", "has_sinks": True}, True),
        (20_000, 20_000, {"matmul_dtype": None}, False),
        (20_000, 20_000, {"head_size": 64}, False),
        (20_000, 20_000, {"value_head_size": 256}, False),
        (20_000, 20_000, {"window": 9000}, False),
        (20_000, 20_000, {"softcap": 30.0}, False),
        (20_000, 20_000, {"has_alibi": True}, False),
        (20_000, 20_000, {"sparse_block": 128}, False),
        (20_000, 20_000, {"has_mask": True}, False),
        (100_000, 256, {}, False),
        (256, 100_000, {}, False),
    ],
)
def test_only_dense_calls_that_repay_it_are_quantised(queries, keys, changes, gains):
    usual = {"attn_type": "encoder", "head_size": 128, "dtype": torch.bfloat16, "matmul_dtype": FP8}
    spec = make_spec("dense", **usual | changes)
    mask = MaskKind.KEYS if spec.has_mask else MaskKind.NONE
    assert gains_in_8_bits(spec, BatchDescriptor(1, queries, keys, mask=mask)) is gains


def test_the_tile_kernel_reads_what_the_quantiser_writes(mock_driver, monkeypatch):  # noqa: F811
    sizes = []
    monkeypatch.setattr(runtime, "allocate", lambda size, _: sizes.append(size) or SCRATCH)
    spec = make_spec("dense", dtype=torch.float16, head_size=128)
    launcher = launch.Launcher(spec, KernelTraits.of(spec, 1).in_8_bits(), torch.device("cuda", 0))
    q, (k, v) = torch.zeros(3, 5, 4, 128).half(), torch.zeros(2, 3, 130, 2, 128).half()
    counts = {"num_jobs": 1, "num_combines": 0, "num_partials": 0}
    work = Work(problem=b"", out_sizes=(), out_strides=(), **counts)
    launcher.attend(work, AttentionInputs(q, k, v, None, None, q))

    assert [*mock_driver] == ["measure", "quantize", "attend"]
    written = fields(QUANTIZE_PARAMS, mock_driver["quantize"])
    read = fields(TILE_PARAMS, mock_driver["attend"])
    assert fields(QUANTIZED, read["quantized"]).items() <= written.items()
    assert [fields(PAGED_CACHE, written[x])["data"] for x in "kv"] == [k.data_ptr(), v.data_ptr()]
    assert read["k_map"].startswith(b"(%d, [128, 192, 2, 3]" % written["int8_keys"])
    assert read["v_map"].startswith(b"(%d, [64, 384, 2, 3]" % written["values"])
    for_each_head = {"int8_keys": 192 * 128, "values": 192 * 128, "statistics": STATISTICS_BYTES}
    for_each_head |= {"parts": 3 * STATISTICS_BYTES, "key_scales": 3 * 4}
    at = SCRATCH
    for name, size in for_each_head.items():
        assert written[name] == at
        at += 6 * size
    assert sizes == [at - SCRATCH]
