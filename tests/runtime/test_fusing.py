"""Layers are replaced for what they compute, however it is written."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama as llama

import accel
from accel.runtime import ARWorker
from accel.runtime.models.fusing import FULLY_FUSED
from tests.runtime.tiny import GROUPED, generated, prompt, tiny


def unused_operators(family, monkeypatch):
    model, ids, seen, serve = tiny(family, **GROUPED), prompt(9), set(), accel.ops.serve
    monkeypatch.setattr(accel.ops, "serve", lambda *call: seen.add(call[0]) or serve(*call))
    worker = ARWorker(model, platform=accel.get_platform("cpu"), num_blocks=4)
    request = worker.submit(ids, max_tokens=3)
    worker.run()
    assert request.tokens == generated(model, ids, 3)
    return set(accel.ops.__all__) - seen


@pytest.mark.parametrize("family", FULLY_FUSED)
def test_an_upstream_edit_that_keeps_the_function_keeps_the_fusion(monkeypatch, caplog, family):
    def norm(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)

    def mlp(self, states):
        return self.down_proj(self.up_proj(states) * self.act_fn(self.gate_proj(states)))

    def rotate_half(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", norm)
    monkeypatch.setattr(llama.LlamaMLP, "forward", mlp)
    monkeypatch.setattr(llama, "rotate_half", rotate_half)
    assert unused_operators(family, monkeypatch) == set() and "slower" not in caplog.text


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1000)) * self.up_proj(x))


def other_epsilon(self, x):
    return F.rms_norm(x, self.weight.shape, self.weight, 2 * self.variance_epsilon)


def scaled_layer(self, x, **rest):
    x = x + self.self_attn(hidden_states=self.input_layernorm(x), **rest)[0]
    return x + 1.001 * self.mlp(self.post_attention_layernorm(x))


@pytest.mark.parametrize(
    ("owner", "name", "edit", "lost"),
    [
        (llama.LlamaMLP, "forward", clamped_mlp, {"silu_and_mul"}),
        (llama.LlamaRMSNorm, "forward", other_epsilon, {"rms_norm", "fused_add_rms_norm"}),
        (llama.LlamaDecoderLayer, "forward", scaled_layer, {"fused_add_rms_norm"}),
        (llama, "rotate_half", lambda x: x.flip(-1), {"rotary_embedding"}),
    ],
)
def test_another_function_is_left_alone_with_a_warning(
    monkeypatch, caplog, owner, name, edit, lost
):
    monkeypatch.setattr(owner, name, edit)
    assert unused_operators("llama", monkeypatch) == lost
    assert all(operator in caplog.text for operator in lost)
