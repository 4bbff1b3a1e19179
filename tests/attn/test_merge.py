import math

import pytest
import torch

import accel


def test_parts_are_weighed_by_their_lse():
    outs = [torch.full((1, 2), 1.0), torch.full((1, 2), 5.0)]
    out, lse = accel.merge_attention(outs, [torch.tensor([1000 + math.log(x)]) for x in (3, 1)])
    torch.testing.assert_close(out, torch.full((1, 2), 2.0), atol=1e-4, rtol=0)  # lse's last bit
    torch.testing.assert_close(lse, torch.tensor([1000 + math.log(4)]))


def test_a_part_that_saw_no_key_is_left_out_whatever_it_holds():
    outs = torch.tensor([[[math.nan], [math.nan]], [[7], [math.inf]]], dtype=torch.bfloat16)
    out, lse = accel.merge_attention(outs, torch.tensor([[-math.inf] * 2, [0.5, -math.inf]]))
    assert (out.tolist(), out.dtype) == ([[7], [0]], torch.bfloat16)
    assert (lse.tolist(), lse.dtype) == ([0.5, -math.inf], torch.float32)


def test_gradients_of_merged_parts_are_those_of_the_whole():
    q, k, v = (torch.randn(1, rows, 2, 8, requires_grad=True) for rows in (3, 9, 9))
    cuts = slice(4), slice(4, 4), slice(4, 9)
    parts = [accel.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    merged, whole = accel.merge_attention(*zip(*parts, strict=True))[0], accel.attention(q, k, v)
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x.square().sum(), (q, k, v))) for x in (merged, whole))
    )


OUT, LSE = torch.zeros(3, 2, 8), torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "one or more"),
        (None, [LSE], "outs must be a list"),
        ([OUT, OUT], [LSE], "2 parts but lses has 1"),
        ([OUT, OUT[:2]], [LSE, LSE], r"outs\[1\] is shaped"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] is torch.float16"),
        ([OUT], [LSE.T], r"lses\[0\] is shaped"),
        ([OUT], [LSE.half()], "expected torch.float32"),
        ([OUT.long()], [LSE], "float tensors"),
        ([OUT], [None], "must be a tensor"),
    ],
)
def test_malformed_parts(outs, lses, message):
    with pytest.raises(accel.InvalidInputError, match=message):
        accel.merge_attention(outs, lses)
