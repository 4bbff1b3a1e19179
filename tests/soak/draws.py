"""Random specs and steps. Each follows from its generator alone."""

import math
from typing import NamedTuple

import torch

import accel

FP8 = torch.float8_e4m3fn
EDGES = (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257)
HEAD_SIZES = (*[64, 128] * 4, 256, 256, 16, 32, 72, 80, 96, 112, 192, 512)
WAYS = {
    "dense": ("run",),
    "packed": ("plan", "plan", "update"),
    "paged": ("plan", "update", "device_values", "on_device", "on_device"),
}


class Step(NamedTuple):
    """`way` is how it is planned, and `stores` how a cache lies in memory."""

    query_lens: list[int]
    kv_lens: list[int]
    shared_keys: int
    way: str
    stores: str


def draw_spec(rng, dtypes):
    def chance(p):
        return rng.random() < p

    layout = rng.choice(["dense", "packed", "paged", "paged", "paged"])
    kind = rng.choice(["decoder"] * 4 + ["encoder", "encoder_decoder"])
    is_dense, is_paged, is_decoder = layout == "dense", layout == "paged", kind == "decoder"
    kv_heads, size = rng.choice([1, 2, 3, 4, 8]), rng.choice(HEAD_SIZES)
    fields = {
        "num_heads": kv_heads * rng.choice([1, 1, 2, 3, 4, 4, 5, 7, 8, 16 // min(kv_heads, 2)]),
        "num_kv_heads": kv_heads,
        "head_size": size,
        "value_head_size": 128 if size == 192 else size,
    }
    if chance(0.12):
        heads = rng.choice([8, 16, 20, 32, 64, 128])
        fields = {"num_heads": heads, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512}
        fields |= {"latent": True, "has_key_indices": chance(0.4)}
    # Each option, whether this layer may have it, and its value.
    options = {
        "scale": (True, fields["head_size"] ** -0.5 * rng.uniform(0.5, 1.3)),
        "softcap": (True, rng.choice([2.0, 30.0, 50.0])),
        "has_sinks": (True, True),
        "return_lse": (True, True),
        "has_alibi": (True, True),
        "window": (kind != "encoder_decoder", rng.choice([1, 7, 64, 128, 129, 500, 1024, 4096])),
        "has_mask": (is_dense or kind != "encoder_decoder", True),
        "chunk": (is_decoder, rng.choice([1, 48, 64, 100, 512, 2048])),
        "has_spans": (is_decoder and not is_dense, True),
        "sparse_block": (is_dense, rng.choice([64, 128])),
        "has_key_indices": (chance(0.3), True),
        "latent": (chance(0.2), True),
        "matmul_dtype": (chance(0.5), FP8),
    }
    share = rng.choice([0.05, 0.2, 0.2, 0.5])  # few options reach the most kernels
    fields |= {name: value for name, (may, value) in options.items() if may and chance(share)}
    if fields.get("has_spans"):
        fields["window_in_spans"] = chance(0.3)
    if is_paged:
        fields["block_size"] = rng.choice([16, 16, 16, 16, 1, 1, 4, 12, 32, 64, 64, 128, 256])
        fields["kv_dtype"] = rng.choice([None, None, None, FP8, FP8, torch.int8])
    return accel.AttentionSpec(layout=layout, attn_type=kind, dtype=rng.choice(dtypes), **fields)


def draw_step(rng, spec, large_share):
    is_large = rng.random() < large_share
    if spec.layout == "dense":
        keys = _length(rng, 6000 if is_large else 600)
        queries = rng.choice([keys, keys, _length(rng, 4000 if is_large else 300), 1])
        count = rng.randint(1, 3)
        query_lens, kv_lens = [queries] * count, [keys] * count
    else:
        query_lens, kv_lens = (_engine_lengths if is_large else _small_lengths)(rng)
    query_lens, kv_lens = _within_budget(spec, query_lens, kv_lens)
    shared = 0
    if spec.layout == "paged" and rng.random() < 0.25:
        shared = rng.choice([2048, 4096] if is_large else [32, 256, 1024])
        shared -= shared % spec.block_size
        kv_lens = [shared + keys for keys in kv_lens]
    stores = rng.choice(["apart", "apart", "side_by_side", "heads_first"])
    return Step(query_lens, kv_lens, shared, rng.choice(WAYS[spec.layout]), stores)


def _length(rng, most):
    if rng.random() < 0.3:
        return min(rng.choice(EDGES), most)
    return round(math.exp(rng.uniform(math.log(most) / 3, math.log(most))))


def _small_lengths(rng):
    """With empty sequences, and more queries than keys."""
    count, longest = rng.randint(1, 6), rng.choice([1, 1, 4, 16, 300, 300])
    queries = [_length(rng, longest) * (rng.random() > 0.08) for _ in range(count)]
    keys = [rng.choice([n, n + _length(rng, 1500), _length(rng, 1500)]) for n in queries]
    return queries, [n * (rng.random() > 0.04) for n in keys]


def _engine_lengths(rng):
    """Decodes or drafts, beside some prompts or chunks of them."""
    count, context = rng.choice([(1, 131072), (8, 32768), (48, 8192), (256, 2048), (0, 8192)])
    drafts = rng.choice([1, 1, 1, 2, 4, 16, 32])
    prompts = [_length(rng, 4096) for _ in range(rng.choice([0, 0, 1, 4]) if count else 6)]
    queries = [drafts] * rng.randint(-(-count // 2), count) + prompts
    if rng.random() < 0.5:
        rng.shuffle(queries)
    return queries, [
        n + rng.choice([_length(rng, context), rng.randrange(context)]) for n in queries
    ]


def _within_budget(spec, query_lens, kv_lens):
    """REFERENCE takes each query of a top-k layer by itself, and all scores in float64."""
    most_queries = 96 if spec.has_key_indices else 4096
    queries = [min(n, most_queries) for n in query_lens]
    width = spec.head_size + spec.value_head_size

    def is_too_much():
        scores = sum(n * m for n, m in zip(queries, kv_lens, strict=True)) * spec.num_heads
        stored = sum(kv_lens) * spec.num_kv_heads + 4 * sum(queries) * spec.num_heads
        return scores * width > 2e11 or stored * width > 1 << 27

    while is_too_much():
        queries, kv_lens = ([-(-n // 2) for n in lens] for lens in (queries, kv_lens))
    return queries, kv_lens
