"""What `ASCEND_FIA` serves beyond plain layers, and the operators that it does it with."""

import copy

import pytest
import torch

import accel
from accel.plugin import Feature, reshape_and_cache
from accel_npu import standin
from accel_npu.backends.fia import compressed, sparse
from tests.backends.helpers import cached_batch, inputs_for
from tests.backends.test_capacity import MIXED
from tests.npu.machines import LATENT, backend_on
from tests.npu.test_operators import FIA, names
from tests.support import (
    assert_same,
    assert_same_rows,
    check_dense,
    check_packed,
    check_paged,
    keywords_for,
    random_cache,
    reference_for,
)

INT8 = {"kv_dtype": torch.int8}
TOP_K = LATENT | {"has_key_indices": True}
# Decode, a draft, prefill on a prefix, queries before their first key, and no keys.
STEP = [1, 3, 40, 1, 9, 2], [300, 129, 290, 1, 4, 0]
LAYERS = {
    "head 256": {"head_size": 256, "has_sinks": True},
    "head 96": {"head_size": 96, "window": 70},
    "chunk": {"chunk": 128},
    "chunk and window": {"chunk": 256, "window": 70, "block_size": 256, "return_lse": True},
    "int8": INT8,
    "int8 in float16": INT8 | {"dtype": torch.float16, "has_sinks": True, "return_lse": True},
    "int8 cross": INT8 | {"attn_type": "encoder_decoder", "block_size": 256},
    "int8 window": INT8 | {"window": 70},
    "int8 chunk": INT8 | {"chunk": 128},
    "latent": LATENT,
    "latent with sinks": LATENT | {"has_sinks": True, "window": 70},
    "int8 latent": LATENT | INT8,
    "top-k": TOP_K,
    "top-k in a window": TOP_K | {"window": 200, "chunk": 256},
}
each_layer = pytest.mark.parametrize("fields", LAYERS.values(), ids=LAYERS)


@each_layer
@pytest.mark.parametrize(
    "capacity",
    [None, accel.Capacity(sequences=6, tokens=64, max_query_len=40, max_kv_len=300)],
    ids=["exact", "capacity"],
)
def test_a_mixed_step(npu, fields, capacity):
    check_paged(backend_on(npu, "ASCEND_FIA", **fields), *STEP, capacity=capacity)


@each_layer
def test_tables_on_the_device(npu, fields):
    """The plan's own tables, so that the stand-in too takes them for a device's."""
    backend = backend_on(npu, "ASCEND_FIA", **fields)
    batch, cache = cached_batch(backend, [1, 40], [300, 290], new_kv_lens=[0, 0])
    like = {"dtype": torch.int32, "device": backend.device}
    tables = torch.full((MIXED.sequences, 6), -1, **like)
    for row, blocks in zip(tables, batch.block_tables, strict=False):
        row[: len(blocks)] = torch.tensor(blocks, **like)
    plan = backend.plan_on_device(
        MIXED,
        query_start_loc=torch.tensor([0, 1, 41, 41, 41, 41], **like),
        kv_lens=torch.tensor([300, 290, 0, 0, 0], **like),
        block_tables=tables,
    )
    hint = accel.Batch(query_lens=[1, 40], kv_lens=[300, 290])
    plan.refresh(hint)
    q, _, _, sinks = inputs_for(backend, [41], [])
    given = keywords_for(backend, [1, 40], [300, 290], sinks)
    expected = reference_for(backend).plan(batch).run(q, None, None, cache, **given)
    assert_same(plan.run(q, None, None, cache, **given), expected)
    tables[0] = 2**24  # the stand-in would reject a read outside the cache
    plan.refresh(hint)
    result = plan.run(q, None, None, cache, **given)
    assert_same(*((x[0] if isinstance(x, tuple) else x)[1:] for x in (result, expected)))


@pytest.mark.parametrize("name", ["ASCEND_FIA", "ASCEND_FUSION"])
@pytest.mark.parametrize("chunk", [1, 50, 128])
def test_chunks_without_a_cache(npu, name, chunk):
    check_packed(backend_on(npu, name, "packed", chunk=chunk, window=30), *STEP)
    check_dense(backend_on(npu, name, "dense", chunk=chunk, return_lse=True), 2, 70, 160)


@pytest.mark.parametrize("fields", [INT8, LATENT, {"chunk": 100}], ids=["int8", "latent", "chunk"])
def test_what_fia_leaves_to_the_fusion_operator(npu, fields):
    check_paged(backend_on(npu, "ASCEND_FUSION", block_size=16, **fields), *STEP)


