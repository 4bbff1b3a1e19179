"""The kinds of attention in a model, as an engine would serve them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import accel
from accel.errors import one_line
from accel.runtime.models.skeleton import HEAD_COUNTS, Site, read_skeleton

HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "d_kv")
WIDTHS = ("embed_dim", "hidden_size", "d_model", "n_embd", "dim")
KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
CROSS = re.compile("cross|encoder_attn|encdec", re.IGNORECASE)
TOWER = re.compile("vision|visual|audio|encoder", re.IGNORECASE)
BIAS = re.compile("relative_(attention|position)_(bias|num_buckets)|rel_pos|relative_k")
STATE_TYPES = ("linear_attention", "mamba", "conv")
COMPRESSED_TYPES = ("compressed_sparse_attention", "heavily_compressed_attention")
# What only these models' code says, and neither their configs nor their layers.
CAUSAL_TOWERS = ("clip_text_model", "clipseg_text_model", "metaclip_2_text_model")
WITH_ALIBI = ("bloom", "mpt")
WITH_SPANS = ("gemma3", "shieldgemma2", "paligemma")
WITH_KEYS_AS_VALUES = ("deepseek_v4",)


@dataclass(frozen=True)
class Kind:
    """`spec` is `None` if accel has none for these layers, and `role` then says why."""

    role: str
    spec: accel.AttentionSpec | None
    count: int
    paths: tuple[str, ...]


def kinds_of(name: str, given: Mapping[str, Any]) -> tuple[list[Kind], str | None]:
    """With a remark if the config alone was read. `given` are fields of a paged spec."""
    skeleton = read_skeleton(name)
    stored = str(skeleton.config.get("dtype") or skeleton.config.get("torch_dtype"))
    given = {"dtype": torch.float16 if stored == "float16" else torch.bfloat16, **given}
    paths: dict[tuple[str, accel.AttentionSpec | None], list[str]] = defaultdict(list)
    for site in skeleton.sites:
        for role, spec in _specs(site, skeleton.config, given):
            paths[role, spec].append(re.sub(r"\b\d+\b", "*", site.path))
    if not paths:
        cause = f" ({skeleton.unbuilt})" if skeleton.unbuilt else ""
        raise accel.UnsupportedError(f"found no attention layer in {name}{cause}")
    kinds = [Kind(*key, len(own), tuple(dict.fromkeys(own))) for key, own in paths.items()]
    return kinds, skeleton.unbuilt


def _specs(
    site: Site, model: Mapping[str, Any], given: Mapping[str, Any]
) -> list[tuple[str, accel.AttentionSpec | None]]:
    if not site.is_attention or (not site.own and site.layer_type in STATE_TYPES):
        return [(f"{site.name or site.layer_type} is no softmax attention", None)]
    if site.layer_type == "indexed_attention" and not site.fact("index_topk"):
        return [("attention over chosen blocks of a cache has no spec", None)]
    try:
        forms = list(_forms(site, model))
        for _, fields in forms:
            accel.AttentionSpec(**fields, dtype=torch.float16)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error) if isinstance(error, ValueError) else one_line(error)
        return [(f"{site.name or 'attention'} is not understood: {cause}", None)]
    return [(role, accel.AttentionSpec(**own | _fitting(own, given))) for role, own in forms]


def _fitting(fields: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A cache's fields are for the layers that have one, and a tree is for decoders."""
    unfit = ["block_size", "kv_dtype", "has_mask"] if fields["layout"] != "paged" else []
    unfit += ["has_mask"] * (fields["attn_type"] != "decoder")
    return {key: value for key, value in given.items() if key not in unfit}


