"""Calls that Hypothesis draws: specs, batches, strides and block tables."""

import math

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import accel
from accel.testing.samples import random_spans
from tests.backends.helpers import LAYOUTS, copy_of
from tests.backends.test_memory_layout import VIEWS
from tests.support import (
    assert_same,
    assert_same_rows,
    keywords_for,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
    stores_of,
)

EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would take minutes
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def specs(draw):
    """The arguments of `make`."""
    layout, kind = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(accel.AttentionType))
    kv_heads = draw(st.integers(1, 2))
    fields = {
        "layout": layout,
        "attn_type": kind.value,
        "num_heads": kv_heads * draw(st.integers(1, 5)),
        "num_kv_heads": kv_heads,
        "head_size": draw(st.sampled_from([16, 24, 64, 128])),
    }
    optional = {
        "scale": st.floats(0.01, 0.2),
        "softcap": st.floats(1, 30),
        "has_sinks": st.just(True),
        "return_lse": st.just(True),
    }
    if kind != "encoder_decoder":
        optional["window"] = st.integers(1, 200)
    if layout == "dense":
        optional["has_mask"] = st.just(True)
    return fields | {name: draw(s) for name, s in optional.items() if draw(st.integers(0, 3)) == 3}


@st.composite
def specs_with_features(draw):
    """`specs`, with any of the caches, masks and biases that its layout and type allow."""
    fields, yes = draw(specs()), st.just(True)
    if draw(st.booleans()):  # most of the features are a decoder's
        fields["attn_type"] = "decoder"
    layout, kind, fp8 = fields["layout"], fields["attn_type"], torch.float8_e4m3fn
    optional = {"latent": yes, "has_key_indices": yes, "has_alibi": yes}
    if layout == "dense":
        optional["sparse_block"] = st.sampled_from([64, 128])
    elif kind != "encoder_decoder":
        optional["has_mask"] = yes
    if layout == "paged":
        optional["kv_dtype"] = st.sampled_from([fp8, torch.int8])
    if kind == "decoder":
        optional["chunk"] = st.one_of(st.integers(1, 200), st.sampled_from(EDGES))
        if layout != "dense":
            optional["has_spans"] = yes
    fields |= {name: draw(s) for name, s in optional.items() if draw(st.integers(0, 2)) == 2}
    if fields.get("latent") and draw(st.booleans()):
        fields["value_head_size"] = fields["head_size"] - 8
    if fields.get("has_spans"):
        fields["window_in_spans"] = draw(st.booleans())
    return fields


def check_drawn_call(backend, draw, longest):
    """One call against REFERENCE, with sequences of up to `longest` keys."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    keys = st.one_of(st.integers(0, longest), st.sampled_from(EDGES))
    queries = st.one_of(st.integers(0, 4), st.integers(0, longest // 4), st.sampled_from(EDGES))
    if backend.spec.layout == "dense":
        _check_dense(backend, draw, draw(queries), draw(keys))
    else:
        queries = draw(st.sampled_from([queries, st.just(1)]))
        pairs = draw(st.lists(st.tuples(queries, keys), min_size=1, max_size=5))
        _check_planned(backend, draw, *map(list, zip(*pairs, strict=True)))


def _strided(draw, tensors):
    views = st.sampled_from([torch.clone, torch.clone, *VIEWS])
    return [x if x is None else draw(views)(x) for x in tensors]


def _check_dense(backend, draw, queries, keys):
    batch, mask = draw(st.integers(1, 3)), None
    *inputs, sinks = random_inputs(backend, (batch, queries), (batch, keys))
    if backend.spec.has_mask:
        whole = batch, backend.spec.num_heads, queries
        mask = torch.randn(*(draw(st.sampled_from([1, size])) for size in whole), keys)
        mask = (mask > -0.3 if draw(st.booleans()) else mask).to(backend.device)
    given = keywords_for(backend, [queries] * batch, [keys] * batch, sinks)
    expected = reference_for(backend).run(*inputs, mask, **given)
    assert_same(backend.run(*_strided(draw, inputs), mask, **given), expected)


def _check_planned(backend, draw, query_lens, kv_lens):
    fields, new_lens, cache = {"query_lens": query_lens, "kv_lens": kv_lens}, kv_lens, None
    if backend.spec.layout == "paged":
        new_lens = list(map(min, query_lens, kv_lens))
        shared = draw(st.sampled_from([0, 0, 2]))
        kv_lens[:] = [keys + shared * backend.block_size for keys in kv_lens]
        tables, blocks = shuffled_tables(kv_lens, backend.block_size, shared)
        guarded = random_cache(backend, blocks + 2)
        for store in stores_of(guarded):
            store[0] = store[-1] = math.nan if store.is_floating_point() else 127
        key, value = (x if x is None else x[1:-1] for x in (guarded.key, guarded.value))
        cache = accel.KVCache(key, value, guarded.key_scale, guarded.value_scale)
        fields |= {"new_kv_lens": new_lens, "block_tables": _in_some_form(draw, tables)}
    batch = accel.Batch(**fields, spans=random_spans(backend.spec, kv_lens))
    twin = cache and copy_of(cache)
    *inputs, sinks = random_inputs(backend, (sum(query_lens),), (sum(new_lens),))
    given = keywords_for(backend, query_lens, kv_lens, sinks)
    expected = reference_for(backend).plan(batch).run(*inputs, twin, **given)
    room = None
    if draw(st.booleans()):
        longest = {"max_query_len": max(*query_lens, 1), "max_kv_len": max(kv_lens) + 9}
        room = accel.Capacity(sequences=len(kv_lens) + 1, tokens=sum(query_lens) + 3, **longest)
    actual = backend.plan(batch, room).run(*_strided(draw, inputs), cache, **given)
    assert_same(actual, expected)
    if cache is not None:
        for store in stores_of(guarded):
            guards = store[[0, -1]].float()
            assert (guards.isnan() if store.is_floating_point() else guards == 127).all()
        assert_same_rows(cache, twin, tables, kv_lens)


def _in_some_form(draw, tables):
    """Ragged, or padded with an id that must never be read."""
    if (padding := draw(st.sampled_from([None, -1, 0, 2**30]))) is None:
        return tables
    width = max(map(len, tables)) + 1
    rows = [table + [padding] * (width - len(table)) for table in tables]
    return draw(st.sampled_from([np.array, torch.IntTensor]))(rows)
