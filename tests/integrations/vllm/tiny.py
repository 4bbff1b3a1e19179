"""Small models with random weights, on which attention matters, and their exact results."""

import random

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.integrations.vllm import pictures

VOCABULARY = pictures.WORDS  # so few that n-gram drafts are often right
WINDOW, BLOCK, CHUNK = 40, 16, 64
SCALES = {"k": [1.5 / 448, 1 / 448], "v": [1.2 / 448, 2 / 448]}  # small, so that some saturate
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "max_position_embeddings": 2048,
}
DECODER = SHAPE | {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": ("llama", DECODER | {"head_dim": 128}),
    "softcap": (
        "gemma2",
        DECODER
        | MIXED
        | {"head_dim": 64, "query_pre_attn_scalar": 64, "attn_logit_softcapping": 4.0},
    ),
    "sinks": ("granite_swa", DECODER | MIXED | {"attention_multiplier": 0.125}),
    "encoder": ("bert", SHAPE),
}
LLAMA4 = {
    "head_dim": 64,
    "attention_chunk_size": CHUNK,
    "no_rope_layers": [1, 0],
    "interleave_moe_layer_step": 3,
    "intermediate_size_mlp": 256,
    "use_qk_norm": False,
}
DEEPSEEK = {"num_key_value_heads": 8, "q_lora_rank": 128, "first_k_dense_replace": 2}
INDEXER = {
    "index_topk": 512,
    "indexer_types": ["full", "shared"],
    "indexer_rope_interleave": True,  # which transformers takes for granted, and vLLM does not
}
GEMMA = DECODER | MIXED | {"head_dim": 64}
MODELS = CONFIGS | {
    "fp8": CONFIGS["llama"],
    "alibi": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 512, "n_head": 8, "n_layer": 2}),
    "chunks": ("llama4_text", DECODER | LLAMA4),
    "gemma3": ("gemma3", pictures.gemma3(GEMMA | {"query_pre_attn_scalar": 64})),
    "gemma4": ("gemma4", pictures.gemma4(GEMMA | {"hidden_size_per_layer_input": 0})),
    "mla": ("deepseek_v3", DECODER | DEEPSEEK),
    "mla_fp8": ("deepseek_v3", DECODER | DEEPSEEK),
    "eagle": CONFIGS["llama"],
    "sparse": ("glm_moe_dsa", DECODER | DEEPSEEK | INDEXER),
}
LAST_NORMS = ("model.norm.weight", "language_model.norm.weight", "ln_f.weight")


def save(name, folder):
    kind, fields = MODELS[name]
    model = _auto_class(name).from_config(transformers.AutoConfig.for_model(kind, **fields))
    generator = torch.Generator().manual_seed(0)
    for path, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if name == "eagle" and path.endswith(("embed_tokens.weight", "model.norm.weight")):
            weight.data = noise.sign() if weight.ndim == 2 else weight  # see `save_drafter`
        elif "sinks" in path:
            weight.data = 4 + noise
        elif path.endswith(LAST_NORMS):  # or tied embeddings would repeat the last token
            weight.data = noise.sign() - int(kind in ("gemma2", "gemma3"))  # which add 1
        elif path.endswith("q_norm.weight") and "language_model" in path:
            weight.data.fill_(1 if kind == "gemma3" else 2 / len(weight) ** 0.5)
        elif "embed" in path and weight.ndim == 2 and "proj" not in path:
            weight.data = 0.02 * noise
            if len(weight) == pictures.VOCABULARY:  # so that it never writes an image's marks
                weight.data[VOCABULARY:] /= 10
        elif weight.ndim == 2:  # scores of deviation 2, so that a few keys get most of the weight
            gain = 2 if any(word in path for word in ("q_proj", "q_b_proj", "query.")) else 1
            weight.data = gain * noise / weight.shape[1] ** 0.5
    model.bfloat16().save_pretrained(folder)
    if change := {"fp8": _with_scales, "gemma3": _as_published}.get(name):
        path = folder / "model.safetensors"
        save_file(change(load_file(path)), path, {"format": "pt"})
    if name in pictures.PLACEHOLDERS:
        pictures.processor(name).save_pretrained(folder)
    if name == "encoder":  # vLLM pools only with a tokenizer, though the prompts are ids
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCABULARY))]
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(
            folder
        )


