"""Trees, spans, chunks, ALiBi and block masks, at sizes that reach each of Hopper's paths."""

import pytest
import torch

import accel
from tests.cuda.kernels.test_hopper import hopper
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    random_inputs,
    reference_for,
)

pytestmark = pytest.mark.gpu
FORMS = {
    "tree": {"has_mask": True},
    "tree_7_to_1": {"has_mask": True, "num_heads": 14, "head_size": 64},
    "spans": {"has_spans": True, "window": 300},
    "gemma_4": {"has_spans": True, "window": 100, "window_in_spans": True, "head_size": 256},
    "chunk": {"chunk": 1000},
    "alibi": {"has_alibi": True, "num_kv_heads": 8},
    "alibi_window": {"has_alibi": True, "window": 333, "softcap": 30.0, "dtype": torch.float16},
    "together": {"has_mask": True, "has_spans": True, "has_alibi": True, "chunk": 700},
}
each_form = pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)


@each_form
@pytest.mark.parametrize("block_size", [16, 1])
def test_decodes_drafts_and_mixed_steps(fields, block_size):
    backend = hopper("paged", block_size=block_size, **fields)
    check_paged(backend, [1, 2, 1, 2], [9001, 2, 2000, 1001])
    check_paged(backend, [32, 17, 32], [4762, 1010, 32])
    check_paged(backend, [1, 700, 3], [5000, 2345, 77])


@each_form
def test_packed(fields):
    check_packed(hopper("packed", **fields), [1500, 1, 90], [1500, 3000, 131])


@pytest.mark.parametrize("fields", [FORMS["tree"], FORMS["alibi"]], ids=["tree", "alibi"])
@pytest.mark.parametrize("between", [0, 100])
def test_a_shared_prefix(fields, between):
    query_lens = [7, 5] * 6 + [between] + [7, 3] * 6
    kv_lens = [1024 + count + i % 3 for i, count in enumerate(query_lens)]
    check_paged(hopper("paged", **fields), query_lens, kv_lens, shared_blocks=64)


@pytest.mark.parametrize("attn_type", ["decoder", "encoder"])
@pytest.mark.parametrize(
    "fields",
    [
        {"sparse_block": 128},
        {"sparse_block": 64, "head_size": 64, "window": 900, "has_alibi": True},
        {"has_alibi": True},
    ],
)
def test_dense(attn_type, fields):
    backend = hopper("dense", attn_type, **fields)
    for batch, queries, keys in ((2, 1500, 1500), (1, 3, 40_000), (1, 130, 2048), (1, 200, 70)):
        check_dense(backend, batch, queries, keys)


@pytest.mark.parametrize("shape", [None, (1, 1), (5, 1), (8, 1, 33), (2, 1, 5, 33)])
def test_a_block_mask_broadcasts_and_joins_a_key_mask(shape):
    backend = hopper("dense", "encoder", sparse_block=128, has_mask=True)
    q, k, v, _ = random_inputs(backend, (2, 600), (2, 4100))
    keys = torch.arange(4100, device=q.device)
    mask = torch.stack([keys >= 77, (keys % 5 > 0) & (keys < 3000)])[:, None, None]
    blocks = shape and torch.rand(shape, device=q.device) < 0.6
    expected = reference_for(backend).run(q, k, v, mask, block_mask=blocks)
    assert_same(backend.run(q, k, v, mask, block_mask=blocks), expected)


def test_a_replay_follows_a_new_block_mask():
    backend = hopper("dense", "encoder", sparse_block=64)
    inputs = random_inputs(backend, (1, 700), (1, 700))[:3]
    blocks = torch.ones(11, 11, dtype=torch.bool, device=backend.device)
    backend.run(*inputs, block_mask=blocks)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = backend.run(*inputs, block_mask=blocks)
    blocks.copy_(torch.rand(11, 11) < 0.3)
    graph.replay()
    assert_same(result, reference_for(backend).run(*inputs, block_mask=blocks))


def test_a_block_mask_over_more_keys_than_shared_memory_lists_is_refused():
    backend = hopper("dense", "encoder", sparse_block=128, head_size=8, num_kv_heads=1)
    check_dense(backend, 1, 1, 1 << 20)
    with pytest.raises(accel.AccelError, match="up to 1048576 tokens"):
        backend.run(*random_inputs(backend, (1, 1), (1, (1 << 20) + 1))[:3])
