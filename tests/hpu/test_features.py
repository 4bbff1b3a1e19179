"""Which features run on the fused kernel, and what is particular to the card in each."""

import dataclasses

import pytest
import torch

import accel
from accel_hpu.backends import bias as biases
from accel_hpu.backends.attention import HpuAttention
from tests.backends.helpers import LAYOUTS, assert_rows, caller, inputs_for, ramp
from tests.hpu.support import spy_on_kernel, spy_on_operator
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    reference_for,
)

FP8 = torch.float8_e4m3fn
QUERIES, KEYS = [5, 40, 2, 17], [5, 171, 130, 17]
CHECKS = {"packed": check_packed, "paged": check_paged}
IN_THE_BIAS = {
    "tree": {"has_mask": True},
    "spans": {"has_spans": True, "window": 9},
    "window_in_spans": {"has_spans": True, "window": 9, "window_in_spans": True},
    "chunk": {"chunk": 24},
    "alibi": {"has_alibi": True},
    "latent": {"latent": True, "value_head_size": 48},
    "all": {"has_mask": True, "has_spans": True, "chunk": 24, "has_alibi": True, "latent": True},
}
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


@each_dtype
@pytest.mark.parametrize("layout", CHECKS)
@pytest.mark.parametrize("kind", IN_THE_BIAS.values(), ids=IN_THE_BIAS)
def test_merged_prompts_stay_one_call_of_the_kernel(make, layout, kind, dtype):
    backend = make(layout, dtype=dtype, **kind)
    calls = spy_on_kernel(backend)
    CHECKS[layout](backend, QUERIES, KEYS)
    assert [call[0].dtype for call in calls] == [dtype]


@pytest.mark.parametrize("kind", IN_THE_BIAS.values(), ids=IN_THE_BIAS)
def test_the_same_features_unmerged_and_in_decode(make, use_buckets, kind):
    use_buckets("([1, 4], 64, [0, 2])")
    backend = make("paged", has_sinks=True, return_lse=True, **kind)
    backend = backend.with_settings(merged_prefill=False)
    for lengths in ((QUERIES, KEYS), (QUERIES, QUERIES), ([1] * 4, KEYS)):
        check_paged(backend, *lengths)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("kind", [{"has_sinks": True}, {"return_lse": True, "window": 9}], ids=str)
def test_sinks_and_the_log_sum_exp_come_from_the_kernel(make, layout, kv_heads, kind):
    backend = make(layout, dtype=torch.bfloat16, num_kv_heads=kv_heads, **kind)
    calls = spy_on_operator()
    if layout == "dense":
        check_dense(backend, 2, 30, 30)
    else:
        CHECKS[layout](backend, QUERIES, KEYS)
    assert [call[0].dtype for call in calls] == [torch.bfloat16]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 20])
def test_alibi_far_from_every_key_keeps_its_precision(make, layout, queries):
    """The penalties lie near 100, where bfloat16 has steps of a half."""
    backend = make(layout, "encoder", dtype=torch.bfloat16, has_alibi=True, return_lse=True)
    q, k, v, _ = inputs_for(backend, [queries], [300])
    slopes = torch.tensor([-0.33, -0.4, 0.3, 0.01], device=backend.device)
    actual, expected = (
        caller(each, [queries], [300])(q, k, v, alibi_slopes=slopes)
        for each in (backend, reference_for(backend))
    )
    assert_same(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kind",
    [{"window": 50}, {"chunk": 70}, {"attn_type": "encoder", "window": 30}],
    ids=["window", "chunk", "two_sided"],
)
def test_a_narrow_window_skips_keys_in_tiles_of_one_shape(
    make, use_buckets, monkeypatch, layout, kind
):
    monkeypatch.setattr(biases, "WINDOW_TILE_ROWS", 128)
    use_buckets("(1, 1024, [0, 1])")
    backend = make(layout, head_size=8, **kind)
    calls = spy_on_kernel(backend)
    if layout == "dense":
        check_dense(backend, 1, 1024, 1100)
    else:
        CHECKS[layout](backend, [300, 5, 700], [340, 25, 733])
    [(queries, keys)] = {(call[0].shape[2], call[1].shape[2]) for call in calls}
    assert queries == 128 and keys <= 384


@pytest.mark.parametrize(("name", "most"), [("GAUDI2", 240), ("GAUDI3", 448)])
@pytest.mark.parametrize("queries", [1, 3])
def test_fp8_saturates_at_the_cards_own_limit(platform, name, most, queries):
    machine = dataclasses.replace(platform.get_machine(), device_name=name)
    if name == "GAUDI3" and platform.get_torch_device().type == "hpu":
        pytest.skip("plays a card that this one may not be")
    spec = make_spec("paged", kv_dtype=FP8)
    backend = HpuAttention(spec, platform.get_torch_device(), machine)
    scale = torch.tensor([0.5, 2.0], device=backend.device)
    cache = backend.new_cache(1, key_scale=scale, value_scale=scale.new_full((), 2.0))
    q, k, v = ramp(backend, queries, queries)
    plan = backend.plan(accel.Batch(query_lens=[queries], kv_lens=[queries], block_tables=[[0]]))
    assert_rows(plan.run(q, k.fill_(-1e4), v.fill_(1e4), cache), [2 * most] * queries)
    assert (cache.key[0, :queries].float() == -most).all()


@pytest.mark.parametrize("how", ["write", "TORCH_SDPA", "strided"])
def test_every_way_into_a_cache_keeps_to_gaudi_2s_range(without_card, platform, how):
    name = "TORCH_SDPA" if how == "TORCH_SDPA" else "HPU_ATTN"
    backend = platform.get_attn_backend(make_spec("paged", kv_dtype=FP8), name)
    cache = backend.new_cache(1)
    if how == "strided":
        cache = accel.KVCache(*torch.zeros(1, 128, 2, 128).to(FP8).chunk(2, -1))
    q, k, v = ramp(backend, 3, 3)
    v.copy_(torch.tensor([3.0, 250, -1e9]).view(3, 1, 1))
    if how == "write":
        cache.write(k, v, [0, 1, 2])
    else:
        backend.plan(accel.Batch(query_lens=[3], kv_lens=[3], block_tables=[[0]])).run(
            q, k, v, cache
        )
    assert cache.value[0, :4, 0, 0].tolist() == [3, 240, -240, 0]


@pytest.mark.parametrize(
    ("layout", "fields", "reason"),
    [
        ("paged", {"has_key_indices": True}, "key_indices"),
        ("dense", {"sparse_block": 64}, "sparse"),
    ],
)
def test_sparse_attention_goes_to_the_fallback_with_a_reason(platform, layout, fields, reason):
    spec = make_spec(layout, **fields)
    explanation = platform.explain(spec)
    [declined] = [each for each in explanation.candidates if each.name == "HPU_ATTN"]
    assert explanation.chosen == "TORCH_SDPA" and reason in declined.reasons[0]


@pytest.mark.parametrize("kv_dtype", [FP8, torch.int8], ids=str)
def test_the_fallback_serves_every_feature_at_once(platform, kv_dtype):
    fields = IN_THE_BIAS["all"] | {"has_key_indices": True, "matmul_dtype": FP8}
    backend = platform.get_attn_backend(make_spec("paged", kv_dtype=kv_dtype, **fields))
    assert backend.name == "TORCH_SDPA"
    check_paged(backend, [*QUERIES, 1], [*KEYS, 300])
    dense = make_spec("dense", sparse_block=64, chunk=50, has_alibi=True, has_key_indices=True)
    check_dense(platform.get_attn_backend(dense, "TORCH_SDPA"), 2, 70, 130)
