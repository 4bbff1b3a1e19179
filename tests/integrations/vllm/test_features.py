"""Real vLLM with each feature that few models have: on a GPU under graphs, or else on the CPU.

On the CPU, where vLLM's own backends lack most of these, transformers is the only judge.
"""

from importlib.util import find_spec

import pytest
import torch

if not find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

from tests.integrations.vllm import harness, tiny

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.models
FP8 = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True}
SCALES = {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": FP8}
IMAGES = {
    "skip_tokenizer_init": False,
    "limit_mm_per_prompt": {"image": 2, "video": 0},
    "disable_chunked_mm_input": True,  # as vLLM sets it on a GPU
}
OPTIONS = {
    "fp8": {"kv_cache_dtype": "fp8", "hf_overrides": {"quantization_config": SCALES}},
    "gemma3": IMAGES,
    "gemma4": IMAGES,
    "mla_fp8": {"kv_cache_dtype": "fp8", "speculative_config": harness.NGRAM},
    "sparse": {"block_size": 64},  # the indexer's
}
OWN = {"alibi": "TRITON_ATTN", "gemma3": "TRITON_ATTN", "gemma4": "TRITON_ATTN"}
SPECS = {
    "fp8": ["kv_dtype=float8_e4m3fn"],
    "alibi": ["has_alibi"],
    "chunks": ["paged decoder"],  # vLLM makes each chunk a sequence
    "gemma3": ["window=40 block_size=16 has_spans", "head_size=64 block_size=16 has_spans"],
    "gemma4": ["window_in_spans"],
    "mla": ["latent", "packed decoder", "packed encoder_decoder"],
    "mla_fp8": ["kv_dtype=float8_e4m3fn latent"],
    "sparse": ["latent has_key_indices"],
}
FAULTS = {
    "fp8": {"attn_implementation": "eager"},
    "alibi": {"change": tiny.without_alibi},
    "chunks": {"attention_chunk_size": 2 * tiny.CHUNK},
    "gemma3": {"change": tiny.without_spans},
    "gemma4": {"change": tiny.without_spans},
    "mla": {"change": tiny.without_rotary_keys},
    "mla_fp8": {"change": tiny.without_rotary_keys},
    "sparse": {"index_topk": 2048},
}
MARKS = dict.fromkeys(["mla_fp8", "sparse"], pytest.mark.gpu)  # vLLM refuses them on the CPU
each_feature = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in SPECS]
)


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """Starts those that the selected tests need."""
    items = [item for item in request.session.items if item.module is request.module]
    items = [item for item in items if ON_GPU or not item.get_closest_marker("gpu")]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in items))
    folder = tmp_path_factory.mktemp("features")
    engines = harness.Engines.on_gpu(folder) if ON_GPU else harness.Engines.on_cpu(folder)
    for name in names:
        options = OPTIONS.get(name, {})
        if ON_GPU:
            engines.start(engines.add(name, name, attention_backend="CUSTOM", **options))
            own = {"attention_backend": OWN.get(name)}
            engines.start(engines.add(f"own-{name}", name, **own, **options))
        else:
            engines.add(name, name, **options)
    if not ON_GPU:
        engines.start(*names, **harness.ON_CPU, REPLACE_CPU_ATTN="1")
    engines.wait(360 if ON_GPU else 1500)
    return engines


@each_feature
def test_it_agrees(engines, name):
    if ON_GPU:
        engines.assert_agrees(name)
    else:
        engines.assert_is_exact(name)


@each_feature
def test_the_comparison_would_notice_its_lack(engines, name):
    engines.assert_would_notice(name, **FAULTS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sparse"])
def test_the_same_picks_give_the_same_results(engines, name):
    """transformers' indexer is not in fp8 and picks a few other keys, so it judges loosely."""
    ratio, _ = harness.error_ratios(engines.difference(name), engines.own_error(name))
    print(f"{name}: {ratio:.2f} of vLLM's own error from vLLM's own")
    assert ratio < 0.5


@each_feature
def test_it_reached_accel_with_prefix_hits(engines, name):
    specs = engines.counted(name, "spec")
    print(name, *engines.counted(name, "backend"), *engines.counted(name, "planned"), sep=", ")
    assert all(any(words in spec for spec in specs) for words in SPECS[name]), specs
    assert engines.result(name)["cached"] >= 320
    if ON_GPU and name != "chunks":  # vLLM keeps those out of full graphs
        assert engines.result(name)["served"]["replays"] >= harness.NEW_TOKENS // 4
