"""Caches, masks and biases on inputs whose results can be worked out without any attention."""

import math
from statistics import mean

import pytest
import torch

import accel
from tests.backends.helpers import assert_rows, cached_batch, caller, each_layout, inputs_for, ramp
from tests.support import assert_same

KNOWS_THE_VALUES = True
FP8 = torch.float8_e4m3fn
each_planned_layout = pytest.mark.parametrize("layout", ["packed", "paged"])
each_kv_dtype = pytest.mark.parametrize("kv_dtype", [FP8, torch.int8], ids=str)


def assert_sees(out, keys_by_row):
    assert_rows(out, [mean(keys or [0]) for keys in keys_by_row])


def per_query(backend, rows, dtype):
    tensor = torch.tensor(rows, dtype=dtype, device=backend.device)
    return tensor[None] if backend.spec.layout == "dense" else tensor


@pytest.mark.parametrize(
    ("kv_dtype", "stored"),
    [
        (FP8, [0.5, 1.5, 2.5, 16, 20, 448, -448, 448, -448]),
        (torch.int8, [0, 2, 2, 17, 19, 127, -128, 127, -128]),
    ],
    ids=str,
)
def test_a_write_divides_rounds_to_even_and_saturates(make, kv_dtype, stored):
    backend = make("paged", kv_dtype=kv_dtype)
    q, k, v, _ = inputs_for(backend, [9], [9])
    values = torch.tensor([0.5, 1.5, 2.5, 17, 19, 480, -1e4, math.inf, -math.inf]).view(-1, 1, 1)
    key_scale = torch.tensor([0.25, 2], device=backend.device)
    cache = backend.new_cache(2, key_scale=key_scale, value_scale=key_scale.new_tensor(4))
    k.copy_(values * key_scale.cpu().view(-1, 1)), v.copy_(values * 4)
    batch = accel.Batch(query_lens=[9], kv_lens=[9], block_tables=[[1]])
    assert backend.plan(batch).run(q, k, v, cache).isfinite().all()
    cache.write(k, v, range(9))
    for store in (cache.key, cache.value):
        assert store.dtype is kv_dtype
        for block in store.float():
            assert_rows(block[:9], stored)


@each_kv_dtype
def test_a_step_reads_its_own_values_as_stored_and_the_scale_at_each_run(make, kv_dtype):
    backend = make("paged", kv_dtype=kv_dtype)
    q, k, v, _ = inputs_for(backend, [1], [1])
    scale = torch.tensor([0.5], device=backend.device)
    cache = backend.new_cache(1, value_scale=scale)
    plan = backend.plan(accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[0]]))
    assert_rows(plan.run(q, k, v.fill_(5.125), cache), [5])  # 10.25 is stored as 10
    scale.fill_(3)
    assert_rows(plan.run(q, None, None, cache), [30])


@each_kv_dtype
def test_each_heads_key_scale_reaches_its_scores(make, kv_dtype):
    backend = make("paged", kv_dtype=kv_dtype, scale=1.0, return_lse=True)
    cache = backend.new_cache(1, key_scale=torch.tensor([0.5, 2], device=backend.device))
    cache.key[0, 0, :, 0] = 3
    q = inputs_for(backend, [1], [0])[0].fill_(1)
    plan = backend.plan(accel.Batch(query_lens=[1], kv_lens=[1], block_tables=[[0]]))
    _, lse = plan.run(q, None, None, cache)
    assert lse[0].tolist() == pytest.approx([1.5] * 4 + [6] * 4, rel=1e-5)


@each_layout
@pytest.mark.parametrize(("size", "value_size"), [(576, 512), (512, 512)])
def test_a_latent_value_is_the_start_of_its_key(make, layout, size, value_size):
    backend = make(layout, latent=True, num_kv_heads=1, head_size=size, value_head_size=value_size)
    q, k, _, _ = inputs_for(backend, [1], [1])
    out = caller(backend, [1], [1])(q, k, None)
    assert_same(out, k[..., :value_size].expand_as(out))


@pytest.mark.parametrize(("kv_dtype", "token_bytes"), [(None, 1152), (FP8, 576)], ids=str)
def test_a_latent_cache_has_one_store(make, kv_dtype, token_bytes):
    sizes = {"num_kv_heads": 1, "head_size": 576, "value_head_size": 512}
    cache = make("paged", latent=True, dtype=torch.bfloat16, kv_dtype=kv_dtype, **sizes).new_cache(
        3
    )
    assert cache.value is None and cache.key.nbytes == 3 * cache.block_size * token_bytes


@each_layout
def test_only_the_picked_keys_are_seen_and_only_if_the_other_rules_allow(make, layout):
    backend = make(layout, has_key_indices=True, window=30)
    picks = [[20, 8, 36, -1], [37, 38, 7, 8], [-1, 40, 2**31 - 1, -(2**31)], [39, -7, 10, 11]]
    run, inputs = caller(backend, [4], [40]), ramp(backend, 4, 40)
    out = run(*inputs, key_indices=per_query(backend, picks, torch.int32))
    assert_sees(out, [[20, 8, 36], [37, 8], [], [39, 10, 11]])
    assert_sees(run(*inputs), [range(p - 29, p + 1) for p in range(36, 40)])
    assert not run(*inputs, key_indices=per_query(backend, [[]] * 4, torch.int32)).any()


