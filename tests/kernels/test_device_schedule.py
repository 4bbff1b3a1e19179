"""The device's scheduler, under Triton's interpreter and through its compiler."""

import random
from importlib.util import find_spec
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch

import accel
from accel.attn.device_metadata import DeviceMetadata
from accel.kernels import CtaGroups, DeviceWorkList
from accel.kernels.schedule import worklist
from tests.kernels.coverage import (
    CARDS,
    RUNTIME,
    check_coverage,
    padded_tables,
    random_geometry,
    random_step,
)
from tests.kernels.interpreter import interpreted, stop_child  # noqa: F401
from tests.kernels.test_schedule import checked as on_the_host
from tests.kernels.test_schedule import llama
from tests.support import make_spec

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
H100 = CARDS["h100"]


def scheduled(spec, room, starts, kv_lens, tables, geometry, groups, spans=None):
    tensors = (torch.as_tensor(x, dtype=torch.int32) for x in (starts, kv_lens, tables))
    metadata = DeviceMetadata(spec, spec.block_size, RUNTIME.device, room, *tensors)
    work = DeviceWorkList(RUNTIME, metadata, geometry, groups, decode_queries=4)
    work.buffer.fill_(-7777)  # so that nothing passes by being zero
    work.refresh(spans and accel.Batch(query_lens=[1] * len(spans), spans=spans))
    return work


def checked(spec, query_lens, kv_lens, geometry, groups=None, shared=(), spare=0, spans=None):
    query_lens, kv_lens = query_lens + [0] * spare, kv_lens + [55] * spare
    room = accel.Capacity(
        sequences=len(kv_lens),
        tokens=sum(query_lens) + spare,
        max_query_len=max(*query_lens, 1),
        max_kv_len=max(*kv_lens, 1),
    )
    tables = padded_tables(kv_lens, spec.block_size, shared)
    starts = [0, *accumulate(query_lens)]
    work = scheduled(spec, room, starts, kv_lens, tables, geometry, groups, spans)
    check_coverage(work, spec, query_lens, kv_lens, tables, tables.ravel(), groups, spans)
    return work


def tiles_of(work):
    count = work.buffer[worklist.NUM_TILES]
    return work.buffer[worklist.HEADER_INTS :][: 8 * count].view(-1, 8).numpy()


