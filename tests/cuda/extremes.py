"""Extreme calls that run both on the stand-ins and on a GPU."""

import pytest
import torch

from tests.support import assert_same, check_dense, random_inputs, reference_for

each_many_heads = pytest.mark.parametrize(
    ("kv_heads", "queries", "has_mask"), [(132_000, 2, False), (66_000, 1, False), (1, 2, True)]
)


def check_many_heads(make, kv_heads, queries, has_mask):
    """A CUDA grid holds 65,535."""
    heads = {"num_heads": 132_000, "num_kv_heads": kv_heads, "head_size": 8}
    backend = make("dense", has_mask=has_mask, return_lse=True, **heads)
    mask = torch.rand(1, 132_000, queries, 2, device=backend.device) > 0.3 if has_mask else None
    check_dense(backend, 1, queries, 2, mask)


def check_gradients_of_low_scores(make, attn_type, tokens):
    """Every score is near -128, so exp(-lse) overflows float32."""
    backend = make("dense", attn_type=attn_type, head_size=64, requires_grad=True)
    q, k, v, _ = random_inputs(backend, (1, tokens), (1, tokens))
    q[..., 0], k[..., 0] = 32, -32
    leaves = [x.requires_grad_() for x in (q, k, v)]
    weights = torch.randn_like(q) / 16
    actual, expected = (
        torch.autograd.grad((each.run(*leaves) * weights).sum(), leaves)
        for each in (backend, reference_for(backend))
    )
    assert all(grad.isfinite().all() for grad in actual)
    # The first column sums large terms that cancel, which half precision cannot follow.
    assert_same(*(tuple(grad[..., 1:] for grad in grads) for grads in (actual, expected)))