@pytest.mark.parametrize(
    ("fields", "operators"),
    [
        ({"head_size": 256}, ["npu_scatter_pa_kv_cache", FIA]),
        ({"chunk": 128}, ["npu_scatter_pa_kv_cache", FIA]),
        (INT8, ["npu_scatter_pa_kv_cache", FIA]),
        (LATENT, ["_npu_reshape_and_cache_siso", "_npu_paged_attention_mla"]),
    ],
    ids=["head 256", "chunk", "int8", "latent"],
)
def test_decode_reads_the_cache_in_place(simulate, fields, operators):
    backend = backend_on(simulate(), None, **fields)
    batch, cache = cached_batch(backend, [1, 1], [300, 40])
    plan, inputs = backend.plan(batch), inputs_for(backend, [2], [2])[:3]
    with standin.watch(*filter(torch.is_tensor, (cache.key, cache.value))) as usage:
        plan.run(*inputs, cache)
    assert (names(usage), usage.cache_copies, usage.host_waits) == (operators, 0, 0)


def test_without_nnal_latent_decode_runs_on_fia(simulate):
    with standin.watch() as usage:
        check_paged(backend_on(simulate(has_nnal=False), None, **LATENT), [1, 1], [300, 40])
    assert names(usage) == [FIA]


def test_top_k_copies_the_picked_keys_or_the_sequence_if_that_is_less(simulate):
    with standin.watch() as usage:
        check_paged(backend_on(simulate(), None, **TOP_K), [30, 1, 1], [200, 2000, 40])
    assert names(usage)[1:] == ["npu_sparse_flash_attention"] * 2
    assert [call.args[1].shape[:2] for call in usage.operators[1:]] == [(1, 256), (2, 24)]


def test_declared_key_indices_may_be_left_out(npu):
    backend = backend_on(npu, "ASCEND_FIA", **TOP_K)
    batch, cache = cached_batch(backend, [1, 9], [300, 40])
    q = inputs_for(backend, [10], [])[0]
    plans = backend.plan(batch), reference_for(backend).plan(batch)
    assert_same(*(plan.run(q, None, None, cache) for plan in plans))


@pytest.mark.parametrize(
    ("module", "fields"), [(compressed, INT8), (sparse, TOP_K)], ids=["int8", "top-k"]
)
def test_large_copies_are_made_a_part_at_a_time(simulate, monkeypatch, module, fields):
    monkeypatch.setattr(module, "GATHER_ELEMENTS", 50_000)
    with standin.watch() as usage:
        check_paged(backend_on(simulate(), None, **fields), [9, 9, 9], [300, 290, 280])
    keys = [call.args[1] for call in usage.operators if "attention" in call.name]
    assert len(keys) > 1 and max(map(torch.numel, keys)) < 70_000


def test_int8_scales_are_read_at_each_run(npu):
    """The key ties with the sink until its scale grows by one part in 256."""
    backend = backend_on(npu, "ASCEND_FIA", scale=1, has_sinks=True, dtype=torch.float16, **INT8)
    cache, batch = (
        backend.new_cache(1),
        accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[0]]),
    )
    cache.key[0, 0, :, 0], cache.value[0, 0] = 100, 1
    q = inputs_for(backend, [1], [])[0].zero_()
    q[..., 0] = 1
    plan, sinks = backend.plan(batch), torch.full((4,), 100.0, device=backend.device)
    for scale, share in ((1, 0.5), (1 + 2**-8, 0.5964)):
        cache.key_scale.fill_(scale)
        out = plan.run(q, None, None, cache, sinks=sinks)
        assert_same(out, torch.full_like(out, share))


def test_int8_keys_near_the_range_of_float16(npu):
    backend = backend_on(npu, "ASCEND_FIA", dtype=torch.float16, **INT8)
    batch, cache = cached_batch(backend, [1], [300])
    cache.key_scale.fill_(10_000 / 127)
    q = inputs_for(backend, [1], [])[0].sign() * 10_000
    assert backend.plan(batch).run(q, None, None, cache).isfinite().all()


@pytest.mark.parametrize("fields", [{}, INT8, LATENT], ids=["plain", "int8", "latent"])
def test_a_write_skips_device_slots_outside_the_cache(npu, fields):
    backend = backend_on(npu, None, **fields)
    cache = random_cache(backend, 2)
    twin, (_, k, v, _) = copy.deepcopy(cache), inputs_for(backend, [], [5])
    slots = torch.tensor([-7, 200, 256, 2**32 + 1, 3], device=backend.device)
    cache.store(k, v, slots)
    twin.store(k[[1, 4]], v if v is None else v[[1, 4]], slots[[1, 4]], reshape_and_cache, Feature)
    assert_same_rows(cache, twin, [[0, 1]], [256])


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_dtype": torch.float8_e4m3fn, "matmul_dtype": torch.float8_e4m3fn},
        INT8 | {"has_mask": True},
        TOP_K | {"has_alibi": True},
        {"has_spans": True, "chunk": 100},
    ],
    ids=["fp8", "int8 tree", "latent top-k with ALiBi", "spans in chunks"],
)
def test_the_fallback_serves_the_rest(npu, fields):
    check_paged(backend_on(npu, "TORCH_SDPA", **fields), *STEP)


def test_the_fallback_serves_block_masks(npu):
    check_dense(backend_on(npu, "TORCH_SDPA", "dense", sparse_block=64), 2, 70, 160)