@pytest.mark.parametrize("card", ["h100", "a100", "l4"])
@interpreted
def test_every_count_of_work_tiles(card):
    geometry, groups = CARDS[card]
    for count in range(1, 3 * geometry.ctas // 8, 1 + geometry.ctas // 200):
        checked(llama(512), [count * geometry.tile_tokens], [4096], geometry, groups)
    for count in (1, 2, 7, 15, 16, 17, 30, 44):
        checked(llama(512), [8] * count, [8192] * count, geometry, groups)


@pytest.mark.parametrize("seed", range(4))
@interpreted
def test_random_steps(seed):
    rng = random.Random(seed)
    for _ in range(15):
        layer, query_lens, kv_lens, spans, shared = random_step(rng, rng.choice([1, 4, 100]))
        spec = make_spec("paged", block_size=16, kv_dtype=rng.choice([None, torch.int8]), **layer)
        geometry = random_geometry(rng)
        groups = CtaGroups(rng.choice([32, 256]), rng.choice([1, 3, 132]), rng.choice([1, 16, 32]))
        groups = rng.choice([None, groups])
        checked(spec, query_lens, kv_lens, geometry, groups, shared, rng.randint(1, 3), spans)


@pytest.mark.parametrize("block_size", [1, 16])
@interpreted
def test_shared_prefixes_are_read_once_for_each_tile_of_their_queries(block_size):
    shared = [2048 // block_size, 4096 // block_size]
    work = checked(llama(block_size), [1] * 100, [4096 + 20] * 100, *H100, shared)
    tiles = tiles_of(work)
    assert (tiles[:, 4] - tiles[:, 3]).sum() == 2 * (2048 + 4096) + 50 * (2048 + 20 + 20)


@pytest.mark.parametrize(
    ("query_lens", "kv_lens"),
    [
        ([512], [512]),
        ([768], [4096]),
        ([128], [4096]),
        ([512] * 4, [8192] * 4),
        ([512, 1], [1024, 30000]),
        ([8] * 3, [20000, 300, 9000]),
        ([1] * 9, [30000] + [100] * 8),
        ([4] * 32, [4096] * 32),
    ],
)
@interpreted
def test_it_divides_a_step_as_the_host_does(query_lens, kv_lens):
    geometry, groups = H100
    ours = checked(llama(), query_lens, kv_lens, geometry, groups)
    groups = groups if max(query_lens) <= 4 else None
    theirs = on_the_host(llama(), query_lens, kv_lens, geometry, groups)
    header = slice(worklist.NUM_TILES, worklist.RANGE_TILES + 1)
    fields = [0, 1, 3] if groups or max(query_lens) <= geometry.tile_tokens else [0, 1, 2, 3]
    assert ours.buffer[header][fields].tolist() == theirs.buffer[header][fields].tolist()


@pytest.mark.parametrize("query_lens", [[512] * 4, [2048], [1000, 70, 1000], [1024] + [1] * 30])
@interpreted
def test_it_orders_and_divides_an_8_bit_step_as_the_host_does(query_lens):
    spec, kv_lens = llama(kv_dtype=torch.int8), [16384 - 64 * i for i in range(len(query_lens))]
    card = H100[0]._replace(decode_cost=0.38), H100[1]
    ours, theirs = (each(spec, query_lens, kv_lens, *card) for each in (checked, on_the_host))
    header = slice(worklist.TILE_CTAS + 1)
    assert ours.buffer[header].tolist() == theirs.buffer[header].tolist()
    assert tiles_of(ours)[:, :2].tolist() == tiles_of(theirs)[:, :2].tolist()


@interpreted
def test_split_tiles_start_longest_first():
    kv_lens = [4762, 3379, 3005, 2856, 2844, 2683, 2295, 2211, 1882, 1732, 1622, 1518, 1205, 1090]
    tiles = tiles_of(checked(llama(), [32] * 14, kv_lens, *H100))
    kv_tiles = -((tiles[:, 3] - tiles[:, 4]) // 64)
    assert len(tiles) > 14 and (np.diff(kv_tiles) <= 1).all()


@interpreted
def test_a_chunked_decode_reads_one_chunk_or_its_span():
    spec, spans = llama(chunk=1024, has_spans=True), [[], [(19 * 1024, 21 * 1024)]]
    work = checked(spec, [1, 1], [20 * 1024 + 600] * 2, *H100, spans=spans)
    assert work.buffer[work.sequences_at :][4:12:4].tolist() == [10, 10 + 26]


@interpreted
def test_a_gathered_window_takes_no_further_kv_tile():
    work = checked(llama(window=128), [1] * 3, [128, 160, 999], H100[0], CtaGroups(128, 33, 1))
    assert work.buffer[work.sequences_at :][:16:4].tolist() == [0, 1, 2, 3]


@interpreted
def test_trees_share_what_lies_before_them():
    spec = llama(attn_type="encoder", has_mask=True)
    tiles = tiles_of(checked(spec, [20] * 16, [4096] * 16, *H100, [256]))
    assert tiles[tiles[:, 4] == 4096, 3].tolist() == [4032] * 16


@interpreted
def test_a_graph_holds_no_spans():
    work = checked(llama(has_spans=True), [4], [9], *H100, spans=[[(2, 8)]])
    with mock.patch.object(RUNTIME, "is_capturing", lambda: True):
        with pytest.raises(accel.InvalidInputError, match="cannot hold spans"):
            work.refresh(accel.Batch(query_lens=[4], spans=[[(2, 8)]]))
        work.refresh()
    assert work.buffer[work.query_rows_at :][1:16:4].tolist() == [0] * 4


@interpreted
def test_a_mixed_step_spreads_its_prefill_among_the_first_decodes():
    tokens = tiles_of(checked(llama(), [480] + [1] * 40, [1024] * 41, *H100))[:, 1]
    assert np.flatnonzero(tokens > 1).tolist() == list(range(0, 40, 4))


@interpreted
def test_wild_values_stay_inside_the_list_and_the_tables():
    rng = random.Random(0)
    room = accel.Capacity(sequences=9, tokens=60, max_query_len=20, max_kv_len=640)
    wild = [-(2**31), -1, 0, 1, 3, 30, 59, 61, 640, 641, 2**31 - 1]
    for attempt in range(30):
        starts = rng.choices(wild, k=10)
        starts = sorted(starts) if attempt % 2 else starts
        tables = np.zeros((9, 40)) + rng.choice(wild)
        spec = llama(chunk=100, has_spans=True) if attempt % 3 == 0 else llama()
        spans = [[(3, 700)]] * 9 * spec.has_spans
        work = scheduled(spec, room, starts, rng.choices(wild, k=9), tables, *H100, spans)
        first, tokens, _, begin, end, offset, _, _ = tiles_of(work).T
        assert len(first) <= work.max_tiles and (first + tokens <= room.tokens).all()
        assert (begin >= 0).all() and (end <= 640).all() and (offset <= 8 * 40).all()
        assert 0 <= work.buffer[worklist.END_TOKEN] <= room.tokens


def test_its_size_does_not_follow_the_longest_context(monkeypatch):
    from accel.kernels.triton import launcher

    monkeypatch.setattr(launcher, "build", lambda *_: launcher.Kernel(lambda *_: None, None))
    sizes = set()
    for keys in (1024, 1 << 17):
        room = accel.Capacity(sequences=4, tokens=64, max_query_len=32, max_kv_len=keys)
        work = scheduled(llama(), room, [0] * 5, [0] * 4, np.zeros((4, keys // 16)), *H100)
        sizes.add((len(work.buffer), work.max_partials))
    assert len(sizes) == 1


def test_it_compiles_with_no_spills():
    from accel.kernels.triton import launcher, prefixes, query_rows, scheduler
    from accel.kernels.triton.traits import SchedulerTraits

    traits = SchedulerTraits.holding(256)
    for kernel, warps in (
        (prefixes.rank_sequences, traits.ranking_warps),
        (scheduler.schedule, traits.warps),
        (query_rows.describe_queries, 4),
    ):
        compiled = launcher.compile_kernel(
            launcher.KernelBuild(kernel, traits, warps), RUNTIME.target
        )
        assert "st.local" not in compiled.asm["ptx"]
