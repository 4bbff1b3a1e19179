"""Plans of a fixed capacity: padding, updates and CUDA graphs."""

import math

import pytest
import torch

import accel
from tests.backends.helpers import (
    SINKS,
    assert_identical,
    assert_padding,
    cached_batch,
    copy_of,
    each_kind,
    expected_for,
    first_rows,
    inputs_for,
)
from tests.support import (
    assert_same,
    check_packed,
    check_paged,
    random_cache,
    reference_for,
    shuffled_tables,
)

DECODE = accel.Capacity(sequences=4, tokens=4, max_query_len=1, max_kv_len=2048)
MIXED = accel.Capacity(sequences=5, tokens=96, max_query_len=80, max_kv_len=700)
STEPS = {
    DECODE: [([1] * 4, [1] * 4), ([1] * 4, [5, 130, 17, 0]), ([1], [2048]), ([], []), ([1], [3])],
    MIXED: [([3, 1], [3, 9]), ([80, 1, 0, 14, 1], [200, 700, 5, 14, 64]), ([], []), ([1], [40])],
}
each_capacity = pytest.mark.parametrize("capacity", STEPS, ids=["decode", "mixed"])


def fill(padded, rows):
    """Padding is NaN, which must reach neither the cache nor any result."""
    padded.fill_(math.nan)[: len(rows)] = rows


def test_run_takes_the_exact_rows_too(make):
    check_paged(make("paged"), [20, 1], [50, 300], capacity=MIXED)
    check_paged(make("paged"), [1, 1], [50, 300], capacity=DECODE)
    check_packed(make("packed"), [20, 7], [20, 7], capacity=MIXED)
    check_packed(make("packed", "encoder_decoder"), [20, 1], [50, 300], capacity=MIXED)


def test_padding_yields_no_lse(make):
    backend = make("paged", **SINKS)
    batch, cache = cached_batch(backend, [20, 1], [50, 300])
    q, k, v, _ = inputs_for(backend, [MIXED.tokens], [MIXED.tokens])
    assert_padding(backend.plan(batch, MIXED).run(q, k, v, cache), 21)


@each_kind("decoder", "encoder")
def test_updating_a_packed_plan(make, kind):
    backend = make("packed", **kind)
    plan = backend.plan(accel.Batch(query_lens=[2]), MIXED)
    buffers = inputs_for(backend, [plan.num_tokens], [plan.num_kv_tokens])[:3]
    for lengths in ([80, 1, 0, 14, 1], [7, 30], []):
        batch, inputs = accel.Batch(query_lens=lengths), inputs_for(backend, lengths, lengths)[:3]
        plan.update(batch)
        for buffer, rows in zip(buffers, inputs, strict=True):
            fill(buffer, rows)
        out = plan.run(*buffers)
        assert_same(out[: sum(lengths)], reference_for(backend).plan(batch).run(*inputs))
        assert not out[sum(lengths) :].any()


class Layer:
    """A paged plan with fixed buffers, run eagerly or by replaying a graph."""

    def __init__(self, backend, capacity, first_batch):
        self.backend, self.plan = backend, backend.plan(first_batch, capacity)
        blocks = capacity.sequences * math.ceil(capacity.max_kv_len / backend.block_size)
        self.cache = random_cache(backend, blocks + 1)
        *self.buffers, self.sinks = inputs_for(
            backend, [self.plan.num_tokens], [self.plan.num_kv_tokens]
        )
        self.addresses = self.plan.positions.data_ptr(), self.plan.slots.data_ptr()

    def run(self):
        return self.plan.run(*self.buffers, self.cache, sinks=self.sinks)

    def capture(self):
        self.run()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = self.plan.run(*self.buffers, self.cache, sinks=self.sinks)
        self.run = lambda: graph.replay() or result

    def check_step(self, batch, exact=None):
        exact = exact or batch
        reference = reference_for(self.backend).plan(exact)
        rows, new = reference.num_tokens, reference.num_kv_tokens
        inputs = inputs_for(self.backend, [rows], [new])[:3]
        for buffer, values in zip(self.buffers, inputs, strict=True):
            fill(buffer, values)
        expected = reference.run(*inputs, copy_of(self.cache), sinks=self.sinks)
        self.plan.update(batch)
        result = self.run()
        assert_same(first_rows(result, rows), expected)
        assert not (result[0] if self.sinks is not None else result)[rows:].any()
        assert not (self.cache.key.isnan().any() or self.cache.value.isnan().any())
        positions, slots = self.plan.positions, self.plan.slots
        assert (positions.data_ptr(), slots.data_ptr()) == self.addresses
        assert_identical((positions[:rows], slots[:new]), (reference.positions, reference.slots))
        assert not positions[rows:].any() and (slots[new:] == -1).all()


def batch_of(backend, query_lens, kv_lens, **fields):
    tables, _ = shuffled_tables(kv_lens, backend.block_size)
    return accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables, **fields)


