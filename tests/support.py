"""Random inputs for any backend, and their comparison with REFERENCE."""

import copy
import dataclasses
import math
from itertools import accumulate, pairwise
from pathlib import Path

import torch

import accel
from accel.testing.samples import fill_cache, optional_inputs, random_spans

# Of outputs near 1. Each is a few roundings of the dtype; a key seen wrongly costs far more.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 3e-5, torch.float64: 1e-6}


def stored(name):
    """A sample of a released format. It never changes, and must open for good."""
    return (Path(__file__).parent / "formats" / name).read_text()


def make_spec(layout, attn_type="decoder", **fields):
    defaults = {"num_heads": 4, "num_kv_heads": 2, "head_size": 64, "dtype": torch.float32}
    return accel.AttentionSpec(layout=layout, attn_type=attn_type, **defaults | fields)


def reference_for(backend):
    """REFERENCE for the same spec, on the GPU if the backend is there and else on the CPU."""
    spec = backend.spec
    if spec.layout == "paged":
        spec = dataclasses.replace(spec, block_size=backend.block_size)
    return accel.get_platform(backend.device.type).get_attn_backend(spec, "REFERENCE")


def random_inputs(backend, query_rows, key_rows):
    """q, k and v with these leading axes, and sinks if the spec has them."""
    spec = backend.spec

    def rows(leading, heads, size):
        return torch.randn(*leading, heads, size, device=backend.device).to(spec.dtype)

    return (
        rows(query_rows, spec.num_heads, spec.head_size),
        rows(key_rows, spec.num_kv_heads, spec.head_size),
        None if spec.latent else rows(key_rows, spec.num_kv_heads, spec.value_head_size),
        torch.randn(spec.num_heads, device=backend.device) if spec.has_sinks else None,
    )


def keywords_for(backend, query_lens, kv_lens, sinks=None):
    """For `run`: random values of all else that the spec declares, but for a dense mask."""
    return {"sinks": sinks, **optional_inputs(backend.spec, query_lens, kv_lens, backend.device)}


def assert_same(actual, expected):
    """Of outputs, or of `(out, lse)` pairs."""
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    tolerance = TOLERANCES[(actual[0] if isinstance(actual, tuple) else actual).dtype]
    for got, wanted in pairs:
        torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)


def check_dense(backend, batch, queries, keys, mask=None):
    q, k, v, sinks = random_inputs(backend, (batch, queries), (batch, keys))
    given = keywords_for(backend, [queries] * batch, [keys] * batch, sinks)
    expected = reference_for(backend).run(q, k, v, mask, **given)
    assert_same(backend.run(q, k, v, mask, **given), expected)


def check_packed(backend, query_lens, kv_lens, capacity=None):
    spans = random_spans(backend.spec, kv_lens)
    batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, spans=spans)
    q, k, v, sinks = random_inputs(backend, (sum(query_lens),), (sum(kv_lens),))
    given = keywords_for(backend, query_lens, kv_lens, sinks)
    expected = reference_for(backend).plan(batch).run(q, k, v, **given)
    assert_same(backend.plan(batch, capacity).run(q, k, v, **given), expected)


def shuffled_tables(kv_lens, block_size, shared_blocks=0):
    """Tables whose first `shared_blocks` are common to all, and how many blocks they use."""
    own = [math.ceil(length / block_size) - shared_blocks for length in kv_lens]
    ids = torch.randperm(shared_blocks + sum(own)).tolist()
    cuts = pairwise(accumulate(own, initial=shared_blocks))
    return [ids[:shared_blocks] + ids[a:b] for a, b in cuts], len(ids)


def random_cache(backend, num_blocks):
    """If quantised, it has a scale for each KV head's keys, and one for all values."""
    spec = backend.spec
    if spec.kv_dtype:
        key_scale = torch.ones(spec.num_kv_heads, device=backend.device)
        return fill_cache(backend.new_cache(num_blocks, key_scale=key_scale))
    cache = backend.new_cache(num_blocks)
    for store in stores_of(cache):
        store.normal_()
    return cache


def stores_of(cache):
    return [store for store in (cache.key, cache.value) if store is not None]


def assert_same_rows(cache, twin, tables, kv_lens):
    """The two caches hold the same bits for every key of these sequences."""
    for table, length in zip(tables, kv_lens, strict=True):
        for pair in zip(stores_of(cache), stores_of(twin), strict=True):
            assert torch.equal(*(x[table].flatten(0, 1)[:length].view(torch.uint8) for x in pair))


def check_paged(backend, query_lens, kv_lens, new_kv_lens=None, shared_blocks=0, capacity=None):
    """Checks the output and the written cache."""
    if new_kv_lens is None:
        new_kv_lens = [min(pair) for pair in zip(query_lens, kv_lens, strict=True)]
    tables, num_blocks = shuffled_tables(kv_lens, backend.block_size, shared_blocks)
    batch = accel.Batch(
        query_lens=query_lens,
        kv_lens=kv_lens,
        new_kv_lens=new_kv_lens,
        block_tables=tables,
        spans=random_spans(backend.spec, kv_lens),
    )
    cache = random_cache(backend, num_blocks + 1)
    twin = copy.deepcopy(cache)
    q, k, v, sinks = random_inputs(backend, (sum(query_lens),), (sum(new_kv_lens),))
    given = keywords_for(backend, query_lens, kv_lens, sinks)
    expected = reference_for(backend).plan(batch).run(q, k, v, twin, **given)
    assert_same(backend.plan(batch, capacity).run(q, k, v, cache, **given), expected)
    assert_same_rows(cache, twin, tables, kv_lens)
