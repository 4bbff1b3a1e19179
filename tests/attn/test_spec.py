import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch

import accel
from accel.attn.spec import parse_dtype
from tests.support import make_spec

REQUIRED = {"layout": "dense", "num_heads": 8, "head_size": 64, "dtype": torch.float16}


def test_equal_layers_give_equal_specs():
    brief = accel.AttentionSpec(attn_type=" Encoder-Decoder ", **REQUIRED)
    spelt_out = accel.AttentionSpec(
        attn_type=accel.AttentionType.ENCODER_DECODER,
        num_kv_heads=np.int64(8),
        value_head_size=64,
        scale=0.125,
        has_mask=np.False_,
        **REQUIRED,
    )
    assert len({brief, spelt_out, pickle.loads(pickle.dumps(brief))}) == 1


def test_a_spec_is_frozen_and_needs_its_type_and_keywords():
    with pytest.raises(dataclasses.FrozenInstanceError):
        make_spec("dense").window = 3
    with pytest.raises(TypeError, match="attn_type"):
        accel.AttentionSpec(**REQUIRED)
    with pytest.raises(TypeError):
        accel.AttentionSpec("decoder", **REQUIRED)


@pytest.mark.parametrize(
    "fields",
    [
        {"attn_type": "causal"},
        {"attn_type": None},
        {"layout": "ragged"},
        {"num_heads": 0},
        {"num_heads": 4.0},
        {"num_heads": True},
        {"num_kv_heads": 3},
        {"num_kv_heads": 8},
        {"head_size": "64"},
        {"value_head_size": -1},
        {"dtype": torch.int8},
        {"dtype": torch.float8_e4m3fn},
        {"dtype": "bf16"},
        {"scale": math.nan},
        {"scale": 10**400},
        {"scale": torch.tensor(1.0)},
        {"window": 0},
        {"window": -1},
        {"window": (3, 0)},
        {"window": 4, "attn_type": "encoder_decoder"},
        {"softcap": 0},
        {"softcap": math.inf},
        {"has_mask": "no"},
        {"has_mask": True, "layout": "packed", "attn_type": "encoder_decoder"},
        {"kv_dtype": torch.int8},
        {"kv_dtype": torch.float8_e5m2, "layout": "paged"},
        {"kv_dtype": "fp8", "layout": "paged"},
        {"matmul_dtype": torch.int8},
        {"latent": 1},
        {"value_head_size": 65, "latent": True},
        {"has_key_indices": 2048},
        {"has_spans": True},
        {"has_spans": True, "layout": "packed", "attn_type": "encoder"},
        {"window_in_spans": True, "layout": "packed"},
        {"chunk": 0},
        {"chunk": 8, "attn_type": "encoder"},
        {"has_alibi": "yes"},
        {"sparse_block": 32},
        {"sparse_block": 64, "layout": "packed"},
        {"requires_grad": True, "layout": "paged"},
        {"return_lse": 1},
        {"block_size": 16},
        {"block_size": 0, "layout": "paged"},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_a_bad_field_is_named(fields):
    with pytest.raises(accel.InvalidInputError, match=next(iter(fields))):
        make_spec(**{"layout": "dense"} | fields)


def test_the_text_of_a_spec_is_stable():
    """Tuning files are keyed by it."""
    assert str(make_spec("dense")) == "dense decoder float32 heads=4/2 head_size=64"
    spec = make_spec("paged", value_head_size=32, scale=0, window=1, has_sinks=True, block_size=8)
    assert str(spec) == (
        "paged decoder float32 heads=4/2 head_size=64 "
        "value_head_size=32 scale=0.0 window=1 has_sinks block_size=8"
    )


def test_dtype_names():
    assert {parse_dtype(text) for text in ("bf16", " BFloat16", torch.bfloat16)} == {torch.bfloat16}
    with pytest.raises(accel.InvalidInputError, match="fp16, bf16"):
        parse_dtype("int4")
