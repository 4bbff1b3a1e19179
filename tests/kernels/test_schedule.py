"""Whatever the batch, the host's schedulers show each query each of its keys exactly once."""

import random
from itertools import product

import numpy as np
import pytest
import torch

import accel
from accel.attn.metadata import AttentionMetadata
from accel.kernels import CtaGroups, Geometry, HostWorkList
from accel.kernels.schedule import tiles as fields
from accel.kernels.schedule.split_kv import count_splits
from tests.kernels.coverage import (
    CARDS,
    LLAMA,
    RUNTIME,
    check_coverage,
    padded_tables,
    random_geometry,
    random_step,
)
from tests.support import make_spec

H100, _ = CARDS["h100"]


def metadata_of(spec, query_lens, kv_lens, tables, room=None, slack=None, spans=None):
    """With `slack`, the host knows only bounds that are so much above the lengths."""
    batch = accel.Batch(
        query_lens=query_lens,
        kv_lens=[n + (slack or 0) for n in kv_lens],
        device_kv_lens=None if slack is None else torch.tensor(kv_lens, dtype=torch.int32),
        block_tables=tables,
        new_kv_lens=[0] * len(kv_lens),
        spans=spans,
    )
    where = {"block_size": spec.block_size, "device": RUNTIME.device, "device_is_host": False}
    return AttentionMetadata(spec, batch, capacity=room, **where)


def checked(
    spec, query_lens, kv_lens, geometry, groups=None, shared=(), room=None, slack=None, spans=None
):
    tables = padded_tables([n + (slack or 0) for n in kv_lens], spec.block_size, shared)
    metadata = metadata_of(spec, query_lens, kv_lens, tables, room, slack, spans)
    work = HostWorkList(RUNTIME, metadata, geometry, groups, decode_queries=4)
    table = work.buffer[work.block_table_at :].numpy()
    check_coverage(work, spec, query_lens, kv_lens, tables, table, groups, spans)
    return work


def llama(block_size=16, **fields):
    return make_spec("paged", block_size=block_size, **LLAMA | fields)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("slack", [None, 3], ids=["host_lengths", "device_lengths"])
@pytest.mark.parametrize("has_capacity", [False, True], ids=["exact", "capacity"])
def test_a_dense_sweep(card, slack, has_capacity):
    """Every count of work tiles from one to several waves, however it comes about."""
    (geometry, groups), spec = CARDS[card], llama(block_size=512)
    step = geometry.tile_tokens
    batches = [*product(range(1, 67), (1, 8)), *product((1,), range(step, 60 * step, step))]
    batches += product((2, 3, 5, 256), (2, 17, 100))
    for (count, queries), keys in product(batches, (700, 4096, 8192)):
        if count * queries > 4096:
            continue
        room = accel.Capacity(
            sequences=count, tokens=count * queries + 1, max_query_len=queries, max_kv_len=9000
        )
        own_groups = groups if queries <= 4 else None
        room = room if has_capacity else None
        checked(spec, [queries] * count, [keys] * count, geometry, own_groups, (), room, slack)


@pytest.mark.parametrize("seed", range(10))
def test_random_steps(seed):
    rng = random.Random(seed)
    for _ in range(80):
        most = rng.choice([1, 4, 100])
        layer, query_lens, kv_lens, spans, shared = random_step(rng, most)
        spec = make_spec("paged", block_size=16, **layer)
        geometry = random_geometry(rng)
        groups = CtaGroups(rng.choice([32, 256]), rng.choice([1, 3, 132]))
        tokens = sum(query_lens) + rng.randint(1, 20)
        room = accel.Capacity(sequences=41, tokens=tokens, max_query_len=most, max_kv_len=13000)
        options = (
            rng.choice([None, groups]) if most <= 4 else None,
            shared,
            rng.choice([None, room]),
        )
        checked(
            spec, query_lens, kv_lens, geometry, *options, rng.choice([None, None, 0, 40]), spans
        )


@pytest.mark.parametrize("seed", range(4))
def test_random_mixed_steps(seed):
    rng, on_both = random.Random(seed), 0
    for _ in range(80):
        layer, query_lens, kv_lens, spans, shared = random_step(rng, 100)
        spec = make_spec("paged", block_size=16, kv_dtype=torch.int8, **layer)
        geometry = random_geometry(rng)._replace(decode_cost=0.4)
        groups = CtaGroups(rng.choice([32, 256]), rng.choice([1, 3, 132]))
        work = checked(spec, query_lens, kv_lens, geometry, groups, shared, spans=spans)
        on_both += work.schedule.tile_ctas > 0
    assert on_both >= 10


@pytest.mark.parametrize("seed", range(30))
def test_a_decode_that_takes_earlier_splits_follows_its_own_lengths_and_tables(seed):
    rng = random.Random(seed)
    spec = make_spec("paged", rng.choice(["decoder", "encoder"]), block_size=16)
    geometry = Geometry(8, 32, rng.choice([3, 16, 132]))
    query_lens = [1] + [rng.choice([0, 1, 1, 4]) for _ in range(rng.randrange(5))]
    tiles = [rng.choice([0, 1, rng.randint(2, 30)]) for _ in query_lens]
    room = accel.Capacity(sequences=5, tokens=40, max_query_len=4, max_kv_len=1600)
    combines, shared = [], 37 * (seed % 3 == 0)  # blocks, which end inside a KV tile
    for _ in range(3):
        kv_lens = [max(32 * count - rng.randrange(12), 0) + 16 * shared for count in tiles]
        work = checked(spec, query_lens, kv_lens, geometry, None, [shared], [None, room][seed % 2])
        combines.append(work.schedule.combines)
    assert combines[1] is combines[2]


