"""Kinds of layer, and one way to call all three layouts."""

import math

import pytest
import torch

import accel
from tests.support import random_cache, random_inputs, reference_for, shuffled_tables

LAYOUTS = ("dense", "packed", "paged")
WINDOW = 70
SINKS = {"has_sinks": True, "return_lse": True}
KINDS = {
    "decoder": {},
    "encoder": {"attn_type": "encoder"},
    "cross": {"attn_type": "encoder_decoder"},
    "window": {"window": WINDOW},
    "two_sided_window": {"attn_type": "encoder", "window": WINDOW},
    "softcap": {"softcap": 1.5},
    "sinks": SINKS,
    "everything": {"window": WINDOW, "softcap": 1.5, "scale": 0.15, **SINKS},
    "fp16": {"dtype": torch.float16, "head_size": 64},
}

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def each_kind(*names):
    names = names or tuple(KINDS)
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)


def cached_batch(backend, query_lens, kv_lens, **fields):
    """A paged batch on shuffled blocks, and a random cache with one block to spare."""
    tables, num_blocks = shuffled_tables(kv_lens, backend.block_size)
    if backend.spec.is_cross:
        fields.setdefault("new_kv_lens", [0] * len(kv_lens))
    batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables, **fields)
    return batch, random_cache(backend, num_blocks + 1)


def copy_of(cache):
    parts = cache.key, cache.value, cache.key_scale, cache.value_scale
    return accel.KVCache(*(part if part is None else part.clone() for part in parts))


def expected_for(backend, batch, q, k, v, cache, sinks=None):
    """REFERENCE's result, which leaves the cache alone."""
    return reference_for(backend).plan(batch).run(q, k, v, copy_of(cache), sinks=sinks)


def caller(backend, query_lens, kv_lens):
    """A function of all the queries, keys and values, end to end, whatever the layout."""
    if backend.spec.layout == "dense":
        count = len(query_lens)
        assert len({*query_lens}) == len({*kv_lens}) == 1

        def run(q, k, v, out=None, **options):
            q, k, v, out = (
                x if x is None else x.unflatten(0, (count, len(x) // count)) for x in (q, k, v, out)
            )
            result = backend.run(q, k, v, out=out, **options)
            if isinstance(result, tuple):
                return tuple(x.flatten(0, 1) for x in result)
            return result.flatten(0, 1)

        return run
    if backend.spec.layout == "packed":
        return backend.plan(accel.Batch(query_lens=query_lens, kv_lens=kv_lens)).run
    batch, cache = cached_batch(backend, query_lens, kv_lens, new_kv_lens=kv_lens)
    plan = backend.plan(batch)
    return lambda q, k, v, **options: plan.run(q, k, v, cache, **options)


def inputs_for(backend, query_lens, kv_lens):
    return random_inputs(backend, (sum(query_lens),), (sum(kv_lens),))


def ramp(backend, queries, keys):
    """The query is zero and value row `j` is `j`, so an output is the mean index of its keys."""
    q, k, v, _ = inputs_for(backend, [queries], [keys])
    return q.zero_(), k, v.copy_(torch.arange(keys).view(-1, 1, 1).expand_as(v))


def assert_rows(out, values):
    """Every element of row `i` is `values[i]`, to the last bit or two. Zeros are exact."""
    wanted = torch.tensor(values, dtype=torch.float64).view(-1, *[1] * (out.ndim - 1))
    tolerance = 2 * max(torch.finfo(out.dtype).eps, 1e-6)
    torch.testing.assert_close(out.double().cpu(), wanted.expand(out.shape), atol=0, rtol=tolerance)


def assert_padding(result, rows):
    """Rows from `rows` on saw no key."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert len(out) > rows and not out[rows:].any()
    assert lse is None or (lse[rows:] == -math.inf).all()


def first_rows(result, rows):
    return tuple(x[:rows] for x in result) if isinstance(result, tuple) else result[:rows]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
