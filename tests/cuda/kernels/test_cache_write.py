"""The CUDA cache write: that it builds for each card, and on a GPU what it stores."""

import pytest
import torch

import accel
from accel.plugin import quantize
from accel_cuda.jit import nvrtc
from accel_cuda.kernels import cache_write

pytest.importorskip("cuda.bindings.nvrtc")
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((7, 5), FP8), ((8, 6), torch.int8), ((9, 0), torch.float32), ((12, 0), torch.float16)],
)
def test_it_builds_for_each_card(capability, dtype):
    program = cache_write.program(
        capability, dtype.itemsize, 24, 32, 16, is_int8=dtype is torch.int8
    )
    _, log = nvrtc.compile_cubin(program)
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


def awkward_rows(dtype):
    """Every number of both 16-bit types, which has each tie, and the next ones on either side."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda")
    exact = torch.cat([bits.view(half).to(dtype) for half in (torch.float16, torch.bfloat16)])
    beside = [exact.nextafter(exact * factor) for factor in (0, 2)]
    return torch.cat([exact, *beside]).view(-1, 1, 64).expand(-1, 3, -1)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [FP8, torch.int8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("is_latent", [False, True])
def test_rows_are_quantised_bit_for_bit_as_by_torch(stored, dtype, is_latent):
    k = awkward_rows(dtype)
    v, slots = None if is_latent else k[..., 16:], torch.arange(len(k), device="cuda")
    scales = torch.tensor([1, 0, 0.3, 0, 17.77], device="cuda")[::2], torch.tensor(0.011).cuda()
    stores = [torch.zeros(len(k) // 8, 8, 3, size, device="cuda").to(stored) for size in (64, 48)]
    if is_latent:
        stores[1], scales = None, (scales[0], None)
    cache_write.write(accel.KVCache(*stores, *scales), k, v, slots)
    for store, rows, scale in zip(stores, (k, v), scales, strict=True):
        if store is not None:
            wanted = quantize(rows, scale, stored)
            assert torch.equal(store.flatten(0, 1).view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [FP8, torch.int8, torch.bfloat16])
def test_rows_of_the_caches_own_dtype_are_stored_as_they_are(stored):
    bits = torch.randint(256, (16, 2, 64), dtype=torch.uint8, device="cuda")
    scale = torch.tensor(0.3, device="cuda") if stored.itemsize == 1 else None
    cache = accel.KVCache(torch.zeros_like(bits).view(stored)[None], None, scale)
    cache_write.write(cache, bits.view(stored), None, torch.arange(16, device="cuda"))
    assert torch.equal(cache.key[0].view(torch.uint8), bits)
