"""Plans on buffers like vLLM's, which are refilled at each step. None of this needs vLLM."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.integrations.vllm import plans, support

BLOCK, WIDTH, ROWS = 16, 4, 48
FULL = support.layer_spec(num_heads=2, head_size=16, dtype=torch.float32, block_size=BLOCK)
SPECS = {"first": FULL, "windowed": replace(FULL, window=5), "last": FULL}


class Engine:
    def __init__(self):
        self.planner = plans.Planner(SPECS, torch.device("cpu"))
        self.starts = torch.zeros(ROWS + 1, dtype=torch.int32)
        self.lens = torch.zeros(ROWS, dtype=torch.int32)
        self.tables = torch.randperm(ROWS * WIDTH).int().view(ROWS, WIDTH)
        self.cache = accel.KVCache(*torch.randn(2, ROWS * WIDTH, BLOCK, 2, 16))

    def step(self, queries, keys, rows=None, tokens=None, **changes):
        """`rows` and `tokens` are padded, as for a graph."""
        self.queries, self.keys, rows = queries, keys, rows or len(keys)
        padding = [0] * (ROWS - len(keys))
        self.starts[1:] = torch.tensor(queries + padding).cumsum(0)
        self.lens[:] = torch.tensor(keys + padding)
        fields = {
            "query_start_loc": self.starts[: rows + 1],
            "seq_lens": self.lens[:rows],
            "block_table_tensor": self.tables[:rows],
            "num_reqs": rows,
            "num_actual_tokens": tokens or sum(queries),
            "slot_mapping": None,
            "causal": True,
            "mm_req_doc_ranges": None,
        }
        return self.planner.plan(SimpleNamespace(**fields | changes))

    def assert_right(self, metadata, tables=None, causal=True):
        tables = self.tables if tables is None else tables
        q = torch.randn(metadata.num_actual_tokens, 2, 16)
        for layer, spec in SPECS.items():
            out = metadata.plan_for(layer).run(q, None, None, self.cache)
            rows = [each[: sum(self.queries)].split(self.queries) for each in (q, out)]
            for queries, got, keys, table in zip(*rows, self.keys, tables, strict=False):
                k, v = (
                    x[table].flatten(0, 1)[None, :keys] for x in (self.cache.key, self.cache.value)
                )
                wanted = accel.attention(queries[None], k, v, causal=causal, window=spec.window)
                torch.testing.assert_close(got, wanted[0])


@pytest.fixture(params=[False, True], ids=["planned on the host", "planned on the device"])
def engine(request, monkeypatch):
    monkeypatch.setattr(support, "refreshes_on_device", lambda plan: request.param)
    return Engine()


def test_a_graphs_plans_outlast_other_shapes_and_serve_any_step_padded_to_them(engine):
    captured = engine.step([2] * 4, [2] * 4, tokens=8)
    engine.planner.keep(captured)
    engine.assert_right(captured)
    uncaptured = weakref.ref(engine.step([3], [9]).plans["first"])
    for count in range(5, 6 + plans.RECENT_SHAPES):
        engine.step([1] * count, [7] * count)
    gc.collect()
    assert uncaptured() is None
    for queries, keys in ([1, 1, 1], [64, 17, 1]), ([7], [30]):
        assert engine.step(queries, keys, rows=4, tokens=8).plans is captured.plans
        engine.assert_right(captured)  # a replay does what the capture did


def test_tensors_made_anew_for_a_step_are_followed(engine):
    for _ in range(3):
        tables = engine.tables[torch.randperm(ROWS)[:2]]
        engine.assert_right(engine.step([1, 4], [40, 9], block_table_tensor=tables), tables)


def test_a_step_may_be_bidirectional(engine):
    engine.assert_right(engine.step([9], [20]))
    engine.assert_right(engine.step([9], [20], causal=False), causal=False)


def test_each_plan_is_refreshed_once_a_step(engine, monkeypatch):
    refreshed, refresh = [], accel.DevicePlan.refresh
    monkeypatch.setattr(accel.DevicePlan, "refresh", lambda *a: (refreshed.append(a), refresh(*a)))
    engine.assert_right(engine.step([1], [20]))
    assert len(refreshed) == 2


def test_a_drafters_other_layer_sees_lengths_that_moved(engine):
    q = torch.randn(1, 2, 16)
    metadata = engine.step([1], [20])
    before = metadata.plan_for("first").run(q, None, None, engine.cache)
    engine.lens[0] = 21
    metadata.invalidate()
    after = metadata.plan_for("last").run(q, None, None, engine.cache)
    assert not torch.equal(before, after)
    assert torch.equal(
        after, engine.step([1], [21]).plan_for("last").run(q, None, None, engine.cache)
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"causal": torch.tensor([1])}, "causality"),
        ({"mm_req_doc_ranges": {0: [(1, 3)]}}, "spans"),
    ],
)
def test_what_a_step_cannot_have_is_refused(change, words):
    with pytest.raises(accel.UnsupportedError, match=words):
        Engine().step([4], [4], **change)
