"""What vLLM's own classes make of the backend before a model runs. `.ci/run vllm` runs this."""

import subprocess
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import accel
from accel.integrations import vllm as plugin

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
USUAL = {
    "head_size": 128,
    "dtype": torch.float16,
    "kv_cache_dtype": "auto",
    "block_size": 16,
    "attn_type": "decoder",
    "device_capability": None,
    **dict.fromkeys(
        ["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False
    ),
}
MLA = {"use_mla": True, "head_size": 576}
FEATURES = [{"has_sink": True}, {"has_sliding_window": True}, {"dtype": torch.bfloat16}]
FEATURES += [{"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True}, {"use_mm_prefix": True}]
FEATURES += [MLA, MLA | {"use_sparse": True}]


def reasons(change):
    return plugin.AccelBackend.validate_configuration(**USUAL | change)


@pytest.mark.parametrize(
    "change",
    [
        *FEATURES,
        {"head_size": 80, "block_size": 48},
        {"use_non_causal": True},
        {"attn_type": "encoder_only"},
        {"attn_type": "encoder_decoder"},
    ],
    ids=str,
)
def test_what_accel_serves_is_accepted(change):
    assert reasons(change) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "not in fp8_e5m2"),
        ({"kv_cache_dtype": "bfloat16"}, "model's torch.float16 or in fp8, not in bfloat16"),
        (MLA | {"use_sparse": True, "kv_cache_dtype": "fp8_ds_mla"}, "rows pack scales"),
        (MLA | {"has_sliding_window": True}, "sliding window"),
        (MLA | {"use_pcp": True}, "PCP"),
        ({"block_size": 24}, "block_size"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"use_sparse": True}, "sparse"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_rswa": True}, "R-SWA"),
    ],
    ids=str,
)
def test_the_rest_is_refused_with_a_reason(change, words):
    assert words in "; ".join(reasons(change))


@pytest.mark.parametrize("change", FEATURES, ids=str)
def test_the_answers_follow_a_named_backends_capabilities(plain_backend, monkeypatch, change):
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", plain_backend)
    assert reasons({}) == []
    assert reasons(change)


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "not in int8_per_token_head"),
        ({"kv_cache_dtype": "bfloat16"}, "model's torch.float32 or in fp8, not in bfloat16"),
        ({"dual_chunk_attention_config": {}}, "does not know dual_chunk_attention_config"),
    ],
    ids=str,
)
def test_a_layers_argument_is_never_dropped(argument, words):
    with pytest.raises(accel.UnsupportedError, match=words):
        plugin.AccelBackend.get_impl_cls()(4, 64, 0.125, **argument)


def test_vllms_subclass_of_a_layer_is_what_runs():
    cross = type("Cross", (plugin.AccelBackend.get_impl_cls(),), {})
    layer = cross(4, 64, 0.125, attn_type="encoder_decoder")
    assert type(layer) is cross and layer.spec.is_cross


def test_a_layer_does_not_keep_a_cache_that_vllm_has_dropped():
    layer, rows = plugin.AccelBackend.get_impl_cls()(4, 64, 0.125), torch.ones(2, 4, 64)
    with torch.inference_mode():
        cache = torch.zeros(3, 4, 16, 128)
        layer.do_kv_cache_update(None, rows, 2 * rows, cache, torch.tensor([17]))
    assert cache[1, :, 1].sum() == cache.sum() == 4 * 64 * 3
    storage = StorageWeakRef(cache.untyped_storage())
    del cache
    assert storage.expired()


@pytest.mark.skipif(not entry_points(name="accel"), reason="accel is not installed")
def test_the_entry_point_offers_the_backend_and_loads_none_of_it():
    code = """
import sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Names
load_general_plugins()
assert [name for name in Names if name.is_overridden()] == [Names.CUSTOM]
assert not [name for name in sys.modules if name.startswith("accel.integrations.vllm.")]
assert Names.CUSTOM.get_class().__name__ == "AccelBackend"
"""
    subprocess.run([sys.executable, "-c", code], check=True)
