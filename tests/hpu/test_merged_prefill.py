"""Several prompts in one row, with all that the vendor's merging leaves out."""

import math

import pytest
import torch

import accel
from accel_hpu.backends import bias as biases
from tests.backends.helpers import assert_identical, cached_batch, copy_of, expected_for, inputs_for
from tests.hpu.support import part_of, spy_on_kernel
from tests.support import assert_same, check_dense, check_packed, check_paged, random_cache

QUERIES, KEYS = [5, 40, 2, 17], [5, 171, 130, 17]  # two prefixes end inside a block
KINDS = {
    "decoder": {},
    "window": {"window": 9},
    "encoder": {"attn_type": "encoder"},
    "two_sided_window": {"attn_type": "encoder", "window": 9},
    "cross": {"attn_type": "encoder_decoder"},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@each_kind
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_prompts_with_prefixes_share_one_call(make, kind, layout):
    backend = make(layout, **kind)
    calls = spy_on_kernel(backend)
    (check_packed if layout == "packed" else check_paged)(backend, QUERIES, KEYS)
    [(q, _, _, bias, _, is_causal, *rest)] = calls
    assert q.shape == (1, 4, 128, 64) and bias.shape[:3] == (1, 1, 128)
    assert not is_causal and len(rest) == 5


def test_the_bias_is_block_diagonal_and_made_once_a_step(make, use_buckets):
    use_buckets("(1, 7, 0)")
    backend = make("packed")
    calls, plan = spy_on_kernel(backend), backend.plan(accel.Batch(query_lens=[2, 3]))
    for _ in range(3):
        plan.run(*inputs_for(backend, [5], [5])[:3])
    bias = calls[0][3]
    seen = [row.nonzero().flatten().tolist() for row in bias[0, 0] == 0]
    assert seen == [[0], [0, 1], [2], [2, 3], [2, 3, 4]] + [list(range(7))] * 2
    assert bias.isfinite().all() and bias.device == backend.device
    assert [call[3].data_ptr() for call in calls] == [bias.data_ptr()] * 3


@each_kind
@pytest.mark.parametrize("other", [3.0, 1e20, 3e38, math.inf, math.nan])
@pytest.mark.parametrize("query_lens", [QUERIES, [1] * 4], ids=["prefill", "decode"])
def test_changing_one_sequence_never_changes_another(make, small_buckets, kind, other, query_lens):
    backend = make("paged", head_size=16, **kind)
    batch, cache = cached_batch(backend, query_lens, KEYS, new_kv_lens=query_lens)
    plan, inputs = backend.plan(batch), inputs_for(backend, query_lens, query_lens)[:3]
    before = plan.run(*inputs, copy_of(cache))
    owners = torch.arange(4).repeat_interleave(torch.tensor(query_lens)).to(backend.device)
    for changed in (0, 1):
        dirty, is_own = copy_of(cache), owners == changed
        for store in (dirty.key, dirty.value):
            store[batch.block_tables[changed]] = other
        after = plan.run(*(x.masked_fill(is_own[:, None, None], other) for x in inputs), dirty)
        assert_identical(after[~is_own], before[~is_own])
        assert (after[is_own] != before[is_own]).all()


def test_a_nan_reaches_just_the_rows_and_heads_that_see_it(make):
    backend = make("packed", window=3)
    q, k, v, _ = inputs_for(backend, [4, 8], [4, 8])
    v[6, 1, 0] = math.nan
    out = backend.plan(accel.Batch(query_lens=[4, 8])).run(q, k, v)
    spoilt = out.isnan().any(-1).nonzero().tolist()
    assert spoilt == [[row, head] for row in (6, 7, 8) for head in (2, 3)]


@pytest.mark.parametrize("window", [None, 20])
def test_chunks_of_several_prompts_equal_the_whole_prompts(make, merging, window):
    backend, lengths, tables = make("paged", window=window), [150, 61], [[2, 0], [1]]
    whole = [inputs_for(backend, [n], [n])[:3] for n in lengths]
    batch = accel.Batch(query_lens=lengths, kv_lens=lengths, block_tables=tables)
    joined = (torch.cat(x) for x in zip(*whole, strict=True))
    expected = expected_for(backend, batch, *joined, backend.new_cache(3)).split(lengths)
    cache, done = random_cache(backend, 3), [0, 0]
    for ends in ([50, 1], [129, 60], [150, 61]):
        rows = list(map(slice, done, ends))
        counts = [row.stop - row.start for row in rows]
        plan = backend.plan(accel.Batch(query_lens=counts, kv_lens=ends, block_tables=tables))
        chunks = (torch.cat([a[rows[0]], b[rows[1]]]) for a, b in zip(*whole, strict=True))
        wanted = torch.cat([each[row] for each, row in zip(expected, rows, strict=True)])
        assert_same(plan.run(*chunks, cache), wanted)
        done = ends


def test_a_plan_gives_its_bucket_and_each_last_token(make):
    backend = make("paged").with_settings(max_prompts=5)
    plan = backend.plan(cached_batch(backend, [100, 0, 30], [100, 7, 45])[0])
    assert plan.num_tokens == plan.num_kv_tokens == len(plan.positions) == len(plan.slots) == 256
    assert plan.last_token_indices.tolist() == [99, -1, 129, -1, -1]
    assert plan.positions[98:103].tolist() == [98, 99, 15, 16, 17]
    decode = backend.plan(cached_batch(backend, [1] * 3, [9, 200, 3])[0])
    assert decode.num_tokens == 4 and decode.last_token_indices.tolist() == [0, 1, 2, -1]


def test_pooling_needs_no_sampling_state(make):
    plan = make("packed", "encoder").plan(accel.Batch(query_lens=[7, 3]))
    assert plan.last_token_indices.tolist() == [6, 9] + [-1] * 14


def test_padding_may_hold_anything_and_yields_zeros(make, merging):
    backend = make("paged")
    batch, cache = cached_batch(backend, [20], [20])
    inputs = inputs_for(backend, [128], [128])[:3]
    expected = expected_for(backend, batch, *(x[:20] for x in inputs), cache)
    for x in inputs:
        x[20:] = math.nan
    out = backend.plan(batch).run(*inputs, cache)
    assert_same(out[:20], expected)
    assert not out[20:].any() and cache.key.isfinite().all()


def test_without_merging_a_prompt_runs_alone_on_the_kernels_causality(make):
    backend = make("packed").with_settings(merged_prefill=False)
    calls = spy_on_kernel(backend)
    assert sorted(backend.split(accel.Batch(query_lens=[5, 9, 130]))) == [[0], [1], [2]]
    check_packed(backend, [5, 9, 130], [5, 9, 130])
    assert [(call[3], call[5]) for call in calls] == [(None, True)] * 3


@each_kind
def test_without_merging_a_buckets_batch_gives_each_prompt_a_row(make, use_buckets, kind):
    use_buckets("([1, 4], 64, [0, 2])")
    backend = make("paged", **kind).with_settings(merged_prefill=False)
    calls = spy_on_kernel(backend)
    check_paged(backend, QUERIES[:3], KEYS[:3])
    check_paged(backend, [9, 64, 3, 30], [9, 64, 3, 30])
    assert [call[0].shape[::2] for call in calls] == [(4, 64)] * 2


def test_split_keeps_decodes_apart_and_obeys_the_most_prompts(make):
    backend = make("paged").with_settings(max_prompts=3)
    batch, _ = cached_batch(backend, [1, 9, 1, 9, 9, 9, 0], [50, 9, 300, 9, 9, 9, 4])
    decodes, *packs = backend.split(batch)
    assert decodes == [0, 2] and sorted(map(len, packs)) == [2, 3]
    assert sorted(i for pack in packs for i in pack) == [1, 3, 4, 5, 6]
    assert backend.split(accel.Batch(query_lens=[])) == []


def test_split_does_not_make_a_long_row_pay_for_a_long_prefix(make):
    lengths = {"query_lens": [4000, 20], "kv_lens": [4000, 8000]}
    assert sorted(make("packed").split(accel.Batch(**lengths))) == [[0], [1]]
    assert make("packed").split(accel.Batch(query_lens=[4000, 20])) == [[0, 1]]


@pytest.mark.parametrize(
    ("lengths", "tables", "groups"),
    [
        (([1, 40, 16], [49, 48, 16]), [[0, 1, 2, 3], [0, 1, 2], [4]], [[1], [2], [0]]),
        (([10, 10], [10, 20]), [[0], [0, 1]], [[0, 1]]),  # two chunks of one prompt
    ],
)
def test_split_runs_a_blocks_writer_before_its_readers(make, lengths, tables, groups):
    backend = make("paged", block_size=16).with_settings(merged_prefill=False)
    batch = accel.Batch(query_lens=lengths[0], kv_lens=lengths[1], block_tables=tables)
    cache, inputs = random_cache(backend, 5), inputs_for(backend, lengths[0], lengths[0])[:3]
    expected = expected_for(backend, batch, *inputs, cache).split(lengths[0])
    assert backend.split(batch) == groups
    for group in groups:
        own = (torch.cat([x.split(lengths[0])[i] for i in group]) for x in inputs)
        out = backend.plan(part_of(batch, group)).run(*own, cache)
        assert_same(out, torch.cat([expected[i] for i in group]))


def test_input_past_every_bucket_runs_and_is_announced_once(make, caplog):
    backend = make("paged").with_settings(max_tokens=128, max_model_len=128)
    for _ in range(2):
        check_paged(backend, [200], [500])
    assert [record.args for record in caplog.records] == [((1, 384, 64),)]


def test_a_large_bias_is_cut_into_tiles(make, monkeypatch):
    monkeypatch.setattr(biases, "TILE_BYTES", 50_000)
    paged, dense = make("paged", window=150), make("dense", has_mask=True)
    calls = [spy_on_kernel(backend) for backend in (paged, dense)]
    check_paged(paged, QUERIES, KEYS)
    check_dense(dense, 2, 70, 200, torch.randn(2, 4, 70, 200, device=dense.device))
    for each in calls:
        assert len(each) > 1 and max(call[3].nbytes for call in each) <= 50_000


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_8192_queries_over_131072_keys_stay_under_the_plane_limit(on_meta, layout):
    backend = on_meta(layout, dtype=torch.bfloat16)
    calls = backend.calls
    q, k, v, _ = inputs_for(backend, [8192], [131_072])
    if layout == "dense":
        backend.run(q[None], k[None], v[None])
    else:
        backend.plan(accel.Batch(query_lens=[8192], kv_lens=[131_072])).run(q, k, v)
    assert sum(call[0].shape[2] for call in calls) == 8192
    assert max(call[3].nbytes for call in calls) < 2**31


def test_autocast_changes_nothing(make):
    with torch.autocast(make("paged").device.type, torch.bfloat16):
        check_paged(make("paged"), [1, 1], [200, 5])
        check_paged(make("paged"), QUERIES, KEYS)
        check_dense(make("dense"), 1, 9, 30)