def save_drafter(target, folder):
    """An EAGLE drafter that is its target again, which reads each embedding and no state.

    It lacks the first norm and the last, which change nothing of the model "eagle" but a length.
    """
    saved = load_file(f"{target}/model.safetensors")
    weights = {path.removeprefix("model."): weight for path, weight in saved.items()}
    del (
        weights["layers.0.input_layernorm.weight"],
        weights["norm.weight"],
        weights["lm_head.weight"],
    )
    weights["fc.weight"] = torch.eye(size := SHAPE["hidden_size"], 2 * size).bfloat16()
    transformers.AutoConfig.from_pretrained(target).save_pretrained(folder)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _as_published(weights):
    """vLLM knows the tower's weights only by the names that they have in Google's checkpoints."""
    old = "vision_tower.vision_model."
    return {path.replace("vision_tower.", old): weight for path, weight in weights.items()}


def _with_scales(weights):
    return weights | {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor(values)
        for layer in range(2)
        for kind, values in (SCALES | {"q": [8 / 448] * 8}).items()  # FlashAttention's q is fp8
    }


def _over_fp8(module, q, k, v, mask, **options):
    scales = (torch.tensor(SCALES[kind], device=q.device)[:, None, None] for kind in "kv")
    k, v = (
        (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        for x, scale in zip((k, v), scales, strict=True)
    )
    return sdpa_attention_forward(module, q, k, v, mask, **options)


transformers.AttentionInterface.register("over_fp8", _over_fp8)


def without_alibi(model):
    build = model.transformer.build_alibi_tensor
    model.transformer.build_alibi_tensor = lambda *args, **named: 0 * build(*args, **named)


def without_spans(model):
    def as_text(module, args, named):
        return args, {name: 0 * x if "token_type" in name else x for name, x in named.items()}

    model.register_forward_pre_hook(as_text, with_kwargs=True)


def without_rotary_keys(model):
    for layer in model.model.layers:
        layer.self_attn.kv_a_proj_with_mqa.weight[model.config.kv_lora_rank :] = 0


def load(name, folder, device, **changes):
    changes = {"attn_implementation": "over_fp8" if name == "fp8" else "eager"} | changes
    model = _auto_class(name).from_pretrained(folder, dtype=torch.float32, **changes)
    return model.to(device).eval().requires_grad_(False)


def _auto_class(name):
    return transformers.AutoModel if name == "encoder" else transformers.AutoModelForCausalLM


def prompts(prefix):
    """Most begin alike, and the others have lengths around a block's edge and far past it."""
    draw = random.Random(0)

    def ids(count):
        return draw.choices(range(3, VOCABULARY), k=count)

    shared = ids(prefix)
    alike = [shared + ids(draw.randint(1, 60)) for _ in range(20)]
    return alike + [ids(count) for count in (1, BLOCK - 1, BLOCK, BLOCK + 1, 130, prefix + 77)]


def with_a_wrong_block(prompt):
    return prompt[:-BLOCK] + [(token + 1) % VOCABULARY for token in prompt[-BLOCK:-1]] + prompt[-1:]


def logprobs(model, prompts, tokens, expanded=None):
    """Of each token, given the prompt and the tokens before it.

    `expanded` are the prompts with their images' tokens, if they have any.
    """
    rows, kind = [], model.config.model_type
    for prompt, own, new in zip(prompts, expanded or prompts, tokens, strict=True):
        ids = torch.tensor([own + new], device=model.device)
        images = pictures.inputs(kind, prompt, ids[:, :-1]) if expanded else {}
        output = model(ids[:, :-1], logits_to_keep=len(new), use_cache=False, **images)
        logits = output.logits[0].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[0, -len(new) :, None])[:, 0])
    return torch.stack(rows).cpu()


def embeddings(model, prompts):
    """The first token's last state, at length 1."""
    rows = [model(torch.tensor([ids], device=model.device))[0][0, 0] for ids in prompts]
    return torch.nn.functional.normalize(torch.stack(rows), dim=-1).cpu()
