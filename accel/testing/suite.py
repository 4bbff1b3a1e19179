"""Which cases `accel check` runs. They have few specs, since each can cost a compile."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from accel.testing.case import Case

LAYOUTS = ("dense", "packed", "paged")
TYPES = ("decoder", "encoder", "encoder_decoder")
FORMS = [
    {"dtype": "bf16", "num_heads": 8, "num_kv_heads": 2, "head_size": 128},
    {"dtype": "fp16", "num_heads": 3, "head_size": 64},
    {"dtype": "fp32", "num_heads": 6, "num_kv_heads": 2, "head_size": 32},
]
MORE_FORMS = [
    {"dtype": "bf16", "num_heads": 7, "num_kv_heads": 1, "head_size": 64},
    {"dtype": "fp16", "num_heads": 2, "head_size": 256},
    {"dtype": "bf16", "num_heads": 2, "head_size": 72},
    {"dtype": "bf16", "num_heads": 2, "head_size": 192, "value_head_size": 128},
]
OPTIONS: list[dict[str, Any]] = [
    {},
    {"return_lse": True, "scale": 0.05},
    {"has_sinks": True},
    {"window": 5},
    {"softcap": 2.0},
    {"has_mask": True},
]
EIGHT_BITS = {"layout": "paged", "kv_dtype": "fp8"}
MLA = {"latent": True, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512, "scale": 0.04}
# Each changes a decoder of the first form.
FEATURES: list[dict[str, Any]] = [
    EIGHT_BITS,
    {"layout": "paged", "kv_dtype": "int8"},
    {**EIGHT_BITS, "matmul_dtype": "fp8"},
    {"layout": "dense", "attn_type": "encoder", "matmul_dtype": "fp8"},
    {"layout": "paged", **MLA},
    {"layout": "paged", "has_key_indices": True, **MLA},
    *({"layout": layout, "has_key_indices": True} for layout in LAYOUTS),
    *({"layout": layout, "has_alibi": True} for layout in LAYOUTS),
    *({"layout": layout, "chunk": 48} for layout in LAYOUTS),
    *({"layout": layout, "has_mask": True} for layout in ("packed", "paged")),
    *({"layout": layout, "has_spans": True, "window": 5} for layout in ("packed", "paged")),
    {"layout": "paged", "has_spans": True, "window": 5, "window_in_spans": True},
    *({"layout": "dense", "attn_type": "encoder", "sparse_block": size} for size in (64, 128)),
]
BIASED = {"has_alibi": True, "chunk": 100, "window": 70, "has_sinks": True, "return_lse": True}
MORE_FEATURES: list[dict[str, Any]] = [
    {**EIGHT_BITS, **MLA, "has_sinks": True, "return_lse": True},
    {**EIGHT_BITS, **BIASED, "has_mask": True, "has_spans": True, "softcap": 9.0},
    {"layout": "packed", **BIASED, "has_key_indices": True, "latent": True},
    {"layout": "dense", **BIASED, "sparse_block": 64},
]
EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 200)
DENSE_LENS = ((1, 1), (2, 5), (5, 2), (1, 300), (129, 129), (40, 200))
RAGGED_LENS = (
    ([1, 1, 1, 1], [1, 16, 17, 600]),
    ([33, 0, 1, 130, 4], [33, 7, 129, 200, 0]),
    ([5, 2], [2, 5]),
)


def cases(thorough: bool = False) -> Iterator[Case]:
    """The same on every run. `thorough` adds head sizes, options together, and random lengths."""
    rng, seeds = random.Random(0), itertools.count()
    together = {"return_lse": True, "has_sinks": True, "window": 70, "softcap": 9.0}
    forms, options = FORMS + MORE_FORMS * thorough, OPTIONS + [together] * thorough
    for form, option, layout, kind in itertools.product(forms, options, LAYOUTS, TYPES):
        if ("window" in option and kind == "encoder_decoder") or (
            "has_mask" in option and layout != "dense"
        ):
            continue
        spec = {"layout": layout, "attn_type": kind, **form, **option}
        for lens in _lengths(layout, rng, extra=6 * thorough):
            for mask in ("keys", "bool", "float") if "has_mask" in option else (None,):
                yield Case(spec=spec, **lens, mask=mask, seed=next(seeds))
    for fields in FEATURES + MORE_FEATURES * thorough:
        spec = {"attn_type": "decoder", **FORMS[0], **fields}
        for lens in _lengths(spec["layout"], rng, extra=6 * thorough):
            yield Case(spec=spec, **lens, seed=next(seeds))


def _lengths(layout: str, rng: random.Random, extra: int) -> Iterator[dict[str, Any]]:
    if layout == "dense":
        drawn = [tuple(rng.choices(EDGES, k=2)) for _ in range(extra)]
        for queries, keys in (*DENSE_LENS, *drawn):
            yield {"query_lens": [queries] * 2, "kv_lens": [keys] * 2}
        return
    more = [(rng.choices(EDGES, k=3), rng.choices(EDGES, k=3)) for _ in range(extra)]
    for query_lens, kv_lens in (*RAGGED_LENS, *more):
        yield {"query_lens": query_lens, "kv_lens": kv_lens}
    if layout == "paged":
        yield {"query_lens": [1, 3], "kv_lens": [130, 17], "updated": True}