@each_planned_layout
@pytest.mark.parametrize("keys", [20, 4, 2])
def test_a_draft_sees_the_prefix_its_ancestors_and_itself(make, layout, keys):
    backend = make(layout, has_mask=True)
    # The first row's ones past its own column are hidden by causality, or lie past the queries.
    tree = [[1, 1, 1, 1, 1], [1, 1, 0, 0, 1], [1, 0, 1, 0, 0], [1, 0, 1, 1, 1]]
    run = caller(backend, [4], [keys])
    out = run(*ramp(backend, 4, keys), mask=per_query(backend, tree, torch.bool))
    first = keys - 4
    drafts = (
        [first + c for c in row if first + c >= 0] for row in ([0], [0, 1], [0, 2], [0, 2, 3])
    )
    assert_sees(out, [[*range(first), *own] for own in drafts])


@each_planned_layout
@pytest.mark.parametrize(
    ("fields", "firsts"),
    [
        ({}, [0] * 6),
        ({"window": 2}, [2, 2, 2, 8, 9, 10]),
        ({"window": 2, "window_in_spans": True}, [5, 6, 7, 8, 9, 10]),
        ({"chunk": 4}, [2, 2, 2, 8, 8, 8]),
        ({"chunk": 4, "window": 6, "window_in_spans": True}, [2, 2, 3, 8, 8, 8]),
    ],
    ids=str,
)
def test_a_query_sees_its_whole_span(make, layout, fields, firsts):
    backend, cache = make(layout, has_spans=True, **fields), None
    step = {"spans": [[(10, 15), (2, 9), (0, 0)]]}  # the queries stand at 6 to 11
    batch = accel.Batch(query_lens=[6], kv_lens=[12], **step)
    if layout == "paged":
        batch, cache = cached_batch(backend, [6], [12], new_kv_lens=[12], **step)
    out = backend.plan(batch).run(*ramp(backend, 6, 12), cache)
    assert_sees(out, list(map(range, firsts, [9, 9, 9, 10, 12, 12])))


@each_layout
@pytest.mark.parametrize(
    ("chunk", "firsts"), [(8, [8, 8, 16, 16]), (1, range(14, 18)), (2**70, [0] * 4)]
)
def test_a_query_sees_its_own_chunk(make, layout, chunk, firsts):
    backend = make(layout, chunk=chunk)
    out = caller(backend, [4], [18])(*ramp(backend, 4, 18))
    assert_sees(out, list(map(range, firsts, range(15, 19))))


def test_blocks_before_the_chunk_may_be_gone_unless_a_span_reaches_them(make):
    size = make("paged", chunk=1).block_size
    backend = make("paged", chunk=2 * size, has_spans=True, block_size=size)
    step = {"query_lens": [1], "kv_lens": [2 * size + 3], "block_tables": [[-1, -1, 0]]}
    plan, cache = backend.plan(accel.Batch(new_kv_lens=[3], **step)), backend.new_cache(1)
    assert_sees(plan.run(*ramp(backend, 1, 3), cache), [range(3)])
    with pytest.raises(accel.InvalidInputError, match=r"block_tables\[0\]\[1\] is -1"):
        backend.plan(accel.Batch(spans=[[(2 * size - 1, 2 * size + 3)]], **step))


@each_layout
@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
def test_alibi_weighs_keys_by_distance_after_the_cap(make, layout, attn_type):
    backend = make(layout, attn_type, has_alibi=True, softcap=0.25, return_lse=True)
    slopes = torch.arange(backend.spec.num_heads, device=backend.device) / 4
    out, lse = caller(backend, [2], [5])(*ramp(backend, 2, 5), alibi_slopes=slopes)
    for row, p in enumerate((3, 4)):
        keys = range(p + 1 if attn_type == "decoder" else 5)
        for head, slope in enumerate(slopes.tolist()):
            weights = [math.exp(-slope * abs(p - j)) for j in keys]
            assert lse[row, head].item() == pytest.approx(math.log(sum(weights)), abs=1e-3)
            wanted = sum(j * weight for j, weight in enumerate(weights)) / sum(weights)
            assert_same(out[row, head], torch.full_like(out[row, head], wanted))


@pytest.mark.parametrize("size", [64, 128])
def test_only_the_marked_blocks_are_seen(make, size):
    backend, queries, keys = make("dense", "encoder", sparse_block=size), 2 * size + 1, 2 * size + 6
    blocks = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 0, 1]], device=backend.device).bool()
    out = caller(backend, [queries], [keys])(*ramp(backend, queries, keys), block_mask=blocks)
    last = [*range(size), *range(2 * size, keys)]
    assert_sees(out, [range(size)] * size + [[]] * size + [last])
