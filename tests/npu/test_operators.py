"""Which of the vendor's operators a step calls, with what, and at what cost."""

import math

import pytest
import torch

import accel
from accel_npu import masks, standin
from accel_npu.backends import atb
from accel_npu.backends.fia import eager
from accel_npu.backends.fusion import dense
from tests.backends.helpers import assert_rows, cached_batch, caller, expected_for, inputs_for, ramp
from tests.npu.machines import backend_on, each_release
from tests.support import assert_same, check_dense, check_packed, check_paged, reference_for

FIA = "npu_fused_infer_attention_score"
SMALL = {"num_heads": 2, "num_kv_heads": 1}
STEPS = {
    "fresh": ([5, 130], [5, 130]),
    "cache hit": ([5, 130], [133, 386]),
    "mixed": ([1, 70, 1, 9], [300, 201, 1, 9]),
    "decode": ([1, 1, 1], [512, 513, 600]),
}
CAPACITY = accel.Capacity(sequences=4, tokens=160, max_query_len=130, max_kv_len=600)


def usage_of(backend, query_lens, kv_lens, capacity=None):
    """Of `plan.run` alone."""
    batch, cache = cached_batch(backend, query_lens, kv_lens)
    q, k, v, _ = inputs_for(backend, query_lens, query_lens)
    plan = backend.plan(batch, capacity)
    with standin.watch(cache.key, cache.value) as usage:
        plan.run(q, k, v, cache)
    return usage


def names(usage):
    return [call.name for call in usage.operators]


