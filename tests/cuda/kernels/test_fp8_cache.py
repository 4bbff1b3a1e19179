"""Hopper's tile kernel over an 8-bit cache, widened or with Q K^T in fp8."""

import pytest
import torch

import accel
from tests import support
from tests.backends import test_device_plans
from tests.cuda.kernels.test_hopper import hopper
from tests.cuda.kernels.test_mask_features import FORMS
from tests.support import assert_same, check_paged, random_cache, reference_for, shuffled_tables

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn
WIDENED, INT8, PRODUCTS = (
    {"kv_dtype": FP8},
    {"kv_dtype": torch.int8},
    {"kv_dtype": FP8, "matmul_dtype": FP8},
)
each_way = pytest.mark.parametrize("way", [WIDENED, INT8, PRODUCTS], ids=["fp8", "int8", "matmul"])


@pytest.fixture(autouse=True)
def queries_that_fp8_holds(monkeypatch):
    """Rounding these loses nothing, so fp8 products must meet the tolerance of 16 bits."""
    random_inputs = support.random_inputs

    def rounded(*arguments):
        q, *rest = random_inputs(*arguments)
        scale = 2.0 ** torch.randint_like(q[..., :1], -8, -6)
        steps = (q * 128).clamp(-448, 448).to(FP8).to(q.dtype)
        return steps.index_fill(-1, steps.new_tensor([5]).long(), 448) * scale, *rest

    for module in (support, test_device_plans):
        monkeypatch.setattr(module, "random_inputs", rounded)


def check_steps(backend):
    check_paged(backend, [1, 700, 3, 0, 40], [5000, 2345, 77, 9, 0])
    check_paged(backend, [33] * 150, [*range(1, 301, 2)])  # many short jobs for each CTA
    check_paged(backend, [20], [9001])  # split and combined


@each_way
def test_prefill_and_mixed_steps(way):
    check_steps(hopper("paged", **way))


def test_a_staggered_prefill():
    backend = hopper("paged", **PRODUCTS)
    check_paged(backend, [480] * 7, [4000] * 7, new_kv_lens=[0] * 7)


@each_way
def test_a_shared_prefix(way):
    kv_lens = [*range(1030, 1060)]
    check_paged(hopper("paged", **way), [1] * 29 + [20], kv_lens, shared_blocks=64)


@pytest.mark.parametrize(
    "fields",
    [
        WIDENED | {"head_size": 256, "block_size": 1, "dtype": torch.float16},
        WIDENED | {"head_size": 192, "value_head_size": 128, "block_size": 24},
        INT8 | {"head_size": 48, "block_size": 12, "dtype": torch.float16, "window": 100},
        PRODUCTS | {"head_size": 80, "block_size": 3, "has_sinks": True, "num_heads": 14},
        PRODUCTS | {"head_size": 208, "value_head_size": 16, "dtype": torch.float16},
    ],
)
def test_other_sizes(fields):
    check_steps(hopper("paged", **fields))


@pytest.mark.parametrize("way", [WIDENED, PRODUCTS], ids=["fp8", "matmul"])
@pytest.mark.parametrize("form", ["gemma_4", "alibi_window", "together"])
def test_mask_features(way, form):
    backend = hopper("paged", **way, **FORMS[form])
    check_paged(backend, [32, 17, 32], [4762, 1010, 32])
    check_paged(backend, [1, 700, 3], [5000, 2345, 77])


@each_way
def test_a_device_plan(way):
    engine = test_device_plans.Engine(hopper("paged", **way), test_device_plans.MIXED)
    batch = engine.fill([150, 0, 1, 9], [600, 5, 333, 9])
    engine.plan.refresh()
    engine.check(batch, 200)


@pytest.mark.parametrize("way", [WIDENED, PRODUCTS], ids=["fp8", "matmul"])
def test_an_interleaved_cache_with_nan_outside_the_keys(way):
    backend = hopper("paged", **way, **FORMS["alibi_window"])
    query_lens, kv_lens = [70, 1, 3], [1001, 700, 5]
    tables, blocks = shuffled_tables(kv_lens, backend.block_size)
    batch = accel.Batch(
        query_lens=query_lens, kv_lens=kv_lens, block_tables=tables, new_kv_lens=[0] * 3
    )
    cache = random_cache(backend, blocks)
    both = torch.cat([cache.key.view(torch.uint8), cache.value.view(torch.uint8)], -1)
    both = both.transpose(1, 2).contiguous().transpose(1, 2)
    for table, queries, keys in zip(tables, query_lens, kv_lens, strict=True):
        at = torch.arange(len(table) * backend.block_size)
        at = at[(at >= keys) | (at <= keys - queries - backend.spec.window)]
        both[torch.tensor(table)[at // backend.block_size], at % backend.block_size] = 0x7F
    scales = {"key_scale": cache.key_scale, "value_scale": cache.value_scale}
    spoilt = accel.KVCache(*both.view(FP8).chunk(2, -1), **scales)
    q = support.random_inputs(backend, (74,), (0,))[0]
    given = support.keywords_for(backend, query_lens, kv_lens)
    expected = reference_for(backend).plan(batch).run(q, None, None, cache, **given)
    assert_same(backend.plan(batch).run(q, None, None, spoilt, **given), expected)


@pytest.mark.parametrize("kv_dtype", [FP8, torch.int8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_byte_widens_exactly(kv_dtype, dtype):
    """Each sequence has one key. Its value is the output, and query `i` reads its column `i`."""
    backend = hopper("paged", kv_dtype=kv_dtype, dtype=dtype)
    cache, every = backend.new_cache(1), torch.arange(256, device="cuda").byte().view(2, 128)
    if kv_dtype is FP8:
        every[:, 127] = 0  # in place of NaN
    for store in (cache.key, cache.value):
        store.view(torch.uint8)[0, 0] = every
    q = torch.eye(128, dtype=dtype, device="cuda").view(32, 1, 4, 128).expand(32, 2, 4, 128)
    plan = backend.plan(
        accel.Batch(
            query_lens=[1] * 32 + [20],  # the last keeps the step from the decode kernel
            kv_lens=[1] * 33,
            block_tables=[[0]] * 33,
            new_kv_lens=[0] * 33,
        )
    )
    q = torch.cat([q.flatten(1, 2), q.new_zeros(20, 8, 128)])
    out, lse = plan.run(q, None, None, cache)
    numbers = every.view(kv_dtype).float()
    assert torch.equal(out[0, ::4].float(), numbers)
    scores = lse[:32].view(32, 2, 4).transpose(0, 1).flatten(1) / backend.spec.scale
    torch.testing.assert_close(scores, numbers, atol=1e-5, rtol=1e-5)
