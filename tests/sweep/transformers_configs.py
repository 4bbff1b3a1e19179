"""Tiny configs, made by shrinking each architecture's default one."""

import re
from functools import partial

from transformers import CONFIG_MAPPING, PreTrainedConfig

LAYERS = r"(num|n)_(?!feature|mel|conv)(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth|layers"
# The first pattern that matches a field gives its size. No field is made larger.
COUNTS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": 128,
    r"(\w+_)?(experts_per_tok(en)?|top_?k(_experts)?)": 2,
    r"n_group|topk_group": 1,
    r"(\w+_)?experts": 4,
    r"(\w+_)?(intermediate|ffn|ff|mlp|inner|feed_?forward)(_hidden)?(_size|_dim)?(_mlp)?": 32,
    r"max_source_positions": 16,
    r"max_position_embeddings|n_positions": 512,
    r"sliding_window(_size)?|attention_chunk_size|attention_window": 4,
}
WIDTHS = {
    r"(\w+_)?(key_value|kv)_heads|num_query_groups": 2,
    r"(\w+_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(\w+_)?head_(dim|size)|d_kv|d_head|kv_channels": 16,
    r"(\w+_)?(hidden|embed|embedding|projection|model)_(size|dim)|d_model|n_embd|(emb_)?dim": 64,
    r"\w+_rank|hidden_size_per_layer_input": 16,
}
# For fields whose default is None, though the model needs a value.
UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "vocab_size": 128}
UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "pad_token_id": 0}
MAMBA = {r"mamba_(n_|num_)heads": 8, r"mamba_(d_head|head_dim)": 16, r"\w*(state|chunk_size)": 16}
MULTIMODAL_ROPE = r"(qwen2\w*_(vl|omni)|glm(4v|_image|_ocr)\w*|paddleocr_vl)_text"
IMAGES = {"image_size": 32, "patch_size": 8}


def tiny_configs(name):
    """Makers of configs, from the smallest to those that keep more of the default."""
    for layers, sizes in (
        (2, MAMBA | COUNTS | WIDTHS | IMAGES),
        (4, COUNTS | {r"(\w+_)?(key_value|kv)_heads": 4} | dict(list(WIDTHS.items())[1:])),
        (None, COUNTS | WIDTHS),
        (1, COUNTS),
    ):
        yield partial(lambda *args: shrunk(CONFIG_MAPPING[name](), *args), layers, sizes)


def shrunk(config, layers, sizes):
    fields, changes = vars(config), {}
    depth = getattr(config, "num_hidden_layers", None)
    if layers:
        sizes = {r"num_(kv_shared|nextn_predict|mtp)_layers": 0, LAYERS: layers} | sizes
    for key, value in fields.items():
        size = next((n for pattern, n in sizes.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, PreTrainedConfig):
            changes[key] = shrunk(value, layers, sizes)
        elif type(value) is int and size is not None:
            changes[key] = min(value, size)
        elif value is None and key in UNSET and sizes.keys() >= IMAGES.keys():
            changes[key] = UNSET[key]
        elif type(value) is int and re.search("token_(id|index)$", key) and value >= 128:
            changes[key] = 0 if key.startswith("pad") else 100 + len(key) % 28
        elif layers and isinstance(value, list | tuple) and len(value) == depth > layers:
            kinds = [each for i, each in enumerate(value) if each not in value[:i]]
            changes[key] = (kinds * layers)[:layers]  # each kind of layer stays, if there is room
        elif key == "depths" and isinstance(value, list | tuple):
            changes[key] = [min(each, 2) for each in value]
    if "kv_lora_rank" in fields and "num_attention_heads" in changes:  # latent attention
        changes["num_key_value_heads"] = changes["num_attention_heads"]
        changes.pop("head_dim", None), changes.pop("qk_head_dim", None)
    rope = fields.get("rope_parameters") or {}
    has_sections = "mrope_section" in rope or re.match(MULTIMODAL_ROPE, config.model_type)
    if has_sections and sizes.keys() & WIDTHS.keys():
        is_whole = rope.get("partial_rotary_factor", 1) == 1
        changes["rope_parameters"] = rope | {"mrope_section": [2, 3, 3] if is_whole else [2, 1, 1]}
    return type(config)(**changes)
