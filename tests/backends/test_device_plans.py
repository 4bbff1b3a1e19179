"""Plans that follow an engine's own tensors."""

import random
from itertools import accumulate

import pytest
import torch

import accel
from tests.backends.helpers import assert_padding, each_kind, first_rows
from tests.support import assert_same, random_cache, random_inputs, reference_for, shuffled_tables

DECODE = accel.Capacity(sequences=6, tokens=8, max_query_len=1, max_kv_len=640)
MIXED = accel.Capacity(sequences=6, tokens=200, max_query_len=150, max_kv_len=640)


class Engine:
    """Keeps a step in three tensors, as vLLM does, with junk wherever nothing is in use."""

    def __init__(self, backend, room):
        self.backend, self.room = backend, room
        self.width = -(-room.max_kv_len // backend.block_size)
        like = {"dtype": torch.int32, "device": backend.device}
        self.tensors = {
            "query_start_loc": torch.zeros(room.sequences + 1, **like),
            "kv_lens": torch.zeros(room.sequences, **like),
            "block_tables": torch.zeros(room.sequences, self.width + 3, **like)[:, : self.width],
        }
        self.plan = backend.plan_on_device(room, **self.tensors)
        self.cache = random_cache(backend, room.sequences * self.width)

    def fill(self, query_lens, kv_lens, shared_blocks=0, first_row=0):
        """Gives the same step as a batch."""
        tables, _ = shuffled_tables(kv_lens, self.backend.block_size, shared_blocks)
        spare = self.room.sequences - len(kv_lens)
        padded = [table + [-1] * (self.width - len(table)) for table in tables + [[]] * spare]
        starts = list(accumulate(query_lens + [0] * spare, initial=first_row))
        for tensor, values in zip(
            self.tensors.values(), (starts, kv_lens + [77] * spare, padded), strict=True
        ):
            tensor.copy_(torch.tensor(values))
        return accel.Batch(
            query_lens=query_lens,
            kv_lens=kv_lens,
            block_tables=tables,
            new_kv_lens=[0] * len(tables),
        )

    def expected(self, batch, q, sinks=None):
        plan = reference_for(self.backend).plan(batch)
        return plan.run(q[: sum(batch.query_lens)], None, None, self.cache, sinks=sinks)

    def check(self, batch, rows):
        q, _, _, sinks = random_inputs(self.backend, (rows,), (0,))
        result, owned = self.plan.run(q, None, None, self.cache, sinks=sinks), sum(batch.query_lens)
        assert_same(first_rows(result, owned), self.expected(batch, q, sinks))
        if rows > owned:
            assert_padding(result[0] if isinstance(result, tuple) else result, owned)


@each_kind("decoder", "cross", "two_sided_window", "everything")
@pytest.mark.parametrize("room", [DECODE, MIXED], ids=["decode", "mixed"])
def test_a_plan_follows_its_tensors(make, kind, room):
    engine, rng = Engine(make("paged", **kind), room), random.Random(0)
    for step in range(5):
        count = rng.randint(1, room.sequences) * (step != 3)
        query_lens = [rng.choice([0, 1, 1, min(room.max_query_len, 9)]) for _ in range(count)]
        if count and step % 2:
            query_lens[0] = room.max_query_len
        kv_lens = [rng.choice([0, 5, rng.randint(150, room.max_kv_len)]) for _ in range(count)]
        batch = engine.fill(query_lens, kv_lens)
        before = [tensor.clone() for tensor in engine.tensors.values()]
        engine.plan.refresh(batch if step == 2 else None)
        for rows in (room.tokens, sum(query_lens)):
            engine.check(batch, rows)
        assert all(map(torch.equal, before, engine.tensors.values()))


def test_the_host_may_know_the_lengths_and_not_the_tables(make):
    engine = Engine(make("paged"), MIXED)
    batch = engine.fill([20, 1], [300, 40])
    engine.plan.refresh(accel.Batch(query_lens=[20, 1], kv_lens=[300, 40]))
    engine.check(batch, 30)
    exact = engine.tensors["kv_lens"][:2]
    engine.plan.refresh(accel.Batch(query_lens=[20, 1], kv_lens=[302, 41], device_kv_lens=exact))
    engine.check(batch, 30)


def test_sequences_that_share_a_prefix(make):
    backend = make("paged")
    room = accel.Capacity(sequences=40, tokens=80, max_query_len=2, max_kv_len=2304)
    engine, shared = Engine(backend, room), 2048 // backend.block_size
    batch = engine.fill([1, 2] * 18, [2050 + 7 * i for i in range(36)], shared)
    engine.plan.refresh()
    engine.check(batch, 64)


def test_rows_before_the_first_sequence_give_zeros(make):
    engine = Engine(make("paged"), MIXED)
    batch = engine.fill([2, 1], [30, 9], first_row=3)
    q = random_inputs(engine.backend, (7,), (0,))[0]
    out = engine.plan.run(q, None, None, engine.cache)  # the first run refreshes by itself
    assert not out[:3].any() and not out[6:].any()
    assert_same(out[3:6], engine.expected(batch, q[3:]))
    assert engine.plan.positions[:8].tolist() == [0, 0, 0, 28, 29, 8, 0, 0]


@pytest.mark.parametrize("wild", [2**31 - 1, 641, -5])
def test_a_length_past_the_capacity_spoils_only_its_own_rows(make, wild):
    engine = Engine(make("paged"), DECODE)
    batch = engine.fill([1, 1], [30, 9])
    engine.tensors["kv_lens"][2] = wild
    engine.tensors["query_start_loc"][3:] = 3
    engine.plan.refresh()
    q = random_inputs(engine.backend, (3,), (0,))[0]
    assert_same(engine.plan.run(q, None, None, engine.cache)[:2], engine.expected(batch, q))


@pytest.mark.parametrize("order", ["tokens_first", "heads_first"])
def test_an_interleaved_cache(make, order):
    engine = Engine(make("paged"), MIXED)
    store = torch.cat([engine.cache.key, engine.cache.value], -1)
    if order == "heads_first":
        store = store.transpose(1, 2).contiguous().transpose(1, 2)
    engine.cache = accel.KVCache(*store.chunk(2, -1))
    batch = engine.fill([100, 1], [300, 40])
    engine.plan.refresh()
    engine.check(batch, 101)


@pytest.mark.parametrize("block_size", [1, 2, 12])
@pytest.mark.parametrize("room", [DECODE, MIXED], ids=["decode", "mixed"])
def test_small_blocks(make, block_size, room):
    engine = Engine(make("paged", block_size=block_size), room)
    batch = engine.fill([room.max_query_len, 1, 1], [300, 41, 640])
    engine.plan.refresh()
    engine.check(batch, room.tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("room", [DECODE, MIXED], ids=["decode", "mixed"])
def test_a_graph_holds_the_refresh_the_write_and_the_run(make, room):
    backend = make("paged")
    engine = Engine(backend, room)
    q, k, v, _ = random_inputs(backend, (room.tokens,), (room.tokens,))
    slots = torch.full((room.tokens,), -1, device=backend.device)

    def step():
        engine.plan.refresh()
        engine.cache.write(k, v, slots)
        return engine.plan.run(q, None, None, engine.cache)

    step()
    if not engine.plan._selected.capabilities.plans_on_device:
        pytest.skip("it plans on the host")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    for query_lens, kv_lens in (([1, 1], [600, 3]), ([room.max_query_len, 0, 1], [200, 9, 64])):
        batch = engine.fill(query_lens, kv_lens)
        slots[0] = batch.block_tables[0][0] * backend.block_size
        k.normal_(), graph.replay()
        assert torch.equal(engine.cache.key[batch.block_tables[0][0], 0], k[0])
        assert_same(out[: sum(query_lens)], engine.expected(batch, q))
        assert_padding(out, sum(query_lens))
