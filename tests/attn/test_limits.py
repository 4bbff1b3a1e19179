"""Input past a stated limit is refused unread. None of these would fit in memory if it were."""

import numpy as np
import pytest
import torch

import accel
from tests.support import assert_same, make_spec

HUGE = 10**13


def paged(**fields):
    return accel.get_platform("cpu").get_attn_backend(make_spec("paged", **fields))


def dense(batch, queries, keys):
    q, k = (torch.zeros(1).expand(batch, tokens, 1, 8) for tokens in (queries, keys))
    return accel.attention(q, k, k)


def one_sequence(table):
    return accel.Batch(query_lens=[1], kv_lens=[1], block_tables=table)


def with_capacity(**sizes):
    room = dict.fromkeys(("sequences", "tokens", "max_query_len", "max_kv_len"), 1) | sizes
    return paged().plan(one_sequence([[0]]), accel.Capacity(**room))


@pytest.mark.parametrize(
    "call",
    [
        lambda: accel.Batch(query_lens=range(HUGE)),
        lambda: accel.Batch(query_lens=range(10**30)),
        lambda: accel.Batch(query_lens=np.broadcast_to(1, HUGE)),
        lambda: accel.Batch(query_lens=torch.ones(1, 1, dtype=torch.int32).expand(1, HUGE)),
        lambda: one_sequence([range(HUGE)]),
        lambda: one_sequence([[0] * 2**16] * 2**20),
        lambda: one_sequence(np.broadcast_to(0, (1, HUGE))),
        lambda: one_sequence(np.zeros((HUGE, 0), int)),
        lambda: one_sequence(np.zeros((2**26, 0), int)),
        lambda: dense(1, 1, 2**27 + 1),
        lambda: dense(2**14, 2**14, 1),
        lambda: with_capacity(sequences=2**20 + 1),
        lambda: with_capacity(sequences=2**20, max_kv_len=2**27),
        lambda: make_spec("dense", head_size=HUGE),
        lambda: make_spec("dense", value_head_size=HUGE),
        lambda: make_spec("dense", num_heads=HUGE),
        lambda: make_spec("paged", block_size=HUGE),
        lambda: paged().new_cache(1).copy_blocks(range(HUGE), range(HUGE)),
    ],
)
def test_the_refusal_names_the_limit(call):
    with pytest.raises(accel.InvalidInputError, match=r"past the limit of \d+"):
        call()


def test_a_cache_larger_than_the_hosts_free_memory(monkeypatch):
    monkeypatch.setattr("accel.attn.cache.host_memory", lambda: (100 << 20, 1 << 40))
    with pytest.raises(accel.InvalidInputError, match="this machine has 100 MiB free"):
        paged().new_cache(2**17)


def test_an_update_must_fit_every_cache_that_the_plan_ran_with():
    plan, q = with_capacity(), torch.zeros(1, 4, 64)
    for blocks in (4, 64):
        plan.run(q, None, None, paged().new_cache(blocks))
    with pytest.raises(accel.InvalidInputError, match="the cache has 4 blocks"):
        plan.update(one_sequence([[50]]))


def test_a_context_of_a_million_tokens():
    """One key in the middle outweighs all others."""
    backend, keys = paged(num_heads=1, num_kv_heads=1, head_size=8), 1_000_000
    cache = backend.new_cache(keys // 16)
    cache.value.normal_()
    cache.key[31_250, 7] = 10
    batch = accel.Batch(query_lens=[1], kv_lens=[keys], block_tables=[range(keys // 16)])
    out = backend.plan(batch).run(torch.full((1, 1, 8), 2.0), None, None, cache)
    assert_same(out[0], cache.value[31_250, 7])
