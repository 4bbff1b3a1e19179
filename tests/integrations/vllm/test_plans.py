"""Plans on buffers like vLLM's, which are refilled at each step. None of this needs vLLM."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.integrations.vllm import plans, support
from accel.testing.tolerance import tolerance

BLOCK, WIDTH, ROWS = 16, 4, 48
FULL = support.layer_spec(num_heads=2, head_size=16, dtype=torch.float32, block_size=BLOCK)
SPECS = {"first": FULL, "windowed": replace(FULL, window=5), "last": FULL}
ON_GPU = "cuda", torch.float16


class Engine:
    def __init__(self, device="cpu", dtype=torch.float32, **fields):
        self.specs = {name: replace(spec, dtype=dtype, **fields) for name, spec in SPECS.items()}
        self.starts = torch.zeros(ROWS + 1, dtype=torch.int32, device=device)
        self.lens = torch.zeros(ROWS, dtype=torch.int32, device=device)
        self.tables = torch.randperm(ROWS * WIDTH, device=device).int().view(ROWS, WIDTH)
        stores = torch.randn(2, ROWS * WIDTH, BLOCK, 2, 16, dtype=dtype, device=device)
        self.cache, self.planner = accel.KVCache(*stores), plans.Planner(self.specs, stores.device)

    def step(self, queries, keys, rows=None, tokens=None, **changes):
        """`rows` and `tokens` are padded, as for a graph."""
        self.queries, self.keys, rows = queries, keys, rows or len(keys)
        padding = [0] * (ROWS - len(keys))
        self.starts[1:] = torch.tensor(queries + padding).cumsum(0)
        self.lens[:] = torch.tensor(keys + padding)
        fields = {
            "query_start_loc": self.starts[: rows + 1],
            "query_start_loc_cpu": self.starts[: rows + 1].cpu(),
            "seq_lens": self.lens[:rows],
            "seq_lens_cpu_upper_bound": self.lens[:rows].cpu(),
            "block_table_tensor": self.tables[:rows],
            "num_reqs": rows,
            "num_actual_tokens": tokens or sum(queries),
            "slot_mapping": None,
            "causal": True,
            "mm_req_doc_ranges": None,
        }
        return self.planner.plan(SimpleNamespace(**fields | changes))

    def attend(self, metadata, layer, q):
        return metadata.attend(layer, q, None, None, self.cache)

    def draw_queries(self, metadata):
        return self.cache.key.new_empty(metadata.num_actual_tokens, 2, 16).normal_()

    def assert_right(self, metadata, tables=None, **rules):
        q = self.draw_queries(metadata)
        outs = {layer: self.attend(metadata, layer, q) for layer in SPECS}
        self.assert_attended(q, outs, tables, **rules)

    def assert_attended(self, q, outs, tables=None, causal=None, spans=None):
        """By vLLM's rule, with a flag and a list of inclusive ranges for each request."""
        tables, error = self.tables if tables is None else tables, tolerance(q.dtype)
        stores = [x[tables].flatten(1, 2).float().cpu() for x in (self.cache.key, self.cache.value)]
        for layer, spec in self.specs.items():
            rows = [
                x[: sum(self.queries)].float().cpu().split(self.queries) for x in (q, outs[layer])
            ]
            for i, (queries, got, keys) in enumerate(zip(*rows, self.keys, strict=True)):
                k, v = (store[i, :keys] for store in stores)
                rule = causal is None or causal[i], (spans or {}).get(i, ())
                scores = torch.einsum("qhd,khd->hqk", queries, k) * spec.scale
                scores.masked_fill_(~seen(spec, len(queries), keys, *rule), -torch.inf)
                wanted = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
                torch.testing.assert_close(got, wanted, atol=error, rtol=error)


def seen(spec, queries, keys, causal, spans):
    p, j = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    window = spec.window or keys
    mask = ((p - j).abs() < window) & ((j <= p) | (not causal))
    for first, last in spans:
        inside = (first <= p) & (p <= last) & (first <= j) & (j <= last)
        mask |= inside & (p - j < window) if spec.window_in_spans else inside
    return mask


@pytest.fixture(params=[False, True], ids=["planned on the host", "planned on the device"])
def engine(request, monkeypatch):
    monkeypatch.setattr(support, "refreshes_on_device", lambda plan: request.param)
    return Engine()


