"""The Ascend worker gives the tokens of `generate`, in graphs where it can."""

import pkgutil
from collections import Counter

import pytest
import torch

pytest.importorskip("transformers")

from accel_npu import standin, worker
from tests.npu.machines import each_release
from tests.runtime.tiny import generated, prompt, tiny
from tests.vendor_workers import check_busy_traffic, check_pipelines, check_whisper, tiny_whisper

pytestmark = pytest.mark.filterwarnings("error:this replay follows no update")


def llama(family="llama", dtype=torch.float16):
    """FIA, and so a graph, needs half precision and heads of 64."""
    return tiny(family, head_dim=64, initializer_range=0.1).to(dtype)


def worker_on(platform, model, **options):
    kind = pkgutil.resolve_name(platform.get_omni_ar_worker_cls())
    return kind(model, platform=platform, **{"num_blocks": 4, "max_sequences": 3} | options)


@each_release
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_late_arrivals_shared_prefixes_and_a_full_cache(npu, family):
    model = llama(family)
    served = worker_on(npu, model, token_budget=100)
    check_busy_traffic(served, model)
    can_capture = "ASCEND_FIA" in {each.name for each in served._model.layers.backends.values()}
    assert can_capture == (npu.get_device_version() != "8.2.RC1")
    assert {graph is not None for graph in served._graphs.values()} == {can_capture}


def test_a_step_that_lists_more_pages_than_the_cache_has_leaves_the_graph(npu, monkeypatch):
    served, prefix = worker_on(npu, model := llama(), num_blocks=5), prompt(256)
    served.submit([*prefix, 1], max_tokens=1), served.run()
    served.warm_up()
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", None)
    prompts = [[*prefix, last] for last in (3, 4, 5)]
    requests = [served.submit(ids, max_tokens=3) for ids in prompts]
    served.run()
    assert [request.tokens for request in requests] == [generated(model, x, 3) for x in prompts]


def test_float32_runs_without_graphs(npu):
    served = worker_on(npu, model := tiny("llama"), token_budget=100)
    check_busy_traffic(served, model)
    assert served._graphs and not any(served._graphs.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_whisper(npu, dtype):
    model = tiny_whisper().to(dtype)
    served = worker_on(npu, model, num_blocks=3)
    check_whisper(served, model)
    assert any(served._graphs.values()) == (dtype is torch.float16)


def test_after_warm_up_a_decode_step_is_updates_and_one_replay(simulate):
    served, ids = worker_on(simulate(), model := llama()), prompt(9)
    served.warm_up()
    assert sorted(served._graphs) == [1, 2, 3]
    request = served.submit(ids, max_tokens=5)
    with standin.watch() as prefill:
        served.step()
    with standin.watch() as decode:
        served.run()
    assert request.tokens == generated(model, ids, 5)
    layers = {"npu_rms_norm": 3, "npu_add_rms_norm": 2, "npu_swiglu": 2, "npu_rotary_mul": 4}
    assert layers.items() <= Counter(call.name for call in prefill.operators).items()
    assert [call.name for call in decode.operators] == ["npu_fused_infer_attention_score.out"] * 8
    names = Counter(call.name for call in decode.calls)
    assert (names["NPUGraph.replay"], names["graph"]) == (4, 0)


@pytest.mark.parametrize("cause", ["host read", "MAX_SEQUENCES", "MAX_CACHE_ELEMENTS"])
def test_what_cannot_be_captured_runs_outside_a_graph(npu, monkeypatch, cause):
    model, ids = llama(), prompt(5)
    if cause == "host read":
        model.lm_head.register_forward_hook(lambda _, __, out: out + 0 * out.max().item())
    else:
        monkeypatch.setattr(worker, cause, 0)
    served = worker_on(npu, model)
    request = served.submit(ids, max_tokens=4)
    served.run()
    assert request.tokens == generated(model, ids, 4) and served._graphs == {1: None}


def test_a_cache_in_host_memory_gets_a_tenth_of_it(simulate, monkeypatch):
    platform, block_bytes = simulate(), 2 * 128 * 2 * 2 * 64 * 2
    monkeypatch.setattr(platform, "get_free_memory", lambda _: 30 * block_bytes)
    assert worker_on(platform, llama(), num_blocks=None)._num_blocks == 3


@pytest.mark.models
def test_the_four_pipelines(npu, capsys):
    check_pipelines(capsys)
