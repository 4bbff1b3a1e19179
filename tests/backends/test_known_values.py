"""Inputs whose right results can be worked out on paper."""

import math

import pytest
import torch

from tests.backends.helpers import (
    LAYOUTS,
    SINKS,
    WINDOW,
    assert_rows,
    caller,
    each_kind,
    each_layout,
    inputs_for,
    ramp,
)
from tests.support import TOLERANCES

KNOWS_THE_VALUES = True


@each_layout
@pytest.mark.parametrize(
    ("queries", "keys", "means"),
    [(2, 5, [1.5, 2]), (5, 2, [0, 0, 0, 0, 0.5]), (3, 3, [0, 0.5, 1]), (1, 9, [4])],
)
def test_causality_is_aligned_at_the_end(make, layout, queries, keys, means):
    backend = make(layout)
    assert_rows(caller(backend, [queries], [keys])(*ramp(backend, queries, keys)), means)


@each_layout
@each_kind("encoder", "cross")
@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (5, 5)])
def test_only_a_decoder_is_causal(make, layout, kind, queries, keys):
    backend = make(layout, **kind)
    out = caller(backend, [queries], [keys])(*ramp(backend, queries, keys))
    assert_rows(out, [(keys - 1) / 2] * queries)


def visible_keys(spec, queries, keys):
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (behind >= (0 if spec.is_causal else -queries - keys)) & (
        behind.abs() < (spec.window or queries + keys)
    )


CENSUS_LENGTHS = {
    "decode": ([1] * 7, [1, WINDOW, WINDOW + 1, 128, 129, 513, 1100]),
    "prefill": ([130, 64, 257], [130, 64, 257]),
    "mixed": ([1, 100, 3, 140, 1], [600, 333, 200, 20, 17]),
}


@each_layout
@each_kind("decoder", "encoder", "window", "two_sided_window")
@pytest.mark.parametrize("lengths", CENSUS_LENGTHS.values(), ids=CENSUS_LENGTHS)
def test_each_visible_key_counts_once_and_no_other(make, layout, kind, lengths):
    """Key `j` votes for column `j % size`, so even among a thousand, one wrong key shows."""
    backend = make(layout, **kind)
    spec, pairs = backend.spec, list(zip(*lengths, strict=True))
    for group in [[pair] for pair in pairs] if layout == "dense" else [pairs]:
        query_lens, kv_lens = zip(*group, strict=True)
        q, k, v, _ = inputs_for(backend, query_lens, kv_lens)
        votes = torch.eye(spec.head_size)[torch.arange(len(v)) % spec.head_size]
        v.copy_(votes[:, None].expand_as(v))
        out = caller(backend, query_lens, kv_lens)(q.zero_(), k, v)
        seen = torch.block_diag(*(visible_keys(spec, *pair).float() for pair in group))
        wanted = seen @ votes / seen.sum(1, keepdim=True).clamp(min=1)
        torch.testing.assert_close(
            out.float().cpu(), wanted[:, None].expand_as(out), atol=0, rtol=TOLERANCES[spec.dtype]
        )


@each_layout
@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_head_reads_its_own_groups_key_head(make, layout, queries):
    backend = make(layout)
    q, k, v, _ = inputs_for(backend, [queries], [30])
    v[:, 0], v[:, 1] = 1, 2
    out = caller(backend, [queries], [30])(q.zero_(), k, v)
    assert_rows(out.transpose(0, 1), [1, 1, 1, 1, 2, 2, 2, 2])


@each_layout
@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "prefill"])
def test_a_sink_joins_the_denominator(make, layout, queries):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [queries], [queries])
    run = caller(backend, [queries], [queries])
    out, lse = run(q.zero_(), k, v.fill_(1), sinks=sinks.zero_())
    assert_rows(out, [seen / (seen + 1) for seen in range(1, queries + 1)])  # 0.5 comes first
    totals = torch.arange(2.0, queries + 2, device=lse.device)[:, None].expand_as(lse)
    torch.testing.assert_close(lse, totals.log(), atol=TOLERANCES[out.dtype], rtol=0)