def _forms(site: Site, model: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A role, and a spec's fields but for its dtypes. Latent attention has two."""
    kind, (heads, kv_heads, size) = _attn_type(site, model), _heads(site)
    fields: dict[str, Any] = {
        "attn_type": kind,
        "layout": "packed" if kind == "encoder" else "paged",
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_size": size,
        "value_head_size": site.fact("v_head_dim"),
        "scale": _scale(site, size),
        "softcap": site.fact("attn_logit_softcapping", "attention_logits_soft_cap") or None,
        "has_sinks": site.own.get("sinks") is not None,
        "has_key_indices": bool(site.fact("index_topk")),
    }
    role = {"encoder_decoder": "cross-attention"}.get(kind, kind)
    if kind != "encoder_decoder":
        fields |= _visibility(site, model, kind)
        if _has_bias(site):
            fields |= {"layout": "dense", "has_mask": True, "has_spans": False}
            role += " with a learned bias"
    if kind == "decoder" and (rank := site.fact("kv_lora_rank")):
        latent = {"latent": True, "num_kv_heads": 1, "value_head_size": rank}
        yield (
            "latent decoder",
            fields | latent | {"head_size": rank + site.fact("qk_rope_head_dim")},
        )
        if not fields["has_key_indices"]:  # which are into the latent cache
            yield "its prefill", fields | {"layout": "packed", "num_kv_heads": heads}
    elif site.config.get("model_type") in WITH_KEYS_AS_VALUES:
        # Its window and its compressed keys are then all picked by index.
        is_picked = site.layer_type in COMPRESSED_TYPES
        picks = {"has_key_indices": is_picked, "window": None if is_picked else fields["window"]}
        yield "latent decoder", fields | picks | {"latent": True}
    else:
        yield role, fields


def _has_bias(site: Site) -> bool:
    facts = *site.own.items(), *site.config.items()
    return any(BIAS.match(key) and value is not None and value is not False for key, value in facts)


def _attn_type(site: Site, model: Mapping[str, Any]) -> str:
    own, family = site.own, site.config.get("model_type")
    if own.get("is_cross_attention") or CROSS.search(site.name + site.path.rpartition(".")[2]):
        return "encoder_decoder"
    if family in CAUSAL_TOWERS or (_has_images(site, model) and "is_causal" in own):
        return "decoder"
    is_causal = next((own[key] for key in ("is_causal", "is_decoder") if key in own), None)
    if is_causal is None:
        is_causal = site.config.get("is_decoder")
    if is_causal is None and not TOWER.search(site.path):
        is_causal = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (not own and _generates(model))
    return "decoder" if is_causal else "encoder"


def _generates(model: Mapping[str, Any]) -> bool:
    """A guess from the config: most models that transformers does not know are language models."""
    classes = model.get("architectures") or model.get("_class_name")
    return not classes or bool(re.search("CausalLM|LMHead|Generation|Chat", str(classes)))


def _heads(site: Site) -> tuple[int, int, int]:
    """Query heads, KV heads, and the size of a key."""
    if not isinstance(heads := site.fact(*HEAD_COUNTS), int):
        raise ValueError("its heads are not stated")
    if groups := site.own.get("num_key_value_groups"):
        kv_heads = heads // groups
    else:
        kv_heads = site.fact(*KV_HEAD_COUNTS) or (1 if site.fact("multi_query") else heads)
    if site.fact("kv_lora_rank"):
        return heads, kv_heads, site.fact("qk_nope_head_dim") + site.fact("qk_rope_head_dim")
    if size := site.fact(*HEAD_SIZES, "attention_head_dim"):
        return heads, kv_heads, size
    if not (width := site.fact(*WIDTHS)):
        raise ValueError("its head size is not stated")
    return heads, kv_heads, width // heads


def _scale(site: Site, size: int) -> float:
    """Exactly what the model passes, since it is part of the key of tuning results."""
    usual = float(size**-0.5)
    if isinstance(scaling := site.own.get("scaling"), float):
        return scaling
    if isinstance(scale := site.own.get("scale", site.own.get("softmax_scale")), float):
        return usual if scale > 1 or math.isclose(scale, usual) else scale  # some divide by it
    return float((site.config.get("query_pre_attn_scalar") or size) ** -0.5)


def _visibility(site: Site, model: Mapping[str, Any], kind: str) -> dict[str, Any]:
    config, layer_type = site.config, site.layer_type
    if "sliding_window" in site.own:
        window = site.own["sliding_window"]
    elif site.own.get("attention_type") == "local":
        window = config.get("window_size")
    else:
        slides = "sliding" in layer_type if layer_type else config.get("use_sliding_window", True)
        window = config.get("sliding_window") if slides else None
    has_alibi = config.get("alibi") or config.get("position_embedding_type") == "alibi"
    fields = {
        "window": window if isinstance(window, int) and window > 0 else None,
        "has_alibi": bool(has_alibi) or config.get("model_type") in WITH_ALIBI,
    }
    if kind != "decoder":
        return fields
    if layer_type == "chunked_attention":
        fields["chunk"] = config.get("attention_chunk_size")
    if config.get("use_bidirectional_attention") == "vision":  # Gemma 4, in its local layers
        return fields | dict.fromkeys(("has_spans", "window_in_spans"), bool(fields["window"]))
    return fields | {"has_spans": _has_images(site, model)}


def _has_images(site: Site, model: Mapping[str, Any]) -> bool:
    return model.get("model_type") in WITH_SPANS and not TOWER.search(site.path)
