"""REFERENCE against the rules written as loops over plain floats, and against torch."""

import math
import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import accel
from tests.support import make_spec, random_inputs


def reference(layout="dense", attn_type="decoder", **fields):
    spec = make_spec(layout, attn_type, dtype=torch.float64, head_size=3, **fields)
    return accel.get_platform("cpu").get_attn_backend(spec, "REFERENCE")


def by_loops(spec, q, k, v, mask, sinks):
    out, lse = torch.zeros(*q.shape[:2], v.shape[2]).double(), torch.zeros(q.shape[:2])
    for i, head in product(range(len(q)), range(spec.num_heads)):
        position, source = i + len(k) - len(q), head // (spec.num_heads // spec.num_kv_heads)
        terms = {}
        for j in range(len(k)):
            if spec.attn_type == "decoder" and j > position:
                continue
            if spec.window is not None and abs(position - j) >= spec.window:
                continue
            score = spec.scale * float(q[i, head] @ k[j, source])
            if spec.softcap is not None:
                score = spec.softcap * math.tanh(score / spec.softcap)
            entry = mask[head, i, j].item()
            terms[j] = math.exp(score) * (entry if isinstance(entry, bool) else math.exp(entry))
        total = sum(terms.values()) + (0 if sinks is None else math.exp(sinks[head]))
        lse[i, head] = math.log(total) if total else -math.inf
        for j, term in terms.items():
            out[i, head] += v[j, source] * (term / total if total else 0)
    return out, lse


@pytest.mark.parametrize("seed", range(40))
def test_dense_follows_the_rules(seed):
    pick = random.Random(seed).choice
    attn_type = pick(list(accel.AttentionType))
    backend = reference(
        attn_type=attn_type,
        window=None if attn_type == "encoder_decoder" else pick([None, 1, 2, 3]),
        softcap=pick([None, 0.7]),
        scale=pick([None, -1.0]),
        has_sinks=pick([False, True]),
        value_head_size=2,
        has_mask=True,
        return_lse=True,
    )
    queries, keys = pick([1, 4, 6]), pick([1, 4, 7])
    q, k, v, sinks = random_inputs(backend, (1, queries), (1, keys))
    bias = torch.randn(4, queries, keys)
    mask = pick([bias > -0.5, bias.masked_fill(bias < -0.5, -math.inf)])
    out, lse = backend.run(q, k, v, mask, sinks=sinks)
    wanted_out, wanted_lse = by_loops(backend.spec, q[0], k[0], v[0], mask, sinks)
    torch.testing.assert_close(out[0], wanted_out, atol=1e-12, rtol=1e-12)
    torch.testing.assert_close(lse[0], wanted_lse)


@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
def test_dense_equals_torch(attn_type):
    backend = reference(attn_type=attn_type)
    inputs = random_inputs(backend, (2, 9), (2, 9))[:3]
    expected = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in inputs), is_causal=attn_type == "decoder", enable_gqa=True
    )
    torch.testing.assert_close(backend.run(*inputs), expected.transpose(1, 2))


@pytest.mark.parametrize("window", [None, 2])
def test_packed_and_paged_follow_the_rules(window):
    packed = reference("packed", window=window)
    paged = reference("paged", window=window, block_size=2)
    lengths = {"query_lens": [2, 3], "kv_lens": [5, 2]}
    q, k, v, _ = random_inputs(packed, (5,), (7,))
    everything = torch.ones(4, 3, 5, dtype=torch.bool)
    first = by_loops(packed.spec, q[:2], k[:5], v[:5], everything, None)
    second = by_loops(packed.spec, q[2:], k[5:], v[5:], everything, None)
    expected = torch.cat([first[0], second[0]])
    torch.testing.assert_close(packed.plan(accel.Batch(**lengths)).run(q, k, v), expected)

    cache = paged.new_cache(5)
    cache.write(k[:3], v[:3], [8, 9, 0])
    plan = paged.plan(accel.Batch(block_tables=[[4, 0, 3], [1]], **lengths))
    torch.testing.assert_close(plan.run(q, k[3:], v[3:], cache), expected)
    assert torch.equal(cache.key.flatten(0, 1)[[8, 9, 0, 1, 6, 2, 3]], k)