@each_layout
@pytest.mark.parametrize("keys", [0, 2])
def test_a_row_without_keys_is_zero_and_its_lse_is_its_sink(make, layout, keys):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [5], [keys])
    run = caller(backend, [5], [keys])
    out, lse = run(q, k, v)
    assert not out[:3].any() and (lse[:3] == -math.inf).all()
    assert lse.dtype is torch.float32 and lse.shape == out.shape[:-1]
    out, lse = run(q, k, v, sinks=sinks)
    assert not out[:3].any()
    torch.testing.assert_close(lse[:3], sinks.expand(3, -1))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@each_kind("decoder", "cross")
@pytest.mark.parametrize("queries", [1, 3])
def test_an_empty_key_sequence_among_others_gives_zeros(make, layout, kind, queries):
    backend = make(layout, **kind)
    query_lens, kv_lens = [queries] * 4, [0, 40, 0, 7]
    q, k, v, _ = inputs_for(backend, query_lens, kv_lens)
    out = caller(backend, query_lens, kv_lens)(q.zero_(), k, v.fill_(1))
    assert_rows(out, [min(keys, 1) for keys in kv_lens for _ in range(queries)])


def as_mask(allowed, form, backend):
    allowed = allowed.to(backend.device)
    return allowed if form == "bool" else torch.where(allowed, 0, -math.inf).to(backend.spec.dtype)


@pytest.mark.parametrize("form", ["bool", "float"])
@pytest.mark.parametrize("queries", [1, 4])
def test_a_mask_is_never_dropped(make, form, queries):
    backend = make("dense", "encoder", has_mask=True)
    mask = as_mask(torch.arange(10) < 3, form, backend)
    out = caller(backend, [queries], [10])(*ramp(backend, queries, 10), mask=mask)
    assert_rows(out, [1] * queries)


@pytest.mark.parametrize("form", ["bool", "float"])
def test_a_wholly_masked_row_is_zero(make, form):
    backend = make("dense", "encoder", has_mask=True)
    mask = as_mask(torch.arange(10) < torch.tensor([[3], [0], [10]]), form, backend)
    assert_rows(caller(backend, [3], [10])(*ramp(backend, 3, 10), mask=mask), [1, 0, 4.5])


def test_left_padding_hides_all_keys_of_the_first_causal_rows(make):
    backend = make("dense", has_mask=True)
    mask = as_mask(torch.arange(5) >= 2, "bool", backend)
    assert_rows(caller(backend, [5], [5])(*ramp(backend, 5, 5), mask=mask), [0, 0, 2, 2.5, 3])


def score_limit(backend):
    """docs/cuda.md states these for FlashAttention, and for torch's copy of it."""
    spec, is_cuda = backend.spec, backend.device.type == "cuda"
    if backend.name.startswith("FLASH_ATTN"):
        return 1e9 if spec.dtype is torch.bfloat16 else 1e8
    return 1e4 if is_cuda and backend.name == "TORCH_SDPA" and spec.layout == "dense" else math.inf


@each_layout
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e4), (torch.bfloat16, 1e4), (torch.bfloat16, 1e12)]
)
def test_huge_scores_that_tie_share_their_weight(make, layout, queries, dtype, size):
    backend = make(layout, "encoder", dtype=dtype)
    size = min(size, math.sqrt(score_limit(backend) / backend.spec.scale / backend.spec.head_size))
    run = caller(backend, [queries], [300])
    q, k, v = ramp(backend, queries, 300)
    k.zero_()[100:201] = size
    assert_rows(run(q.fill_(size), k, v), [150] * queries)
    assert_rows(run(q.fill_(-size), k.fill_(size), v.fill_(3)), [3] * queries)


@each_layout
@pytest.mark.parametrize("keys", [40, 200])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_first_key_may_score_far_from_the_others(make, layout, keys, dtype):
    backend = make(layout, "encoder", dtype=dtype, scale=1.0)
    run = caller(backend, [70], [keys])
    q, k, v = ramp(backend, 70, keys)
    k.zero_()[0, :, 0] = 1
    for score in (-8192, -4096, -64, -16, -8, 4, 64):
        mean = keys * (keys - 1) / 2 / (math.exp(score) + keys - 1)
        assert_rows(run(q.fill_(score), k, v + 1), [mean + 1] * 70)
