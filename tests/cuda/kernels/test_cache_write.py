"""The CUDA cache write: that it builds for each card, and on a GPU what it stores."""

import pytest
import torch

import accel
from accel_cuda.jit import nvrtc
from accel_cuda.kernels import cache_write

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)])
def test_it_builds_for_each_card(capability):
    _, log = nvrtc.compile_cubin(cache_write.program(capability, 4, 24, 20, 8))
    assert " 0 bytes stack frame" in log


def test_it_takes_rows_of_whole_aligned_chunks():
    def takes(make):
        return cache_write.can_write(accel.KVCache(make(), make()))

    assert takes(lambda: torch.zeros(3, 2, 5, 4).transpose(1, 2))
    assert takes(lambda: torch.zeros(40).as_strided((1, 5, 2, 4), (3, 8, 4, 1)))
    assert not takes(lambda: torch.zeros(3, 5, 2, 8)[..., :6])
    assert not takes(lambda: torch.zeros(3, 5, 2, 8)[..., 1:5])
    assert not takes(lambda: torch.zeros(3, 5, 2, 8)[..., ::2])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("skew", [0, 1])
def test_rows_reach_their_slots_and_others_are_skipped(dtype, index_dtype, skew):
    def random(*shape):
        return torch.randn(shape, device="cuda").to(dtype)

    cache = accel.KVCache(random(7, 40, 24, 72).transpose(1, 2), random(7, 24, 40, 16))
    k, v = random(6, 40, 80)[..., skew : 72 + skew], random(6, 40, 16)
    far = 2**32 + 1 if index_dtype is torch.int64 else 2**31 - 1
    slots = torch.tensor([167, -1, 0, 168, far, 25], dtype=index_dtype, device="cuda")
    expected = cache.key.clone(), cache.value.clone()
    for store, rows in zip(expected, (k, v), strict=True):
        store[6, 23], store[0, 0], store[1, 1] = rows[0], rows[2], rows[5]
    cache_write.write(cache, k, v, slots.repeat_interleave(1 + skew)[:: 1 + skew])
    cache_write.write(cache, k[:0], v[:0], slots[:0])
    assert torch.equal(cache.key, expected[0]) and torch.equal(cache.value, expected[1])
