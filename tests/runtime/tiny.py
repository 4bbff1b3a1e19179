"""Tiny random models, and what transformers generates with them."""

import torch
import transformers

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 7},
    "gemma2": GROUPED | {"sliding_window": 7, "attn_logit_softcapping": 2.0},
    "gpt_oss": GROUPED | {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1},
    "stablelm": {"num_key_value_heads": 2},
}


def tiny(family, kind=transformers.AutoModelForCausalLM, **fields):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | fields)
    return kind.from_config(config, attn_implementation="eager").eval()


def tiny_whisper(**settings):
    """It takes features shaped `[8, 40]`."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    tokens = {"decoder_start_token_id": 90, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=96,
        d_model=64,
        num_mel_bins=8,
        max_source_positions=20,
        init_std=0.3,
        **tokens,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        lang_to_id={"<|en|>": 91, "<|hi|>": 92},
        task_to_id={"transcribe": 93, "translate": 94},
        no_timestamps_token_id=95,
        suppress_tokens=[2],
        **tokens | settings,
    )
    return model


def prompt(length):
    return torch.randint(2, 99, (length,)).tolist()


def generated(model, ids, max_tokens):
    ids = torch.tensor([ids], device=model.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_tokens}
    return model.generate(ids, do_sample=False, **options)[0, ids.shape[1] :].tolist()
