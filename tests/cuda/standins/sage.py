"""SageAttention 1 and 3, without their rounding."""

import torch

from tests.cuda.standins.arithmetic import attend, check_grid
from tests.cuda.standins.flash import published


def version_1(runtime):
    def sageattn(q, k, v, tensor_layout, is_causal, sm_scale):
        runtime.calls.append("sage")
        assert tensor_layout == "NHD" and q.shape[-1] in (64, 96, 128)
        return smoothed(q, k, v, is_causal, sm_scale)

    return {"sageattention": published("sageattention", sageattn)}


def version_3(runtime):
    def sageattn3_blackwell(q, k, v, is_causal):
        runtime.calls.append("sage 3")
        assert runtime.capability in ((12, 0), (12, 1))
        assert q.shape[-1] in (64, 128) and q.shape[1] == k.shape[1]
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return smoothed(*tensors, is_causal, q.shape[-1] ** -0.5).transpose(1, 2)

    return {"sageattn3": published("sageattn3", sageattn3_blackwell)}


def smoothed(q, k, v, is_causal, scale):
    assert all(x.stride(-1) == 1 and x.dtype in (torch.float16, torch.bfloat16) for x in (q, k, v))
    check_grid(len(q), q.shape[2])
    assert not is_causal or q.shape[1] == k.shape[1]
    out, _ = attend(q, k, v, scale, right=0 if is_causal else None)
    k -= k.mean(1, keepdim=True)  # in the caller's tensor
    return out
