"""Each trap of transformers' attention interface, on tiny random models."""

import copy

import pytest
import torch
import torch.nn.functional as F

import accel

transformers = pytest.importorskip("transformers")
integration = accel.integrations.transformers
integration.register()
attend = transformers.AttentionInterface()["accel"]

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.4,
    "pad_token_id": 0,
    "eos_token_id": None,
}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 1},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def tiny(family="llama", **fields):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | fields)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="accel").eval()


def assert_like_eager(model, compute):
    model.set_attn_implementation("accel")
    with integration.record() as calls:
        actual = compute()
    model.set_attn_implementation("eager")
    assert calls
    torch.testing.assert_close(actual, compute(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 3])
def test_generation(family, cache, padding):
    model, ids = tiny(family), torch.randint(1, 99, (2, 7))
    ids[0, :padding] = 0
    options = {"cache_implementation": cache, "max_new_tokens": 5, **WITH_LOGITS}

    def logits():
        return model.generate(ids, attention_mask=ids != 0, **options).logits

    assert_like_eager(model, logits)


def test_chunked_prefill():
    model, ids = tiny(), torch.randint(1, 99, (1, 9))

    def logits():
        return model.generate(ids, prefill_chunk_size=5, max_new_tokens=1, **WITH_LOGITS).logits

    assert_like_eager(model, logits)


def test_a_callers_own_mask_may_look_ahead():
    model, ids, bias = tiny(), torch.randint(1, 99, (1, 6)), torch.randn(1, 1, 6, 6)
    assert_like_eager(model, lambda: model(ids, attention_mask=bias).logits)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_gradients(family):
    model, ids = tiny(family).train(), torch.randint(1, 99, (2, 6))
    weights = list(model.model.layers[0].self_attn.parameters())
    assert_like_eager(model, lambda: torch.autograd.grad(model(ids, labels=ids).loss, weights))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_do_not_mix(grad, use_cache):
    model, ids, starts = tiny("mistral"), torch.randint(1, 99, (1, 9)), torch.tensor([0, 3, 9])
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    with torch.set_grad_enabled(grad):
        packed = model(
            ids,
            position_ids=positions,
            cu_seq_lens_q=starts,
            cu_seq_lens_k=starts,
            use_cache=use_cache,
        )
        apart = torch.cat([model(ids[:, :3]).logits, model(ids[:, 3:]).logits], 1)
    torch.testing.assert_close(packed.logits, apart, atol=1e-4, rtol=1e-4)


def ramp(queries, keys, **options):
    """Each output is the mean index of the keys that its query saw."""
    values = torch.arange(float(keys)).view(1, 1, keys, 1)
    layer = torch.nn.Module()
    out, _ = attend(layer, torch.zeros(1, 1, queries, 1), values, values, None, **options)
    return out.flatten().tolist()


@pytest.mark.parametrize("with_bias", [False, True])
def test_packed_causality_is_aligned_at_each_end(with_bias):
    starts = {"cu_seq_lens_q": torch.tensor([0, 2, 3]), "cu_seq_lens_k": torch.tensor([0, 3, 5])}
    bias = torch.zeros(1, 1, 3, 5) if with_bias else None
    assert ramp(3, 5, position_bias=bias, **starts) == pytest.approx([0.5, 1, 3.5])


def test_without_a_mask_causality_is_aligned_at_the_start():
    assert ramp(2, 5) == [0, 0.5]
    assert ramp(3, 2) == [0, 0.5, 0.5]
    assert ramp(1, 5) == pytest.approx([2])
    assert ramp(2, 5, is_causal=False) == pytest.approx([2, 2])


def test_windows_without_a_mask():
    assert ramp(4, 4, sliding_window=2) == [0, 0.5, 1.5, 2.5]
    assert ramp(4, 4, sliding_window=(0, 1), is_causal=False) == [0.5, 1.5, 2.5, 3]


def test_autocast_and_a_broadcast_batch_are_as_in_torch():
    q, k, v = torch.randn(1, 2, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out, _ = attend(torch.nn.Module(), q, k, v, None, is_causal=False)
        expected = F.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(out, expected.transpose(1, 2), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("padding", [0, 3])
def test_top_k_attention(family, padding, monkeypatch):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    sizes |= {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6}
    sizes |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "first_k_dense_replace": 2}
    sizes |= {"index_topk": 4, "index_head_dim": 8, "index_n_heads": 8}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.randint(1, 99, (2, 11)),
    )
    ids[0, :padding] = 0

    def indices_alone(*tensors, mask, **options):
        """transformers' mask repeats the indices, and would hide their loss."""
        return accel.attention(*tensors, **options)

    def logits():
        return model.generate(ids, attention_mask=ids != 0, max_new_tokens=4, **WITH_LOGITS).logits

    assert_like_eager(model, logits)
    monkeypatch.setattr(integration.calls, "attention", indices_alone)
    assert_like_eager(model, logits)


@pytest.mark.parametrize(
    "keyword",
    [{"dropout": 0.1}, {"indices": torch.ones(1)}, {"block_indices": 1}, {"output_attentions": 1}],
)
def test_what_accel_lacks_is_refused(keyword):
    with pytest.raises(accel.UnsupportedError, match=next(iter(keyword))):
        ramp(2, 2, **keyword)


def test_dropout_matters_only_in_training():
    model, ids = tiny(attention_dropout=0.5), torch.ones(1, 3, dtype=torch.int64)
    assert model(ids).logits.isfinite().all()
    with pytest.raises(accel.UnsupportedError, match="dropout"):
        model.train()(ids)


