"""Inputs at the edges of their types, and calls that must not read the device."""

import pytest
import torch

import accel
from tests.backends.helpers import LAYOUTS, caller, inputs_for
from tests.support import (
    assert_same,
    check_packed,
    check_paged,
    make_spec,
    random_inputs,
    reference_for,
)


def test_a_row_of_a_bfloat16_mask_at_minus_1e9_keeps_its_gradient(make):
    dtype = torch.bfloat16
    backend = make("dense", "encoder", has_mask=True, requires_grad=True, dtype=dtype)
    q, k, v, _ = random_inputs(backend, (1, 64), (1, 64))
    mask = torch.zeros(64, 64, dtype=dtype, device=backend.device)
    mask[5] = -1e9
    found = []
    for each in (backend, reference_for(backend)):
        out = each.run(q, k, v.requires_grad_(), mask)
        found.append((out.detach(), *torch.autograd.grad(out.sum(), v)))
    assert_same(*found)
    rows = found[0][1].float().sum(1) / backend.spec.group_size
    torch.testing.assert_close(rows, torch.full_like(rows, 64), atol=0.25, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_queries_and_keys_near_10000_give_finite_results(platform, layout, queries, dtype):
    backend = platform.get_attn_backend(make_spec(layout, dtype=dtype))
    q, k, v, _ = inputs_for(backend, [queries], [300])
    out = caller(backend, [queries], [300])(q * 100 + 10_000, k * 100 + 10_000, v)
    assert out.isfinite().all() and out.any(-1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_padded_plan_under_autocast(platform, dtype):
    room = accel.Capacity(sequences=4, tokens=64, max_query_len=40, max_kv_len=256)
    with torch.autocast(platform.get_torch_device().type, torch.bfloat16):
        for layout, check in (("packed", check_packed), ("paged", check_paged)):
            backend = platform.get_attn_backend(make_spec(layout, dtype=dtype))
            for query_lens in ([1, 1], [9, 30]):
                check(backend, query_lens, [9, 200], capacity=room)


def test_the_stride_of_a_batch_of_one_does_not_matter(make):
    backend = make("dense")
    plain = random_inputs(backend, (1, 9), (1, 30))[:3]
    strided = (x.as_strided(x.shape, (2**40 + 8, *x.stride()[1:])) for x in plain)
    assert_same(backend.run(*strided), reference_for(backend).run(*plain))


@pytest.mark.parametrize("query_lens", [[1, 1], [20, 1]], ids=["decode", "mixed"])
@pytest.mark.parametrize("tables", [[[0, 1], [2]], None], ids=["host_tables", "device_tables"])
def test_a_device_plan_that_is_told_its_step_never_waits(on_meta, query_lens, tables):
    backend = on_meta("paged")
    like = {"dtype": torch.int32, "device": backend.device}
    plan = backend.plan_on_device(
        accel.Capacity(sequences=3, tokens=32, max_query_len=20, max_kv_len=256),
        query_start_loc=torch.empty(4, **like),
        kv_lens=torch.empty(3, **like),
        block_tables=torch.empty(3, 2, **like),
    )
    with pytest.raises(NotImplementedError, match="meta tensor"):
        plan.refresh()
    plan.refresh(accel.Batch(query_lens=query_lens, kv_lens=[200, 40], block_tables=tables))
    q = inputs_for(backend, [32], [0])[0]
    assert plan.run(q, None, None, backend.new_cache(3)).shape == q.shape
