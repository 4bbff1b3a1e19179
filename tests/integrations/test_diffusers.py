"""Tiny random diffusion models give the same output through accel."""

import copy
import pickle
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


def sana():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "caption_channels": 8}
    sizes |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 4}
    model = diffusers.SanaTransformer2DModel(
        in_channels=4, out_channels=4, num_layers=1, cross_attention_dim=8, **sizes
    )
    return model, {"hidden_states": torch.randn(2, 4, 4, 4)}


def pixart():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "cross_attention_dim": 8}
    model = diffusers.PixArtTransformer2DModel(num_layers=1, sample_size=4, **sizes)
    return model, {"hidden_states": torch.randn(2, 4, 4, 4)}


@pytest.fixture
def calls(monkeypatch):
    calls = []
    spy = lambda *a, **k: calls.append(1) or accel.attention(*a, **k)  # noqa: E731
    monkeypatch.setattr(drop_in, "attention", spy)
    return calls


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


def runner(make):
    model, inputs = make()
    text = torch.randn(2, 7, 8) * TEXT_MASK[..., None]
    return model, lambda: model.eval()(
        **inputs, encoder_hidden_states=text, timestep=torch.ones(2)
    )[0]


@torch.no_grad()
def test_8_bit_products_are_permitted_only_where_and_while_asked_for(monkeypatch):
    permitted, (model, run) = [], runner(wan)

    def spy(*arguments, **options):
        permitted.append(options["matmul_dtype"])
        return accel.attention(*arguments, **options)

    monkeypatch.setattr(drop_in, "attention", spy)
    with pytest.raises(accel.InvalidInputError, match="matmul_dtype"):
        integration.enable(model, matmul_dtype=torch.int8)
    for dtype in (torch.float8_e4m3fn, None):
        integration.enable(model, matmul_dtype=dtype)
        run()
    assert permitted == [torch.float8_e4m3fn] * 2 + [None] * 2


@pytest.mark.parametrize("make", [flux, wan, unet])
@torch.no_grad()
def test_switching_on_and_off(make, calls):
    model, run = runner(make)
    pipeline, expected = SimpleNamespace(components={"model": model, "scheduler": None}), run()
    integration.enable(pipeline), integration.enable(model)
    assert_close(run(), expected)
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


@torch.no_grad()
def test_linear_attention_is_left_alone(calls):
    model, run = runner(sana)
    expected = run()
    integration.enable(model)
    assert_close(run(), expected)
    assert len(calls) == 1


@torch.no_grad()
def test_layers_of_other_kinds_are_routed_or_named(calls, caplog):
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
    from diffusers.models.embeddings import AttentionPooling
    from diffusers.models.transformers.transformer_kandinsky import Kandinsky5Attention

    x, kandinsky, wan_vae = torch.randn(1, 3, 8), Kandinsky5Attention(8, 4), WanAttentionBlock(8)
    layers = torch.nn.ModuleList([kandinsky, wan_vae, AttentionPooling(2, 8)])
    integration.enable(layers)
    kandinsky(x), wan_vae(torch.randn(1, 8, 1, 2, 2))
    assert len(calls) == 2
    assert "do not run on accel: 1 AttentionPooling." in caplog.text


@pytest.mark.parametrize(("make", "compile_first"), [(flux, False), (wan, True)])
@torch.no_grad()
def test_compiled_blocks(make, compile_first):
    model, run = runner(make)
    expected, operators = run(), []

    def backend(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    steps = [
        lambda: integration.enable(model),
        lambda: model.compile_repeated_blocks(backend=backend, fullgraph=True),
    ]
    for step in steps[::-1] if compile_first else steps:
        step()
        assert_close(run(), expected)
    assert operators.count("accel.attention.default") == 2


def cache(model):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 2),
        current_timestep_callback=lambda: 1,
    )
    diffusers.apply_pyramid_attention_broadcast(model, config)
    return "pyramid_attention_broadcast"


def skip_scores(model):
    config = diffusers.hooks.LayerSkipConfig(
        [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False
    )
    diffusers.hooks.apply_layer_skip(model, config)
    return "layer_skip_hook"


@pytest.mark.parametrize(("add_hooks", "served"), [(cache, 3), (skip_scores, 2)])
@pytest.mark.parametrize("accel_first", [False, True])
@torch.no_grad()
def test_diffusers_hooks_come_and_go(add_hooks, served, accel_first, calls):
    model, run = runner(pixart)
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model)
    plain, name = run(), add_hooks(model)
    hooked = run(), run()
    registry.remove_hook(name)
    if accel_first:
        integration.enable(model)
    add_hooks(model)
    integration.enable(model)
    assert_close((run(), run()), hooked)
    integration.disable(model)
    assert_close((run(), run()), hooked)
    assert len(calls) == served
    integration.enable(model)
    registry.remove_hook(name)
    assert_close(run(), plain)
    assert len(calls) == served + 2


@torch.no_grad()
def test_a_copy_stays_on_accel(calls):
    layer, x = diffusers.models.attention_processor.Attention(8), torch.randn(1, 3, 8)
    integration.enable(layer)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    integration.disable(layer)
    assert_close([each(x) for each in copies], [layer(x)] * 2)
    assert len(calls) == 2


def test_disable_never_undoes_another_change_of_class():
    layer = diffusers.models.attention_processor.Attention(8)
    integration.enable(layer)
    layer.__class__ = type("Sharded", (type(layer),), {})
    with pytest.raises(accel.UnsupportedError, match="Sharded got a new class"):
        integration.disable(layer)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradient_checkpointing(compiled):
    model, run = runner(wan)
    weight = model.patch_embedding.weight
    expected = torch.autograd.grad(run().mean(), weight)
    integration.enable(model)
    model.enable_gradient_checkpointing()
    if compiled:
        model.compile(backend="eager", fullgraph=True)
    assert_close(torch.autograd.grad(run().mean(), weight), expected)
