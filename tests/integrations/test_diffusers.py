"""Tiny random diffusion models give the same output through accel."""

from types import SimpleNamespace

import pytest
import torch

import accel
from accel import drop_in

diffusers = pytest.importorskip("diffusers")
integration = accel.integrations.diffusers
TEXT_MASK = torch.arange(7) < torch.tensor([[7], [3]])


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": [4, 4, 8]}
    sizes |= {"joint_attention_dim": 8, "pooled_projection_dim": 8, "in_channels": 4}
    mask = torch.cat([TEXT_MASK, torch.ones(2, 9, dtype=torch.bool)], 1)[:, None, None]
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes), {
        "hidden_states": torch.randn(2, 9, 4),
        "pooled_projections": torch.randn(2, 8),
        "img_ids": torch.randn(9, 3),
        "txt_ids": torch.zeros(7, 3),
        "joint_attention_kwargs": {"attention_mask": mask},
    }


def wan():
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "in_channels": 4,
        "out_channels": 4,
    }
    model = diffusers.WanTransformer3DModel(num_layers=1, text_dim=8, ffn_dim=8, **sizes)
    return model, {"hidden_states": torch.randn(2, 4, 2, 4, 4)}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 8),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, {"sample": torch.randn(2, 4, 8, 8), "encoder_attention_mask": TEXT_MASK}


def runner(make):
    model, inputs = make()
    text = torch.randn(2, 7, 8) * TEXT_MASK[..., None]
    return model, lambda: model.eval()(
        **inputs, encoder_hidden_states=text, timestep=torch.ones(2)
    )[0]


@pytest.mark.parametrize("make", [flux, wan, unet])
@torch.no_grad()
def test_switching_on_and_off(make, monkeypatch):
    calls = []
    spy = lambda *a, **k: calls.append(1) or accel.attention(*a, **k)  # noqa: E731
    monkeypatch.setattr(drop_in, "attention", spy)
    model, run = runner(make)
    pipeline, expected = SimpleNamespace(components={"model": model, "scheduler": None}), run()
    integration.enable(pipeline), integration.enable(model)
    torch.testing.assert_close(run(), expected, atol=1e-5, rtol=1e-5)
    integration.disable(pipeline)
    assert torch.equal(run(), expected)
    assert len(calls) == len(model.attn_processors)


def test_a_processor_that_never_calls_us_is_refused():
    model, run = runner(unet)
    model.set_default_attn_processor()  # the one that multiplies matrices itself
    integration.enable(model)
    with pytest.raises(accel.UnsupportedError, match="AttnProcessor does not call"):
        run()
    with pytest.raises(accel.UnsupportedError, match="none of"):
        integration.enable(torch.nn.Linear(1, 1))