def test_a_shared_prefix_is_read_once_by_work_tiles():
    planned = checked(llama(), [1] * 16, [4096 + 20] * 16, H100, CtaGroups(128, 16), [256]).schedule
    assert (planned.tiles[fields.KEY_END] - planned.tiles[fields.KEY_BEGIN]).sum() == 4096 + 16 * 20
    assert not planned.range_tiles and not planned.cta_groups


@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "combined_tokens"),
    [
        ([512], [512], 0),
        ([512], [4096], 0),
        ([768], [4096], 0),
        ([128], [4096], 128),
        ([512, 1], [1024, 30000], 1),
    ],
)
def test_a_prefill_is_split_only_where_that_repays_its_partials(
    query_lens, kv_lens, combined_tokens
):
    assert len(checked(llama(), query_lens, kv_lens, H100).schedule.combines) == combined_tokens


@pytest.mark.parametrize(
    ("kv_tiles", "splits"),
    [([256], [16]), ([64] * 8, [2] * 8), ([8] * 256, None), ([2], None), ([128] * 15, None)],
)
def test_long_tiles_are_split_to_fill_the_chip(kv_tiles, splits):
    counted = count_splits(np.array(kv_tiles), heads=8, ctas=132)
    assert (counted if counted is None else counted.tolist()) == splits


def stream_k(kv_lens, heads):
    spec, groups = llama(num_heads=heads, num_kv_heads=heads), CtaGroups(128, 132 // heads)
    return checked(spec, [1] * len(kv_lens), kv_lens, H100, groups).schedule


@pytest.mark.parametrize(
    ("kv_lens", "heads", "groups"),
    [([8192] * 8, 8, 16), ([30000] + [100] * 63, 8, 16), ([300], 8, 3), ([32768], 1, 52)],
)
def test_stream_k_fills_the_chip_unless_combining_would_cost_more(kv_lens, heads, groups):
    assert stream_k(kv_lens, heads).cta_groups == groups


@pytest.mark.parametrize(("slack", "kv_tiles"), [(None, 5), (900, 9)])
def test_a_chunked_decode_reads_one_chunk(slack, kv_tiles):
    lengths = [1] * 3, [20 * 1024 + 600] * 3
    work = checked(llama(chunk=1024), *lengths, H100, CtaGroups(128, 16), slack=slack)
    assert work.schedule.sequences[-1, 0] == 3 * kv_tiles


@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
def test_trees_share_what_lies_before_them(attn_type):
    spec = llama(attn_type=attn_type, has_mask=True)
    tiles = checked(spec, [20] * 16, [4096] * 16, H100, None, [256]).schedule.tiles
    assert tiles[fields.KEY_BEGIN, tiles[fields.KEY_END] == 4096].tolist() == [4064] * 16


def test_sequences_of_equal_length_are_not_split_for_a_last_group():
    planned = stream_k([4096] * 64, heads=4)
    assert (planned.range_tiles, planned.cta_groups) == (64, 32)


@pytest.mark.parametrize(("window", "has_tiles"), [(None, True), (100, False)])
def test_a_list_with_a_capacity_forgets_the_sequences_that_left(window, has_tiles):
    spec = llama(window=window)
    room = accel.Capacity(sequences=4, tokens=4, max_query_len=1, max_kv_len=500)
    work = checked(spec, [1] * 3, [500, 400, 300], H100, CtaGroups(128, 16), room=room)
    work.update(metadata_of(spec, [1], [90], padded_tables([90], 16), room))
    rows = work.buffer[work.sequences_at : work.slots_at].view(-1, 4)
    assert rows[:, :3].tolist() == [[0, 0, 90]] + [[1, 1, 0]] * 4
    assert bool(work.max_tiles) == has_tiles


@pytest.mark.parametrize(
    ("query_lens", "keys", "staggered"),
    [
        ([512] * 4, 8192, 132),
        ([512] * 3, 8192, 0),  # two full waves
        ([512] * 4, 600, 0),  # too short to repay it
        ([4096], 4096, 0),  # the short tiles of a triangle fill its last wave
        ([512], 8192, 0),  # less than a wave
        ([512] * 4, 40_000, 0),  # more keys than L2 holds
    ],
)
def test_a_prefill_is_staggered_if_its_last_wave_is_not_full(query_lens, keys, staggered):
    planned = checked(llama(), query_lens, [keys] * len(query_lens), H100).schedule
    assert planned.staggered_jobs == staggered and not (staggered and len(planned.combines))


@pytest.mark.parametrize(("decodes", "tile_ctas"), [(1, 0), (60, 100), (1000, 24)])
def test_a_mixed_step_gives_its_decodes_their_share_of_the_chip(decodes, tile_ctas):
    lengths = [1024] + [1] * decodes, [8192] + [2000] * decodes
    geometry = H100._replace(decode_cost=0.38)
    planned = checked(llama(), *lengths, geometry, CtaGroups(128, 33)).schedule
    assert planned.tile_ctas == tile_ctas
