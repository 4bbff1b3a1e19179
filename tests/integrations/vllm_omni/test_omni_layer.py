"""The backend inside vLLM-Omni's real `Attention` layer, against its own SDPA backend."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import accel

pytest.importorskip("vllm_omni", reason="runs in the lane: .ci/run vllm-omni")

from vllm_omni.diffusion.attention.backends.abstract import (
    AttentionMetadata,
    PackedPaddingMetadata,
    QueryRange,
)
from vllm_omni.diffusion.attention.backends.registry import DiffusionAttentionBackendEnum
from vllm_omni.diffusion.attention.layer import Attention
from vllm_omni.diffusion.attention.selector import get_attn_backend_for_capability
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import build_attention_config
from vllm_omni.platforms import current_omni_platform
from vllm_omni.plugins import load_omni_general_plugins

BATCH, TOKENS, HEADS, SIZE = 2, 150, 4, 32
OWN_PATHS = {member: member.get_path() for member in DiffusionAttentionBackendEnum}


@pytest.fixture(autouse=True)
def platform(monkeypatch):
    """vLLM-Omni has no platform for the CPU. Its others resolve a chosen name in these steps."""

    def resolve(cls, selected_backend, head_size, allow_trtllm_default=True):
        cls.validate_diffusion_attn_backend(selected_backend)
        return DiffusionAttentionBackendEnum[selected_backend.upper()].get_path()

    load_omni_general_plugins()
    own = type(current_omni_platform)
    monkeypatch.setattr(own, "get_diffusion_attn_backend_cls", classmethod(resolve))
    monkeypatch.setenv("DIFFUSION_ATTENTION_BACKEND", "ACCEL")


def layer(causal=False, chosen=None, ring_degree=1, **options):
    config = SimpleNamespace(
        diffusion_attention_config=build_attention_config(chosen),
        parallel_config=SimpleNamespace(ring_degree=ring_degree),
        diffusion_kv_cache_dtype=options.pop("kv_cache_dtype", None),
    )
    with set_current_diffusion_config(config):
        return Attention(HEADS, SIZE, causal, softmax_scale=0.25, **options)


def qkv(queries=TOKENS, keys=TOKENS, kv_heads=HEADS):
    return torch.randn(BATCH, queries, HEADS, SIZE), *torch.randn(2, BATCH, keys, kv_heads, SIZE)


def sdpa(tensors, mask=None, causal=False):
    """vLLM-Omni's own backend. Its CUDA path is plain torch, so it runs here."""
    own = layer(causal).sdpa_fallback
    return own.forward_cuda(*tensors, AttentionMetadata(attn_mask=mask))


def test_loading_the_plugin_adds_a_name_and_overrides_none():
    accel.integrations.vllm_omni.register()  # plugins may be loaded twice
    assert {member: member.get_path() for member in OWN_PATHS} == OWN_PATHS
    assert [x.name for x in DiffusionAttentionBackendEnum if x not in OWN_PATHS] == ["ACCEL"]


def test_it_is_chosen_by_the_variable_or_for_one_role():
    assert layer().attn_backend.get_name() == "ACCEL"
    chosen = {"default": "TORCH_SDPA", "per_role": {"cross": "accel"}}
    names = [layer(chosen=chosen, role=x).attn_backend.get_name() for x in ("self", "cross")]
    assert names == ["SDPA", "ACCEL"]
    config = build_attention_config()
    assert get_attn_backend_for_capability("self", config).supports_attention_mask()


MASKS = {
    "none": lambda keys: None,
    "padding": lambda keys: torch.arange(keys) < torch.tensor([[keys], [9]]),
    "integer padding": lambda keys: (torch.arange(keys) < torch.tensor([[5], [keys]])).long(),
    "float padding": lambda keys: (torch.arange(keys) < torch.tensor([[5], [keys]])).float(),
    "queries by keys": lambda keys: torch.rand(TOKENS, keys) < 0.7,
    "four axes": lambda keys: torch.rand(BATCH, 1, TOKENS, keys) < 0.7,
    "bias": lambda keys: torch.randn(1, HEADS, TOKENS, keys),
}


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(("keys", "kv_heads"), [(TOKENS, HEADS), (77, 2)])
def test_masks_agree_with_sdpa(kind, keys, kv_heads):
    tensors, mask = qkv(keys=keys, kv_heads=kv_heads), MASKS[kind](keys)
    found = layer(num_kv_heads=kv_heads)(*tensors, AttentionMetadata(attn_mask=mask))
    assert_close(found, sdpa(tensors, mask))


