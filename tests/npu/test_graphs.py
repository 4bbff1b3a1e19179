"""Capturing a plan in a graph, and replaying it with new lengths."""

import pytest
import torch

import accel
from accel_npu import standin
from tests.backends.helpers import cached_batch, copy_of, each_kind, expected_for, inputs_for
from tests.backends.test_capacity import DECODE, MIXED, Layer, batch_of, cross_steps, fill
from tests.npu.machines import backend_on
from tests.support import assert_same, reference_for, shuffled_tables

STEPS = {
    DECODE: [([1] * 4, [1] * 4), ([1] * 4, [5, 130, 17, 0]), ([], []), ([1, 0, 1], [0, 9, 2048])],
    MIXED: [
        ([3, 1], [3, 9]),
        ([40, 30, 26], [168, 414, 26]),  # cache hits, and no padding
        ([60, 1, 9, 14, 5], [200, 700, 5, 0, 2]),  # queries before their first key
        ([], []),
    ],
}


def captured(run):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = run()
    return lambda: graph.replay() or result


def captured_layer(backend, capacity, first_batch):
    layer = Layer(backend, capacity, first_batch)
    layer.run = captured(layer.run)
    return layer


@pytest.fixture(autouse=True)
def no_replay_waits_forever(recwarn):
    yield
    assert not [warning for warning in recwarn if "follows no update" in str(warning.message)]


@each_kind("decoder", "window", "sinks")
@pytest.mark.parametrize("capacity", STEPS, ids=["decode", "prefill"])
def test_a_replay_follows_each_update(npu, capacity, kind):
    backend = backend_on(npu, "ASCEND_FIA", **kind)
    assert backend.supports_capture
    batches = [batch_of(backend, *lengths) for lengths in STEPS[capacity]]
    layer = captured_layer(backend, capacity, batches[0])
    for batch in batches:
        layer.check_step(batch)
    tables, _ = shuffled_tables([300, 300], backend.block_size)
    for length in (128, 129):  # past a block's edge
        layer.check_step(accel.Batch(query_lens=[1, 1], kv_lens=[length, 9], block_tables=tables))


def test_cross_attention_captured_before_any_audio(npu):
    backend = backend_on(npu, "ASCEND_FIA", attn_type="encoder_decoder")
    steps = cross_steps(backend)
    layer = captured_layer(backend, DECODE, steps[0])
    for batch in steps:
        layer.check_step(batch)


@each_kind("decoder", "encoder", "window")
def test_a_packed_plan(npu, kind):
    backend = backend_on(npu, "ASCEND_FIA", "packed", **kind)
    plan = backend.plan(accel.Batch(query_lens=[2]), MIXED)
    buffers = inputs_for(backend, [plan.num_tokens], [plan.num_kv_tokens])[:3]
    replay = captured(lambda: plan.run(*buffers))
    for lengths in ([80, 1, 0, 14, 1], [7, 30], []):
        batch, inputs = accel.Batch(query_lens=lengths), inputs_for(backend, lengths, lengths)[:3]
        for buffer, rows in zip(buffers, inputs, strict=True):
            fill(buffer, rows)
        plan.update(batch)
        out = replay()
        assert_same(out[: sum(lengths)], reference_for(backend).plan(batch).run(*inputs))
        assert not out[sum(lengths) :].any()


def test_layers_share_a_plan_and_write_to_the_callers_buffer(npu):
    """The second layer has bfloat16 sinks, so the graph holds both versions of the operator."""
    backend = backend_on(npu, "ASCEND_FIA", has_sinks=True)
    batch, first = cached_batch(backend, [60, 36], [200, 36])
    second, plan = copy_of(first), backend.plan(batch_of(backend, [1], [1]), MIXED)
    q, k, v, sinks = inputs_for(backend, [96], [96])
    sinks, out = sinks.bfloat16(), torch.empty_like(q)
    replay = captured(
        lambda: plan.run(plan.run(q, k, v, first), k, v, second, sinks=sinks, out=out)
    )
    hidden = expected_for(backend, batch, q, k, v, first)
    expected = expected_for(backend, batch, hidden, k, v, second, sinks)
    plan.update(batch)
    replay()
    assert_same(out, expected)


def test_on_the_stand_in_a_replay_without_an_update_keeps_the_old_lengths(simulate):
    backend = backend_on(simulate("8.3.RC1"), None)
    tables, cache = [[0, 1]], cached_batch(backend, [1], [200])[1]
    old, new = (accel.Batch(query_lens=[1], kv_lens=[n], block_tables=tables) for n in (3, 200))
    plan, q = backend.plan(old, DECODE), inputs_for(backend, [4], [])[0]
    replay = captured(lambda: plan.run(q, None, None, cache))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("accel_npu.backends.fia.graph.GraphTasks.update", lambda self: None)
        plan.update(new)  # refills the table, and nothing else
    with pytest.warns(RuntimeWarning, match="keeps the old lengths"):
        assert_same(replay()[:1], expected_for(backend, old, q[:1], None, None, cache))
    plan.update(new)
    assert_same(replay()[:1], expected_for(backend, new, q[:1], None, None, cache))


def test_the_calls_follow_the_vendors_protocol(simulate):
    backend = backend_on(simulate(), None)
    batch = batch_of(backend, [1, 1], [5, 130])
    layer = Layer(backend, DECODE, batch)
    before = copy_of(layer.cache)
    with standin.watch() as usage:
        captured(layer.run)
        layer.plan.update(batch)
    assert torch.equal(layer.cache.key, before.key)
    words = "Event.wait", "Event.re", "graph_task", "npu_fused", "synchronize"
    fia = "npu_fused_infer_attention_score"
    assert [call.name for call in usage.calls if any(word in call.name for word in words)] == [
        f"_{fia}_get_max_workspace",
        *("ExternalEvent.wait", "ExternalEvent.reset"),
        *("graph_task_group_begin", f"{fia}.out", "graph_task_group_end"),
        "synchronize",
        *("graph_task_update_begin", f"{fia}.out", "graph_task_update_end"),
        "ExternalEvent.record",
    ]
    options = usage.operators[-1].kwargs
    assert options["actual_seq_lengths"] == [1, 2, 3, 4]
    assert options["actual_seq_lengths_kv"] == [5, 130, 1, 1]
    assert len(options["block_table"]) == 4 and not options["block_table"][2:].any()


HUGE = accel.Capacity(sequences=2048, tokens=4097, max_query_len=8, max_kv_len=128)


@pytest.mark.parametrize(
    ("name", "capacity"),
    [
        ("ASCEND_ATB", DECODE),
        ("ASCEND_FUSION", DECODE),
        ("TORCH_SDPA", DECODE),
        ("ASCEND_FIA", HUGE),
    ],
)
def test_what_a_graph_cannot_follow_is_refused(simulate, name, capacity):
    backend = backend_on(simulate(), name)
    assert backend.supports_capture == (name == "ASCEND_FIA")
    batch, cache = cached_batch(backend, [1], [5])
    plan, inputs = backend.plan(batch, capacity), (*inputs_for(backend, [1], [1])[:3], cache)
    with pytest.raises(accel.UnsupportedError, match=f"{name} cannot.*capture"):
        captured(lambda: plan.run(*inputs))
    assert_same(plan.run(*inputs), expected_for(backend, batch, *inputs))
