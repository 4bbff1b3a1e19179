"""Small models with random weights, on which attention matters, and their exact results."""

import random

import torch
import transformers

VOCABULARY = 32  # so few that n-gram drafts are often right
WINDOW, BLOCK = 40, 16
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


def save(name, folder):
    kind, fields = CONFIGS[name]
    model = _auto_class(name).from_config(transformers.AutoConfig.for_model(kind, **fields))
    generator = torch.Generator().manual_seed(0)
    for path, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if "sinks" in path:
            weight.data = 4 + noise
        elif path == "model.norm.weight":  # or tied embeddings would repeat the last token
            weight.data = noise.sign() - int(kind == "gemma2")  # which adds 1
        elif "embed" in path and weight.ndim == 2:
            weight.data = 0.02 * noise
        elif weight.ndim == 2:  # scores of deviation 2, so that a few keys get most of the weight
            gain = 2 if "q_proj" in path or "query" in path else 1
            weight.data = gain * noise / weight.shape[1] ** 0.5
    model.bfloat16().save_pretrained(folder)
    if name == "encoder":  # vLLM pools only with a tokenizer, though the prompts are ids
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(5, VOCABULARY))]
        transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(
            folder
        )


def load(name, folder, device, **changes):
    model = _auto_class(name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **changes
    )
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


def logprobs(model, prompts, tokens):
    """Of each token, given the prompt and the tokens before it."""
    rows = []
    for prompt, new in zip(prompts, tokens, strict=True):
        ids = torch.tensor([prompt + new], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(new), use_cache=False).logits[0].float()
        rows.append(logits.log_softmax(-1).gather(1, ids[0, -len(new) :, None])[:, 0])
    return torch.stack(rows).cpu()


def embeddings(model, prompts):
    """The first token's last state, at length 1."""
    rows = [model(torch.tensor([ids], device=model.device))[0][0, 0] for ids in prompts]
    return torch.nn.functional.normalize(torch.stack(rows), dim=-1).cpu()
