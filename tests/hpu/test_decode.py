"""A decode is one compiled graph, whose products stay in bfloat16."""

import contextvars
import logging
import sys

import pytest
import torch

from accel_hpu.backends import decode
from benchmarks import gaudi_counts
from tests.backends.helpers import cached_batch, expected_for, inputs_for
from tests.hpu.support import spy_on_operator, stand_in_compiler
from tests.hpu.test_warm_up import compilations
from tests.support import assert_same, check_paged

BF16 = {"dtype": torch.bfloat16}
LENGTHS = [1] * 3, [1, 700, 129]
KINDS = {
    "plain": {},
    "softcap": {"softcap": 2.0, "window": 200},
    "everything": {
        **{"has_sinks": True, "return_lse": True, "has_alibi": True, "has_mask": True},
        **{"kv_dtype": torch.float8_e4m3fn, "chunk": 300, "has_spans": True},
    },
    "latent": {"latent": True, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512},
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_bucket_is_one_graph(make, graphs, kind):
    backend = make("paged", **BF16, **kind)
    check_paged(backend, *LENGTHS)
    compiled = stand_in_compiler(backend).graphs
    targets = [str(node.target) for graph in compiled for node in graph.graph.nodes]
    assert len(compiled) == 1 + ("kv_dtype" in kind)  # the other quantises the new keys
    assert "index_select" in targets and "scatter_reduce" in targets


def test_keys_and_values_reach_the_kernel_in_bfloat16(make):
    backend, calls = make("paged", **BF16), spy_on_operator()
    check_paged(backend, *LENGTHS)
    [(q, k, v, *_)] = calls
    assert q.shape == (12, 2, 2, 64) and k.shape == v.shape == (12, 2, 128, 64)
    assert q.dtype is k.dtype is v.dtype is torch.bfloat16


def test_a_long_list_is_gathered_in_parts(make, monkeypatch):
    monkeypatch.setattr(decode, "GATHER_BYTES", 5 * 128 * 2 * 128 * 4)
    backend, calls = make("paged"), spy_on_operator()
    check_paged(backend, *LENGTHS)
    assert [len(q) for q, *_ in calls] == [5, 5, 2]


def test_every_bucket_is_compiled_and_serves_any_caller(make, graphs, use_buckets):
    use_buckets("(1, 8, 0)\n(2, 1, [3, 4, 5])")
    backend = make("paged", has_sinks=True, head_size=8)
    batch, cache = cached_batch(backend, [1, 1], [300, 129])
    with compilations(), torch._dynamo.config.patch(recompile_limit=2):
        backend.warm_up(cache)
    compiled = stand_in_compiler(backend).graphs
    assert len(compiled) == 3
    q, k, v, sinks = inputs_for(backend, [2], [2])
    strided, learnt = torch.cat([q, q], -1)[..., :8], torch.nn.Parameter(sinks.bfloat16())
    for mode in (torch.no_grad, torch.inference_mode):
        for given_q, given_sinks in ((q, sinks), (strided, learnt), (q, None)):
            with mode():
                expected = expected_for(backend, batch, q, k, v, cache, given_sinks)
                with compilations():
                    out = backend.plan(batch).run(given_q, k, v, cache, sinks=given_sinks)
                assert_same(out, expected)
    assert len(compiled) == 3


def test_a_step_leaves_nothing_behind_in_torchs_settings(make):
    backend, limit = make("paged"), torch._dynamo.config.recompile_limit
    check_paged(backend, [1], [9])
    variables = len(contextvars.copy_context())
    check_paged(backend, [1], [9])
    assert len(contextvars.copy_context()) == variables
    assert torch._dynamo.config.recompile_limit == limit


def test_it_runs_inside_a_compiled_model(make, graphs):
    backend = make("paged")
    batch, cache = cached_batch(backend, *LENGTHS)
    plan, inputs = backend.plan(batch), inputs_for(backend, [3], [3])[:3]
    expected = expected_for(backend, batch, *inputs, cache)
    layer = torch.compile(lambda *x: plan.run(*x, cache) + 1, backend="aot_eager", fullgraph=True)
    assert_same(layer(*inputs), expected + 1)
    assert len(stand_in_compiler(backend).graphs) == 1


def test_lazy_mode_leaves_graphs_to_the_bridge(without_card, graphs, monkeypatch, request):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    backend = request.getfixturevalue("make")("paged")
    check_paged(backend, *LENGTHS)
    assert not stand_in_compiler(backend).graphs


def test_a_compiler_that_fails_costs_one_warning(without_card, graphs, make, caplog):
    def refuse(graph, inputs):
        raise RuntimeError("no such node")

    sys.modules["habana_frameworks.torch.dynamo.compile_backend.backends"].hpu_backend = refuse
    backend = make("paged")
    for _ in range(2):
        check_paged(backend, *LENGTHS)
    [record] = [r for r in caplog.records if r.name == "accel" and r.levelno == logging.WARNING]
    assert "one operator at a time" in record.message and "no such node" in record.message


@pytest.mark.parametrize(("kv_dtype", "launches"), [(None, 6), (torch.float8_e4m3fn, 7)], ids=str)
def test_a_layer_is_a_few_launches_and_never_waits(without_card, make, graphs, kv_dtype, launches):
    backend = make("paged", kv_dtype=kv_dtype, **BF16)
    counts = gaudi_counts.count_layer(backend, [1] * 5, [2000] * 5)
    assert (counts.launches, counts.waits) == (launches, 0)
    assert counts.float32_bytes < counts.gathered_bytes / 100


def test_the_benchmark_sees_a_wait():
    with gaudi_counts.Counter() as counter:
        torch.ones(1).item()
    assert counter.counts.waits == 1