def test_a_model_that_never_calls_us_is_refused():
    config = transformers.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1, n_head=2)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.raises(accel.UnsupportedError, match="BloomForCausalLM"):
        model.set_attn_implementation("accel")
    assert model.config._attn_implementation == "eager"
    with pytest.raises(accel.UnsupportedError, match="never call accel"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="accel")


def test_a_model_that_knows_only_additive_masks():
    config = transformers.PegasusXConfig(
        vocab_size=99, d_model=32, encoder_layers=1, decoder_layers=1, init_std=0.4, block_size=4
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="accel")
    ids = torch.randint(3, 99, (1, 6))
    assert_like_eager(model.eval(), lambda: model(ids, decoder_input_ids=ids).logits)


def test_a_switch_reaches_parts_that_copied_the_config():
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model, ids = transformers.T5Model(config).eval(), torch.ones(1, 2, dtype=torch.int64)
    for name, layers in (("accel", 3), ("eager", 0)):
        model.set_attn_implementation(name)
        with integration.record() as calls:
            model(ids, decoder_input_ids=ids)
        assert len(calls) == layers


@pytest.mark.parametrize("own_config", [False, True])
def test_one_model_never_changes_another(own_config):
    class Config(transformers.LlamaConfig):
        pass

    class Custom(transformers.LlamaForCausalLM):
        _supports_sdpa = False

    kind = Config if own_config else transformers.LlamaConfig
    custom, ids = Custom(kind(**SIZES, attn_implementation="accel")), torch.randint(1, 99, (1, 6))
    plain, masks = tiny(), []
    for model in (plain, copy.deepcopy(custom)):
        model.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
        )
        assert_like_eager(model, lambda model=model: model(ids).logits)
    assert masks[0] is None and masks[2].dtype is torch.float32
    assert "accel" not in custom.config.to_json_string()


def git(**options):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2}
    vision = small | {"image_size": 8, "patch_size": 4}
    config = transformers.GitConfig(vocab_size=200, vision_config=vision, **small, **options)
    return transformers.GitModel(config).eval()


def test_layers_that_stay_off_accel_are_named(caplog):
    model = git(attn_implementation="accel")
    assert "do not run on accel: 1 GitSelfAttention." in caplog.text
    ids, image = torch.randint(1, 99, (1, 5)), torch.randn(1, 3, 8, 8)
    assert_like_eager(model, lambda: model(ids, pixel_values=image).last_hidden_state)
    caplog.clear()
    model = git()
    assert "accel" not in caplog.text
    model.set_attn_implementation("accel")
    assert "do not run on accel: 1 GitSelfAttention." in caplog.text


def test_a_switch_of_one_part_leaves_the_others():
    model = git()
    model.set_attn_implementation({"vision_config": "accel"})
    assert model.config._attn_implementation == "eager"
    model.set_attn_implementation({"": "eager"})
    assert model.config.vision_config._attn_implementation == "accel"


def test_a_sink_for_each_token_is_refused():
    with pytest.raises(accel.UnsupportedError, match=r"a sink for each token.*eager"):
        ramp(3, 3, sinks=torch.zeros(1, 1, 3, 1))


def test_attention_weights_asked_for_in_the_config_are_refused():
    model, ids = tiny(output_attentions=True), torch.ones(1, 3, dtype=torch.int64)
    with pytest.raises(accel.UnsupportedError, match="output_attentions"):
        model(ids)
    assert model(ids, output_attentions=False).attentions is None


@pytest.mark.parametrize("starts", [[0, 2], [1, 3], [0, 4, 3], []])
def test_wrong_sequence_starts_are_refused(starts):
    with pytest.raises(accel.InvalidInputError, match="must rise from 0"):
        ramp(3, 3, cu_seq_lens_q=torch.tensor(starts))


@torch.no_grad()
def test_a_model_that_drops_queries_unless_the_name_is_sdpa():
    fields = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8}
    fields |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    fields |= {"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    config = transformers.AutoConfig.for_model("gemma4_text", **SIZES | fields)
    model, ids = transformers.Gemma4ForCausalLM(config).eval(), torch.randint(1, 99, (1, 7))
    assert_like_eager(model, lambda: model(ids, logits_to_keep=3).logits)


@torch.no_grad()
def test_a_model_compiles_whole_and_is_still_recorded():
    model, ids = tiny("gemma2"), torch.randint(1, 99, (2, 6))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with integration.record() as expected_calls:
        expected = [model(ids).logits for _ in range(2)]
    with integration.record() as calls:
        torch.testing.assert_close([compiled(ids).logits for _ in range(2)], expected)
    assert calls == expected_calls and len(calls) == 2


def test_packed_sequences_compile():
    values, starts = torch.arange(5.0).view(1, 1, 5, 1), torch.tensor([0, 3, 3, 5])
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    out, _ = compiled(torch.nn.Module(), values * 0, values, values, cu_seq_lens_q=starts)
    assert out.flatten().tolist() == pytest.approx([0, 0.5, 1, 3, 3.5])


def test_attention_weights_are_refused_where_a_layer_keeps_the_keyword():
    config = transformers.FalconConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model, ids = transformers.FalconModel(config).eval(), torch.ones(1, 3, dtype=torch.int64)
    model.set_attn_implementation("accel")
    with pytest.raises(accel.UnsupportedError, match="output_attentions"):
        model(ids, output_attentions=True)
    model.set_attn_implementation("eager")
    assert model(ids, output_attentions=True).attentions[0].shape == (1, 2, 3, 3)
