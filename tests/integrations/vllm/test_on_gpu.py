"""Real vLLM on a GPU, under full graphs and asynchronous scheduling. All engines run at once."""

from importlib.util import find_spec

import pytest
import torch

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

from tests.integrations.vllm import harness, tiny

pytestmark = pytest.mark.gpu
SETTINGS = ["preempted", "piecewise", "self-sized", "ngram", "draft", "eagle"]
DECODERS = ["llama", "softcap", "sinks", *SETTINGS]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    engines = harness.Engines.on_gpu(tmp_path_factory.mktemp("vllm"))
    draft = {"method": "draft_model", "model": engines.model_folder("llama")}

    def start(name, model, variables=None, **options):
        if model == "encoder":
            options |= {"async_scheduling": None, "compilation_config": {"mode": 0}}
        if not name.startswith("own-"):
            options |= {"attention_backend": "CUSTOM"}
        engines.start(engines.add(name, model, **options), **variables or {})

    start("draft", "llama", speculative_config=draft | {"num_speculative_tokens": 3})
    drafter = tiny.save_drafter(engines.model_folder("eagle"), engines.folder / "drafter")
    eagle = {"method": "eagle", "model": drafter, "num_speculative_tokens": 3}
    start("eagle", "eagle", speculative_config=eagle)
    start("own-eagle", "eagle")
    start("ngram", "llama", speculative_config=harness.NGRAM)
    # Here mixed steps run outside graphs, as they do by default.
    start(
        "preempted",
        "llama",
        num_gpu_blocks_override=140,
        compilation_config=harness.graphs("FULL_DECODE_ONLY"),
    )
    pieces = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # which needs no torch.compile
    start("piecewise", "softcap", pieces, compilation_config=harness.graphs("FULL_AND_PIECEWISE"))
    for model in tiny.CONFIGS:
        start(model, model)
        start(f"own-{model}", model)
    engines.wait(360)
    # vLLM sizes this cache from the free memory, and from 0.35 maps it as it grows. It runs alone.
    start("self-sized", "llama", kv_cache_memory_bytes=None, gpu_memory_utilization=0.1)
    engines.wait(180)
    return engines


@pytest.mark.parametrize("name", [*DECODERS, "encoder"])
def test_it_agrees_with_vllms_own_backend(engines, name):
    engines.assert_agrees(name)


def test_the_comparison_would_notice_wrong_attention(engines):
    harness.assert_attention_matters(engines)


@pytest.mark.parametrize("name", DECODERS)
def test_our_kernels_ran_in_graphs_with_prefix_hits(engines, name):
    result, backends = engines.result(name), engines.counted(name, "backend")
    assert backends
    if torch.cuda.get_device_capability() == (9, 0):
        assert backends == {"HOPPER_ATTN"}
        assert engines.counted(name, "planned") == {"on the device"}
    assert result["async"]
    assert result["served"]["replays"] >= harness.NEW_TOKENS // 4
    assert result["cached"] >= 1024


def test_each_kind_of_layer_reached_accel(engines):
    for name, word in (
        ("softcap", "window=40 softcap=4"),
        ("sinks", "has_sinks"),
        ("encoder", "packed"),
    ):
        assert any(word in spec for spec in engines.counted(name, "spec"))


def test_requests_were_preempted(engines):
    assert engines.metric("preempted", "num_preemptions") > 0


def test_ngram_drafts_were_accepted_and_rejected(engines):
    assert 0 < engines.acceptance("ngram") < 1


@pytest.mark.parametrize("name", ["draft", "eagle"])
def test_a_model_that_drafts_for_itself_is_mostly_right(engines, name):
    """Wrong attention in the drafter changes no output, but at most a third is then accepted."""
    assert engines.acceptance(name) > 0.6