def test_causal_layers_agree_with_sdpa():
    tensors, padding = qkv(), MASKS["padding"](TOKENS)
    assert_close(layer(True)(*tensors), sdpa(tensors, causal=True))
    both = padding[:, None, None] & torch.ones(TOKENS, TOKENS).bool().tril()
    assert_close(layer(True)(*tensors, AttentionMetadata(padding)), sdpa(tensors, both))


def test_joint_keys_are_not_joined_twice():
    tensors, (q, k, v) = qkv(), qkv(7, 7)
    metadata = AttentionMetadata(joint_query=q, joint_key=k, joint_value=v)
    attention = layer()
    assert_close(
        attention(*tensors, metadata), attention.sdpa_fallback.forward_cuda(*tensors, metadata)
    )


@pytest.mark.parametrize("causal", [False, True])
def test_trailing_padding_is_hidden_without_a_mask(causal):
    tensors, starts = qkv(), torch.tensor([0, 101, TOKENS], dtype=torch.int32)
    seen = torch.ones(1, 1, TOKENS, TOKENS).bool()
    wanted = sdpa(tensors, (seen.tril() if causal else seen) & (torch.arange(TOKENS) < 101))
    packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    padding = PackedPaddingMetadata(101, 101, starts[:2], starts[:2])
    for metadata in (
        AttentionMetadata(extra={"valid_kv_length": 101, **packed}),
        AttentionMetadata(extra=packed, packed_padding=padding),
    ):
        assert_close(layer(causal)(*tensors, metadata), wanted)


@pytest.mark.parametrize("spans", [[(10, 40), (90, 140)], None])
def test_spans_and_ranges_of_queries_agree_with_their_mask(spans):
    q, k, v = qkv()
    seen = torch.ones(1, 1, TOKENS, TOKENS).bool().tril()
    for start, end in spans or ():
        seen[..., start:end, start:end] = True
    wanted, attention = sdpa((q, k, v), seen), layer(causal=spans is None)
    spans = spans and [spans] * BATCH
    assert_close(attention(q, k, v, AttentionMetadata(full_attn_spans=spans)), wanted)
    assert_close(attention(q, k, v, AttentionMetadata(seen, full_attn_spans=spans)), wanted)
    rows, ranges = [*range(20), *range(80, 120)], (QueryRange(0, 20, 0), QueryRange(20, 60, 80))
    shard = AttentionMetadata(full_attn_spans=spans, query_ranges=ranges)
    assert_close(attention(q[:, rows], k, v, shard), wanted[:, rows])
    shard.attn_mask = MASKS["padding"](TOKENS)
    with pytest.raises(accel.UnsupportedError, match="attn_mask of four axes"):
        attention(q[:, rows], k, v, shard)


@pytest.mark.parametrize("valid", [TOKENS, 140])
@pytest.mark.parametrize("block", [64, 128])
def test_a_block_mask_agrees_with_sdpa_on_the_same_tokens(block, valid):
    tensors, count = qkv(), -(-TOKENS // block)
    blocks = (torch.rand(BATCH, HEADS, count, count) < 0.4) | torch.eye(count).bool()
    seen = blocks.repeat_interleave(block, 2).repeat_interleave(block, 3)[..., :TOKENS, :TOKENS]
    extra = {"block_mask": blocks, "sparse_block": block, "valid_kv_length": valid}
    found = layer()(*tensors, AttentionMetadata(extra=extra))
    assert_close(found, sdpa(tensors, seen & (torch.arange(TOKENS) < valid)))
    with pytest.raises(accel.InvalidInputError, match="sparse_block"):
        layer()(*tensors, AttentionMetadata(extra={"block_mask": blocks}))


def test_it_compiles_whole():
    tensors, mask = qkv(), MASKS["padding"](TOKENS)
    compiled = torch.compile(layer().attention.forward, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*tensors, AttentionMetadata(mask)), sdpa(tensors, mask))


def test_what_cannot_be_served_is_refused_as_the_model_is_built():
    with pytest.raises(accel.UnsupportedError, match="ring attention"):
        layer(ring_degree=2)
    with pytest.raises(accel.UnsupportedError, match="qkv_layout='BSND', got 'BNSD'"):
        layer(qkv_layout="BNSD")
    with pytest.raises(accel.UnsupportedError, match="does not take sparsity"):
        layer().attn_impl_cls(HEADS, SIZE, 1.0, backend_kwargs={"sparsity": 0.5})
    with pytest.raises(ValueError, match="ACCEL does not support kv_cache_dtype='fp8'"):
        layer(kv_cache_dtype="fp8")
