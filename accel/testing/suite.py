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
