"""TRITON_ATTN's caches, masks and biases under Triton's interpreter."""

import math
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

import accel
from accel.attn.quantize import quantize
from tests.backends import test_feature_values as values
from tests.backends import test_features as features
from tests.backends.helpers import cached_batch
from tests.kernels.interpreter import LAUNCHED, interpreted, stop_child  # noqa: F401
from tests.kernels.test_triton_logic import make
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    random_inputs,
    reference_for,
)

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")

FP8 = torch.float8_e4m3fn
ONE_HEAD = {"num_heads": 1, "num_kv_heads": 1}


def small(layout, attn_type="decoder", **fields):
    return make(layout, attn_type, **{"num_heads": 2, "return_lse": False} | fields)


@pytest.mark.parametrize("name", ["latent_top_k_fp8", "together"])
@interpreted
def test_a_plan_on_the_device(name):
    features.test_a_plan_on_the_device(small, {"num_kv_heads": 1} | features.PAGED[name])


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
@interpreted
def test_known_values(layout):
    values.test_only_the_picked_keys_are_seen_and_only_if_the_other_rules_allow(small, layout)
    values.test_a_query_sees_its_own_chunk(small, layout, 8, [8, 8, 16, 16])
    values.test_alibi_weighs_keys_by_distance_after_the_cap(small, layout, "encoder")
    if layout != "dense":
        values.test_a_draft_sees_the_prefix_its_ancestors_and_itself(small, layout, 2)


@pytest.mark.parametrize("kv_dtype", [FP8, torch.int8], ids=str)
@interpreted
def test_every_float16_is_quantised_as_torch_does(kv_dtype):
    backend = small("paged", kv_dtype=kv_dtype, head_size=512, block_size=64)
    k = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(64, 2, 512)
    scale = torch.tensor([0.37, 0, 2])[::2]
    cache = backend.new_cache(1, key_scale=scale)
    batch = accel.Batch(query_lens=[0], kv_lens=[64], new_kv_lens=[64], block_tables=[[0]])
    backend.plan(batch).run(k[:0], k, k, cache)
    assert LAUNCHED == ["write_cache"]
    for store, own in ((cache.key, scale), (cache.value, torch.ones(()))):
        wanted = quantize(k, own, kv_dtype).float()
        torch.testing.assert_close(store[0].float(), wanted, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("converts", [False, True])
@interpreted
def test_every_fp8_is_read_exactly_on_a_chip_with_or_without_the_type(converts):
    from accel.kernels.triton import launcher

    backend = small("paged", kv_dtype=FP8, head_size=256, **ONE_HEAD)
    cache, codes = backend.new_cache(1), torch.arange(-128, 128).char().view(FP8)
    cache.value[0, 0, 0] = codes
    batch = accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[0]])
    with mock.patch.object(launcher, "converts_fp8", lambda _: converts):
        out = backend.plan(batch).run(torch.zeros(1, 1, 256).half(), None, None, cache)[0, 0]
    is_nan = codes.float().isnan()
    assert torch.equal(out[~is_nan], codes.half()[~is_nan])
    assert converts or out[is_nan].isnan().all()  # the interpreter's own type has no NaN


@pytest.mark.parametrize("size", [72, 192])
@interpreted
def test_a_head_in_two_parts(size):
    check_packed(small("packed", head_size=size, **ONE_HEAD), [70, 1], [200, 9])


@pytest.mark.parametrize("layout", ["dense", "paged"])
@interpreted
def test_key_indices_are_split_and_no_other_key_is_read(layout):
    backend = small(layout, has_key_indices=True, num_kv_heads=1, has_sinks=True)
    picks = torch.randperm(3000)[None, :700].int()
    picks[0, ::50] = torch.tensor([-(2**31), 2**31 - 1] * 7)
    is_other = ~torch.isin(torch.arange(3000), picks)
    q, k, v, sinks = random_inputs(backend, (1,), (3000,))
    results = []
    for each, filler in ((reference_for(backend), 0), (backend, math.nan)):
        v[is_other] = filler
        if layout == "dense":
            results += [each.run(q[None], k[None], v[None], sinks=sinks, key_indices=picks[None])]
        else:
            batch, cache = cached_batch(backend, [1], [3000])
            slots = torch.tensor(batch.block_tables[0])[:, None] * 16 + torch.arange(16)
            cache.write(k, v, slots.flatten()[:3000])
            results += [each.plan(batch).run(q, None, None, cache, sinks=sinks, key_indices=picks)]
    assert_same(results[1], results[0])
    assert "combine_dense" in LAUNCHED


@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
@interpreted
def test_trees_on_a_shared_prefix(attn_type):
    backend = small("paged", attn_type, has_mask=True, num_kv_heads=1)
    check_paged(backend, [4, 3, 4, 4, 2, 4, 4], [1284 + i for i in range(7)], shared_blocks=80)
    assert "combine_varlen" in LAUNCHED


@pytest.mark.parametrize(("size", "window"), [(64, None), (128, None), (64, 200)])
@interpreted
def test_blocks_that_a_block_mask_hides_are_never_read(size, window):
    backend = small("dense", sparse_block=size, window=window, num_kv_heads=1)
    blocks = torch.rand(2, -(-520 // size), -(-650 // size)) < 0.6
    blocks[..., 2] = False
    q, k, v, _ = random_inputs(backend, (1, 520), (1, 650))
    expected = reference_for(backend).run(q, k, v, block_mask=blocks)
    v[:, 2 * size : 3 * size] = math.nan
    assert_same(backend.run(q, k, v, block_mask=blocks), expected)


@interpreted
def test_what_the_spec_declares_may_be_left_out():
    declared = {"has_alibi": True, "has_key_indices": True, "has_mask": True, **ONE_HEAD}
    dense, packed = small("dense", sparse_block=64, **declared), small("packed", **declared)
    check_dense(dense, 1, 3, 70, torch.rand(70) < 0.7)
    q, k, v, _ = random_inputs(dense, (1, 20), (1, 200))
    expected = reference_for(dense).run(q, k, v)
    assert_same(dense.run(q, k, v), expected)
    plan = packed.plan(accel.Batch(query_lens=[20], kv_lens=[200]))
    assert_same(plan.run(q[0], k[0], v[0]), expected[0])