@each_kind("decoder", "window", "sinks")
@each_capacity
def test_updating_a_paged_plan(make, kind, capacity):
    backend = make("paged", **kind)
    batches = [batch_of(backend, *lengths) for lengths in STEPS[capacity]]
    layer = Layer(backend, capacity, batches[0])
    for batch in batches:
        layer.check_step(batch)


def test_a_refused_update_leaves_the_plan_as_it_was(make):
    backend = make("paged")
    batch, cache = cached_batch(backend, [1, 1], [40, 9])
    inputs = (*inputs_for(backend, [2], [2])[:3], cache)
    expected, plan = expected_for(backend, batch, *inputs), backend.plan(batch, DECODE)
    for lengths in (([1] * 5, [3] * 5), ([2], [3]), ([1], [2049])):
        with pytest.raises(accel.InvalidInputError, match="capacity"):
            plan.update(batch_of(backend, *lengths))
    assert_same(plan.run(*inputs), expected)


@pytest.fixture
def make_capturable(make, choice):
    def backend(*args, **fields):
        made = make(*args, **fields)
        if not made.supports_capture:
            assert choice[1] != "AUTOMATIC", "no backend here supports capture"
            pytest.skip(f"{choice[1]} does not support capture")
        return made

    return backend


@pytest.mark.gpu
@each_kind("decoder", "window", "sinks")
@each_capacity
def test_a_graph_follows_updates(make_capturable, kind, capacity):
    backend = make_capturable("paged", **kind)
    batches = [batch_of(backend, *lengths) for lengths in STEPS[capacity]]
    layer = Layer(backend, capacity, batches[0])
    layer.capture()
    for batch in batches:
        layer.check_step(batch)
        check_paged(backend, [1, 1], [3000, 50])  # other work between replays
    tables, _ = shuffled_tables([300, 300], backend.block_size)
    for length in (255, 256, 257):  # past a block's edge
        layer.check_step(accel.Batch(query_lens=[1, 1], kv_lens=[length, 9], block_tables=tables))


@pytest.mark.gpu
def test_a_graph_follows_lengths_on_the_device(make_capturable):
    backend = make_capturable("paged")
    width = math.ceil(700 / backend.block_size)
    tables = torch.randperm(3 * width).view(3, width)

    def batches(lens):
        ahead = accel.Batch(
            query_lens=[1] * 3,
            kv_lens=[700] * 3,
            block_tables=tables.to(backend.device),
            device_kv_lens=torch.tensor(lens, device=backend.device),
        )
        return ahead, accel.Batch(query_lens=[1] * 3, kv_lens=lens, block_tables=tables)

    layer = Layer(backend, DECODE, batches([1, 1, 1])[0])
    layer.capture()
    for lens in ([5, 130, 700], [600, 17, 16]):
        layer.check_step(*batches(lens))


def cross_steps(backend):
    """No audio yet; then the first steps of two requests, each with its keys; then decode."""
    tables, _ = shuffled_tables([1500, 333], backend.block_size)
    return [
        accel.Batch(query_lens=[1, 1], kv_lens=lens, new_kv_lens=new, block_tables=tables)
        for lens, new in (
            ([0, 0], [0, 0]),
            ([1500, 0], [1500, 0]),
            ([1500, 333], [0, 333]),
            ([1500, 333], [0, 0]),
        )
    ]


def test_updating_a_cross_attention_plan(make):
    backend = make("paged", "encoder_decoder")
    steps = cross_steps(backend)
    layer = Layer(backend, DECODE, steps[0])
    for batch in steps:
        layer.check_step(batch)


@pytest.mark.gpu
def test_a_cross_attention_graph_captured_before_any_keys(make_capturable):
    backend = make_capturable("paged", "encoder_decoder")
    steps = cross_steps(backend)
    layer = Layer(backend, DECODE, steps[0])
    layer.capture()
    for batch in steps:
        layer.check_step(batch)


@pytest.mark.gpu
def test_a_cross_attention_graph_reads_keys_that_were_cached_outside_it(make_capturable):
    backend = make_capturable("paged", "encoder_decoder")
    silence, first, *_ = cross_steps(backend)
    plan, cache = backend.plan(silence, DECODE), random_cache(backend, 2048 // backend.block_size)
    q, k, v, _ = inputs_for(backend, [DECODE.tokens], [1500])
    plan.run(q, None, None, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = plan.run(q, None, None, cache)
    expected = expected_for(backend, first, q[:2], k, v, cache)
    backend.plan(first).run(q[:2], k, v, cache)
    later = {"kv_lens": first.kv_lens, "new_kv_lens": [0, 0], "block_tables": first.block_tables}
    plan.update(accel.Batch(query_lens=[1, 1], **later))
    graph.replay()
    assert_same(out[:2], expected)
    assert_padding(out, 2)