def test_a_graphs_plans_outlast_other_shapes_and_serve_any_step_padded_to_them(engine):
    captured = engine.step([2] * 4, [2] * 4, tokens=8)
    engine.planner.keep(captured)
    engine.assert_right(captured)
    uncaptured = weakref.ref(engine.step([3], [9]).parts[0]["first"])
    for count in range(5, 6 + plans.RECENT_SHAPES):
        engine.step([1] * count, [7] * count)
    gc.collect()
    assert uncaptured() is None
    for queries, keys in ([1, 1, 1], [64, 17, 1]), ([7], [30]):
        assert engine.step(queries, keys, rows=4, tokens=8).parts == captured.parts
        engine.assert_right(captured)  # a replay does what the capture did


def test_tensors_made_anew_for_a_step_are_followed(engine):
    for _ in range(3):
        tables = engine.tables[torch.randperm(ROWS)[:2]]
        engine.assert_right(engine.step([1, 4], [40, 9], block_table_tensor=tables), tables)


def test_a_step_may_be_bidirectional(engine):
    engine.assert_right(engine.step([9], [20]))
    engine.assert_right(engine.step([9], [20], causal=False), causal=[False])


def test_each_plan_is_refreshed_once_a_step(engine, monkeypatch):
    refreshed, refresh = [], accel.DevicePlan.refresh
    monkeypatch.setattr(accel.DevicePlan, "refresh", lambda *a: (refreshed.append(a), refresh(*a)))
    engine.assert_right(engine.step([1], [20]))
    assert len(refreshed) == 2


def test_a_drafters_other_layer_sees_lengths_that_moved(engine):
    q = torch.randn(1, 2, 16)
    metadata = engine.step([1], [20])
    before = engine.attend(metadata, "first", q)
    engine.lens[0] = 21
    metadata.invalidate()
    after = engine.attend(metadata, "last", q)
    assert not torch.equal(before, after)
    assert torch.equal(after, engine.attend(engine.step([1], [21]), "last", q))


def test_causality_may_differ_between_requests_and_between_replays(engine):
    flags = torch.zeros(ROWS, dtype=torch.int32)
    captured = engine.step([2] * 4, [2] * 4, tokens=32, causal=flags)
    engine.planner.keep(captured)
    for causal in [1, 0, 0], [0, 1, 1]:
        flags[:3] = torch.tensor(causal)
        step = engine.step([9, 8, 1], [20, 8, 64], rows=4, tokens=32, causal=flags)
        assert step.parts == captured.parts
        engine.assert_right(captured, causal=causal)


@pytest.mark.gpu
def test_a_graph_follows_each_requests_causality():
    engine, flags = Engine(*ON_GPU), torch.zeros(ROWS, dtype=torch.int32, device="cuda")
    captured = engine.step([8] * 4, [8] * 4, causal=flags)
    engine.planner.keep(captured)
    engine.assert_right(captured, causal=[0] * 4)
    q = engine.draw_queries(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = {layer: engine.attend(captured, layer, q) for layer in SPECS}
    for causal in [1, 0, 0], [0, 1, 1]:
        flags[:3] = torch.tensor(causal)
        engine.step([9, 8, 1], [20, 8, 64], rows=4, tokens=32, causal=flags)
        graph.replay()
        engine.assert_attended(q, outs, causal=causal)


@pytest.mark.parametrize("place", [(), pytest.param(ON_GPU, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("window_in_spans", [False, True], ids=["Gemma 3", "Gemma 4"])
def test_only_a_step_with_a_query_in_an_image_has_spans(place, window_in_spans):
    engine = Engine(*place, has_spans=True, window_in_spans=window_in_spans)
    spans = {0: [(2, 4), (10, 19)], 1: [], 2: [(3, 12), (13, 20)]}
    step = engine.step([1, 3, 30], [20, 9, 30], mm_req_doc_ranges=spans)
    engine.assert_right(step, spans=spans)
    step.mm_prefix_range = None  # as Gemma 4 does for its global layers
    engine.assert_right(step)
    later = engine.step([1, 1, 9], [21, 10, 30], mm_req_doc_ranges=spans)
    assert not later.parts_with_spans
    engine.assert_right(later, spans=spans)
    flags = engine.lens.new_tensor([0, 0, 1])
    step = engine.step([4, 3, 30], [25, 9, 30], mm_req_doc_ranges=spans, causal=flags)
    engine.assert_right(step, causal=flags.tolist(), spans=spans)


def test_spans_in_a_two_sided_window_are_refused():
    engine = Engine(has_spans=True)
    with pytest.raises(accel.UnsupportedError, match="spans in a two-sided window"):
        engine.step([9], [9], causal=False, mm_req_doc_ranges={0: [(1, 8)]})
