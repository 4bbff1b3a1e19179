"""Staggered jobs, and a mixed step on two kernels at once."""

from itertools import islice

import pytest
import torch

import accel
from accel.kernels.schedule import split_kv
from accel.kernels.schedule.worklist import STAGGERED_JOBS, TILE_CTAS
from accel_cuda.kernels.sm90 import work
from accel_cuda.kernels.sm90.launch import Launcher
from tests.backends.test_device_plans import Engine
from tests.cuda.kernels.test_hopper import hopper, tied_inputs
from tests.cuda.kernels.test_mask_features import FORMS
from tests.soak.layer import Layer, layers_for, soak
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    random_inputs,
    reference_for,
)

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn
DECODES = [1, 2, 0, 4] * 8, [900 + 77 * i for i in range(31)] + [0]


@pytest.fixture
def latest(monkeypatch):
    """Gives a field of the latest launch's work list. A dense call has only STAGGERED_JOBS."""
    works, launch = [], Launcher._launch

    def recorded(self, call):
        works.append(call.work)
        launch(self, call)

    def field(index):
        listed = works[-1].work_list
        return listed.buffer[index].item() if listed else works[-1].state_bytes

    monkeypatch.setattr(Launcher, "_launch", recorded)
    return field


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"head_size": 64, "dtype": torch.float16, "has_sinks": True},
        {"head_size": 72, "has_alibi": True},
        {"head_size": 256, "softcap": 20.0},
        {"head_size": 192, "value_head_size": 128, "num_heads": 14},
    ],
)
def test_staggered_dense_and_packed_calls(latest, fields):
    check_dense(hopper("dense", "encoder", **fields), 5, 1900, 4099)
    assert latest(STAGGERED_JOBS)
    check_packed(hopper("packed", **fields), [1903, 1897] * 2 + [1900], [6000, 5501] * 2 + [5800])
    assert latest(STAGGERED_JOBS)


def test_a_staggered_job_may_have_no_keys_on_one_side_of_its_cut(latest):
    mask = torch.rand(5, 1, 1, 4099, device="cuda") > 0.5
    mask[0], mask[1, ..., 70:], mask[2, ..., 5:4000] = False, False, False
    check_dense(hopper("dense", "encoder", has_mask=True), 5, 1900, 4099, mask)
    assert latest(STAGGERED_JOBS)


@pytest.mark.parametrize(
    "fields",
    [{}, {"block_size": 1}, {"window": 4001}, {"has_alibi": True}, {"kv_dtype": torch.int8}],
)
@pytest.mark.parametrize("has_capacity", [False, True])
def test_a_staggered_paged_step(latest, fields, has_capacity):
    room = accel.Capacity(sequences=8, tokens=3400, max_query_len=490, max_kv_len=6000)
    kv_lens = [5000 + 111 * i for i in range(7)]
    check_paged(
        hopper("paged", **fields), [483] * 7, kv_lens, capacity=room if has_capacity else None
    )
    assert latest(STAGGERED_JOBS)


@pytest.mark.parametrize("size", [3, 1e6])
def test_a_resumed_job_keeps_its_maximum(latest, size):
    backend = hopper("dense", "encoder")
    q, k, v = tied_inputs(backend, 9700, 4099, size, 1)
    k[:, 2000:, 0] *= 4  # for one KV head, it rises after some of the cuts
    k[:, 100:, 1] /= 4
    assert_same(backend.run(q, k, v)[0], reference_for(backend).run(q, k, v)[0])
    assert latest(STAGGERED_JOBS)


def test_staggered_calls_on_two_streams_give_the_same_bits(latest):
    backend = hopper("dense", "encoder")
    q, k, v, _ = random_inputs(backend, (5, 1900), (5, 4099))
    expected, outputs = backend.run(q, k, v)[0], []
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            outputs.append(backend.run(q, k, v)[0])
    torch.cuda.synchronize()
    assert latest(STAGGERED_JOBS) and all(torch.equal(out, expected) for out in outputs)


@pytest.mark.parametrize("form", [None, "gemma_4", "alibi_window", "together"])
@pytest.mark.parametrize("queries", [5, 100, 3000], ids=["split", "short", "long"])
def test_a_mixed_step_runs_on_both_kernels(latest, form, queries):
    backend = hopper("paged", kv_dtype=FP8, **FORMS.get(form, {}))
    query_lens, kv_lens = DECODES
    check_paged(backend, [*query_lens, queries, 1], [*kv_lens, 9000, 3])
    assert latest(TILE_CTAS)


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_device_plan_follows_steps_of_each_kind(latest, in_graph):
    backend = hopper("paged", kv_dtype=torch.int8, has_sinks=False, return_lse=False)
    room = accel.Capacity(sequences=40, tokens=3500, max_query_len=3400, max_kv_len=9000)
    engine, (query_lens, kv_lens) = Engine(backend, room), DECODES
    q, *_ = random_inputs(backend, (room.tokens,), (0,))
    source, out = torch.empty_like(q), torch.empty_like(q)

    def step():
        engine.plan.refresh()
        torch.neg(source, out=q)  # both kernels must wait for what comes before them
        engine.plan.run(q, None, None, engine.cache, out=out)

    step()
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    for lengths, is_staggered, runs_both in (
        (([3400, *query_lens], [9000, *kv_lens]), True, True),
        (DECODES, False, False),
        (([*query_lens, 20], [*kv_lens, 9000]), False, True),
        (([3400], [9000]), True, False),
    ):
        batch, owned = engine.fill(*lengths), sum(lengths[0])
        source.normal_(), out.fill_(torch.nan)
        graph.replay() if in_graph else step()
        assert_same(out[:owned], engine.expected(batch, q))
        assert not out[owned:].any()
        assert (latest(STAGGERED_JOBS) > 0, latest(TILE_CTAS) > 0) == (is_staggered, runs_both)


@pytest.mark.parametrize("pattern", ["^dense", "^packed", "^paged(?!.*kv_dtype)", "kv_dtype"])
@pytest.mark.parametrize("number", range(3))
def test_random_calls_on_a_small_chip(monkeypatch, pattern, number):
    """There, and with the host's rule relaxed, most prefills are staggered."""
    hopper("paged")  # skips on another card
    monkeypatch.setattr(work, "MAX_SMS", 17)
    monkeypatch.setattr(split_kv, "STAGGER_COST", 0)
    monkeypatch.setattr(split_kv, "STAGGER_IMBALANCE", 1000)
    first = Layer(seed=1, number=0, steps=range(40), large_share=0.1, asked=["hopper"])
    layers = (each for each in layers_for(first, pattern) if each.spec().head_size <= 256)
    passed, _ = soak(next(islice(layers, number, None)), raises=True)
    assert passed["HOPPER_ATTN"] >= 20
