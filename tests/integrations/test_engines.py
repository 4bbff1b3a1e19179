"""What can be checked of the backends for SGLang and vLLM-Omni without either package."""

import importlib
import sys
import tomllib
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import accel
from accel.integrations.engines import Engine
from accel.integrations.sglang.support import check_arguments, check_batch, layer_spec
from accel.integrations.vllm_omni.calls import attend

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def pretend(monkeypatch, package, version):
    """An engine that has a version and nothing else."""
    module = ModuleType(package)
    module.__version__ = version
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, module)


@pytest.mark.parametrize(
    ("group", "package"),
    [("sglang.srt.plugins", "sglang"), ("vllm_omni.general_plugins", "vllm_omni")],
)
def test_an_entry_point_never_stops_an_unknown_engine(group, package, monkeypatch, caplog):
    pretend(monkeypatch, package, "7.0.1")
    module, name = PROJECT["entry-points"][group]["accel"].split(":")
    monkeypatch.delitem(sys.modules, f"{module}.backend", raising=False)
    getattr(importlib.import_module(module), name)()
    assert "and this is 7.0.1, so it offers no backend" in caplog.text
    assert f"{module}.backend" not in sys.modules


def test_an_older_engine_is_refused_and_a_newer_one_gets_a_warning(monkeypatch, caplog):
    engine = Engine(title="Some", package="some", oldest="1.9", newest="1.10")
    pretend(monkeypatch, "some", "1.10.3.post1")
    assert engine.load("tomllib") is tomllib and not caplog.text
    pretend(monkeypatch, "some", "1.8.0")
    with pytest.raises(accel.UnsupportedError, match=r"1\.9 to 1\.10, and this is 1\.8\.0; upgr"):
        engine.load("tomllib")
    pretend(monkeypatch, "some", "1.11")
    assert engine.load("tomllib") is tomllib and "this is 1.11; compare" in caplog.text
    with pytest.raises(accel.UnsupportedError, match=r"this is 1\.11: ModuleNotFoundError"):
        engine.load("some.moved")
    monkeypatch.delitem(sys.modules, "some")
    with pytest.raises(accel.UnsupportedError, match="Some cannot be imported"):
        engine.load("tomllib")


def sglang_spec(attn_type="decoder", has_tree=False, **changes):
    usual = {
        "tp_q_head_num": 8,
        "tp_k_head_num": 2,
        "qk_head_dim": 64,
        "v_head_dim": 32,
        "scaling": 0.5,
        "logit_cap": 0.0,
        "logit_capping_method": "tanh",
        "sliding_window_size": -1,
        "is_cross_attention": False,
        "attn_type": SimpleNamespace(value=attn_type),
        "pos_encoding_mode": "NONE",
        "xai_temperature_len": -1,
        "use_irope": False,
        "window_anchor_at_start": False,
        "rope_output_dtype": None,
    }
    layer = SimpleNamespace(**usual | changes)
    return layer_spec(layer, dtype=torch.bfloat16, block_size=1, chunk=64, has_tree=has_tree)


def test_an_sglang_layer_becomes_a_spec():
    shape = "bfloat16 heads=8/2 head_size=64 value_head_size=32 scale=0.5"
    assert str(sglang_spec()) == f"paged decoder {shape} block_size=1"
    gemma = sglang_spec(sliding_window_size=4095, logit_cap=50.0)
    assert (gemma.window, gemma.softcap) == (4096, 50.0)
    assert sglang_spec(use_irope=True).chunk == 64
    assert sglang_spec("encoder_only").attn_type == "encoder"
    assert sglang_spec(is_cross_attention=True).is_cross


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"logit_cap": 30.0, "logit_capping_method": "clamp"}, "logit_capping_method='clamp'"),
        ({"pos_encoding_mode": "ALIBI"}, "pos_encoding_mode='ALIBI'"),
        ({"xai_temperature_len": 1024}, "xai_temperature_len"),
        ({"rope_output_dtype": torch.float32}, "float32 queries"),
        ({"has_tree": True, "sliding_window_size": 127}, "trees of drafts with a window"),
        ({"has_tree": True, "use_irope": True}, "or local chunks"),
        ({"attn_type": "prefix"}, "attn_type='prefix'"),
    ],
)
def test_an_sglang_layer_is_refused_by_name(changes, reason):
    with pytest.raises(accel.UnsupportedError, match=reason):
        sglang_spec(**changes)


def test_only_arguments_and_fields_that_are_set_are_refused():
    check_arguments({"score_mod": None, "return_lse": False})
    check_batch(SimpleNamespace(bidir_blocks=None))
    with pytest.raises(accel.UnsupportedError, match="argument q_rope; the argument return_lse"):
        check_arguments({"q_rope": torch.zeros(2), "return_lse": True})
    with pytest.raises(accel.UnsupportedError, match="cross_attention_custom_mask"):
        check_batch(SimpleNamespace(cross_attention_custom_mask=torch.zeros(2)))


def omni_metadata(attn_mask=None, **extra):
    return SimpleNamespace(attn_mask=attn_mask, packed_padding=None, extra=extra)


def test_omnis_mask_of_two_axes_is_padding_and_joins_the_valid_length():
    q, k, v = torch.randn(3, 2, 9, 4, 8)
    padding = (torch.arange(9) < torch.tensor([[9], [4]])).float()
    seen = (padding.bool() & (torch.arange(9) < 7))[:, None, None]
    wanted = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), seen, scale=1)
    found = attend(q, k, v, omni_metadata(padding, valid_kv_length=7), False, 1.0)
    assert_close(found, wanted.transpose(1, 2))


def test_omnis_packed_documents_are_never_mixed():
    tensors, starts = torch.randn(3, 1, 9, 4, 8), torch.tensor([0, 2, 5, 9])
    for extra in ({}, {"valid_kv_length": 9}):
        with pytest.raises(accel.UnsupportedError, match="give an attn_mask"):
            attend(*tensors, omni_metadata(cu_seqlens_k=starts, **extra), False, 1.0)
    with pytest.raises(accel.InvalidInputError, match="from 1 to 9, got 10"):
        attend(*tensors, omni_metadata(valid_kv_length=10), False, 1.0)