@pytest.mark.parametrize("lengths", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("capacity", [None, CAPACITY], ids=["exact", "capacity"])
@pytest.mark.parametrize(
    ("cann", "write"),
    [("8.3.RC1", "_npu_reshape_and_cache"), ("9.0.0", "npu_scatter_pa_kv_cache")],
)
def test_a_step_is_one_write_and_one_fia_call_and_no_copy(simulate, cann, write, capacity, lengths):
    usage = usage_of(backend_on(simulate(cann), None), *lengths, capacity)
    assert names(usage) == [write, FIA]
    assert (usage.host_reads, usage.cache_copies) == (0, 0)


@pytest.mark.parametrize(
    ("step", "operator"),
    [
        ("fresh", "_npu_flash_attention"),
        ("cache hit", "_npu_flash_attention_qlens"),
        ("mixed", "_npu_paged_attention_splitfuse"),
        ("decode", "_npu_paged_attention"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_old_cann_has_an_operator_for_each_step(simulate, step, operator, dtype):
    backend = backend_on(simulate("8.2.RC1"), None, dtype=dtype)
    usage = usage_of(backend, *STEPS[step])
    assert names(usage) == ["_npu_reshape_and_cache", operator]
    assert (usage.host_reads, usage.cache_copies) == (0, 0)
    check_paged(backend, *STEPS[step])


def test_a_cache_hit_passes_cumulative_queries_and_whole_contexts(simulate):
    usage = usage_of(backend_on(simulate(), None), [5, 130, 1], [133, 400, 77])
    _, key, _ = usage.operators[-1].args
    options = usage.operators[-1].kwargs
    assert options["actual_seq_lengths"] == [5, 135, 136]
    assert options["actual_seq_lengths_kv"] == [133, 400, 77]
    assert (options["input_layout"], options["sparse_mode"]) == ("TND", 3)
    assert key.shape[1:] == (options["block_size"], 2 * 64) == (128, 128)


@each_release
@pytest.mark.parametrize("keys", [512, 513, 600, 2047, 2048, 2049, 10_000])
def test_the_template_is_no_limit(npu, keys):
    backend = backend_on(npu, None, num_heads=1, num_kv_heads=1)
    whole = [keys] if keys < 3000 and npu.get_device_version() != "8.3.RC1" else []
    for queries in (1, 130, keys % 128 + 128, *whole):
        q, k, v, _ = inputs_for(backend, [queries], [keys])
        expected = caller(reference_for(backend), [queries], [keys])(q, k, v)
        assert_same(caller(backend, [queries], [keys])(q, k, v), expected)
    # The newest keys outweigh all others, so one that is seen too soon or missed shows.
    q, k, v = ramp(backend, 4, keys)
    q[..., 0], k[:, :, 0], v[-5:] = 64, 0, torch.arange(5).view(-1, 1, 1)
    k[-5:, :, 0] = torch.arange(4, 24, 4).view(-1, 1)
    assert_rows(caller(backend, [4], [keys])(q, k, v), [1, 2, 3, 4])


def test_templates_are_built_once_never_changed_and_never_mixed_up(simulate):
    platform, used = simulate(), {}
    for name in ("ASCEND_FIA", "ASCEND_ATB", "ASCEND_FUSION") * 2:
        for dtype in (torch.bfloat16, torch.float16):
            backend = backend_on(platform, name, dtype=dtype, **SMALL)
            options = usage_of(backend, [20], [148]).operators[-1].kwargs
            mask = options.get("atten_mask", options.get("mask"))
            assert used.setdefault((name, dtype), mask) is mask
    for (name, dtype), mask in used.items():
        size, kind, hidden = {
            "ASCEND_FIA": (2048, torch.int8, 1),
            "ASCEND_FUSION": (2048, torch.bool, True),
            "ASCEND_ATB": (128, dtype, 1 if dtype is torch.bfloat16 else -math.inf),
        }[name]
        assert mask.dtype is kind
        assert torch.equal(mask, torch.full((size, size), hidden, dtype=kind).triu(1))
    assert masks.TEMPLATE_SIZE == 2048


@pytest.mark.parametrize("window", [1, 2, 128, 129, 2049, 2**40])
@pytest.mark.parametrize("name", ["ASCEND_FIA", "ASCEND_FUSION"])
def test_windows(npu, name, window):
    backend = backend_on(npu, name, window=window, **SMALL)
    check_paged(backend, [1, 40, 9], [2300, 300, 4])
    check_packed(backend_on(npu, name, "packed", window=window, **SMALL), [1, 9], [300, 4])


@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks(npu, layout, dtype):
    backend = backend_on(npu, "ASCEND_FIA", layout, has_sinks=True)
    q, k, v, _ = inputs_for(backend, [7, 7], [5, 5])
    sinks = torch.tensor([0, 1, -2, 3], dtype=dtype, device=backend.device)
    actual, expected = (
        caller(each, [7, 7], [5, 5])(q, k, v, sinks=sinks)
        for each in (backend, reference_for(backend))
    )
    assert_same(actual, expected)


def test_bfloat16_sinks_go_to_v2_and_others_are_not_rounded(simulate):
    backend = backend_on(simulate(), None, "packed", has_sinks=True, scale=1)
    q, k, v = (x.zero_() for x in inputs_for(backend, [1], [1])[:3])
    q[..., 0], k[..., 0], v[:] = 16, 16, 1
    sinks = torch.full((4,), 256 + math.log(1.5))  # bfloat16 rounds it to the score, 256
    for given, operator, share in ((sinks.bfloat16(), f"{FIA}_v2", 0.5), (sinks, FIA, 0.4)):
        with standin.watch() as usage:
            out = caller(backend, [1], [1])(q, k, v, sinks=given)
        assert names(usage) == [operator]
        assert_rows(out, [share])


@each_release
def test_a_nan_cache_gives_what_a_zeroed_one_gives(npu):
    backend = backend_on(npu, None)
    clean, dirty = backend.new_cache(4), backend.new_cache(4)
    dirty.key.fill_(math.nan), dirty.value.fill_(math.nan)
    for query_lens, kv_lens in (([5, 130], [5, 130]), ([1, 1], [6, 131]), ([3, 1], [9, 132])):
        batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=[[2], [3, 1]])
        inputs = inputs_for(backend, query_lens, query_lens)[:3]
        for plan in (backend.plan(batch), backend.plan(batch, CAPACITY)):
            assert torch.equal(plan.run(*inputs, dirty), plan.run(*inputs, clean))


@pytest.mark.parametrize("block_size", [128, 256])
@pytest.mark.parametrize("capacity", [None, CAPACITY], ids=["exact", "capacity"])
def test_blocks_behind_the_window_may_be_freed(npu, block_size, capacity):
    backend = backend_on(npu, "ASCEND_FIA", window=70, block_size=block_size)
    freed = 384 // block_size
    tables = [[-1] * freed + list(range(1, 1 + math.ceil(600 / block_size) - freed))]
    batch = accel.Batch(query_lens=[20], kv_lens=[600], block_tables=tables)
    cache = backend.new_cache(4)
    cache.key.normal_()[0], cache.value.normal_()[0] = math.nan, math.nan
    q, k, v, _ = inputs_for(backend, [20], [20])
    actual = backend.plan(batch, capacity).run(q, k, v, cache)
    assert_same(actual, reference_for(backend).plan(batch).run(q, None, None, cache))


@each_release
def test_new_rows_may_be_views_of_the_cache(npu):
    backend = backend_on(npu, None)
    batch, cache = cached_batch(backend, [9], [9])
    block = batch.block_tables[0][0]
    q, k, v = inputs_for(backend, [9], [])[0], cache.value[block, 3:12], cache.key[block, 3:12]
    expected = expected_for(backend, batch, q, k, v, cache)
    assert_same(backend.plan(batch).run(q, k, v, cache), expected)


@pytest.mark.parametrize("name", ["ASCEND_FIA", "ASCEND_ATB"])
def test_a_strided_cache_is_refused_by_name_and_left_as_it_was(npu, name):
    backend = backend_on(npu, name)
    store = torch.zeros(2, 2, 128, 2, 64, dtype=torch.bfloat16, device=backend.device)
    plan = backend.plan(accel.Batch(query_lens=[3], kv_lens=[3], block_tables=[[1]]))
    with pytest.raises(accel.UnsupportedError, match=f"{name}.*contiguous"):
        plan.run(*inputs_for(backend, [3], [3])[:3], accel.KVCache(*store.unbind(1)))
    assert not store.any()


@pytest.mark.parametrize(
    ("name", "count"), [("ASCEND_FIA", 4097), ("ASCEND_ATB", 1025), ("ASCEND_FUSION", 1025)]
)
def test_more_sequences_than_one_call_takes(npu, name, count):
    backend = backend_on(npu, name, "packed", num_heads=1, num_kv_heads=1)
    q, k, v, _ = inputs_for(backend, [count], [count])
    # With one key each, every output is its own value.
    assert_same(caller(backend, [1] * count, [1] * count)(q, k, v), v)


@pytest.mark.parametrize("limit", [("MAX_SEQUENCES", 2), ("MAX_TOKENS", 50)], ids=str)
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_a_step_past_a_limit_is_several_calls(simulate, monkeypatch, layout, limit):
    monkeypatch.setattr(eager, *limit)
    backend = backend_on(simulate(), "ASCEND_FIA", layout, return_lse=True)
    check = check_paged if layout == "paged" else check_packed
    with standin.watch() as usage:
        check(backend, [30, 0, 25, 9, 1, 40], [30, 7, 25, 4, 0, 50])
    assert names(usage).count(FIA) == (2 if "SEQUENCES" in limit[0] else 3)


def test_large_masks_are_made_a_piece_at_a_time(simulate, monkeypatch):
    platform, most = simulate("8.2.RC1"), 20_000
    monkeypatch.setattr(atb, "MAX_MASK_ELEMENTS", most)
    monkeypatch.setattr(dense, "MAX_MASK_ELEMENTS", most)
    keys = torch.rand(2, 1, 1, 300) < 0.7
    with standin.watch() as usage:
        check_paged(backend_on(platform, None), [150, 1, 40], [301, 77, 45])
        encoder = backend_on(platform, None, "dense", "encoder", has_mask=True, return_lse=True)
        check_dense(encoder, 2, 70, 300, keys)
        check_dense(encoder, 2, 70, 300, torch.randn(keys.shape))
    given = [x for call in usage.operators for name, x in call.kwargs.items() if "mask" in name]
    assert len(given) > 6 and max(mask.numel() for mask in given) <= most


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_packed_encoder_is_one_fusion_call(simulate, dtype):
    backend = backend_on(
        simulate(), None, "packed", "encoder", head_size=32, dtype=dtype, return_lse=True
    )
    lengths = [7, 0, 40, 3], [7, 0, 40, 3]
    run, inputs = caller(backend, *lengths), inputs_for(backend, *lengths)[:3]
    with standin.watch() as usage:
        result = run(*inputs)
    assert names(usage) == ["npu_fusion_attention"] and not usage.host_reads
    assert_same(result, caller(reference_for(backend), *lengths)(*inputs))
