"""torch's CUDA side: streams, events, capture, and the operators, under their real schemas."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from tests.cuda.standins.arithmetic import (
    attend,
    attend_each,
    check_grid,
    check_rows,
    packed_keys,
    within_grid,
)


@dataclass(eq=False)
class Stream:
    awaited: list = field(default_factory=list)

    def wait_stream(self, other):
        self.awaited.append(other)

    wait_event = wait_stream


class Runtime:
    """Tests set its attributes. `calls` names each kernel that ran."""

    def __init__(self):
        self.capability, self.cudnn = (9, 0), (9, 19, 0)
        self.stream, self.is_capturing, self.is_busy, self.calls = Stream(), False, False, []
        self.sinks_given = 0

    def compile(self):
        """Stands for a vendor's compiler, which a test may make slow or broken."""

    def install(self, patch, library):
        cudnn = SimpleNamespace(getRuntimeVersion=lambda: self.cudnn)
        patch.setattr(torch._C, "_cudnn", cudnn, raising=False)
        patch.setattr(torch.backends.cudnn, "is_available", lambda: True)
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        patch.setattr(torch.cuda, "current_stream", lambda device=None: self.stream)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        patch.setattr(torch.cuda, "Event", self.event)
        for key in ("CPU", "AutogradCPU"):
            library.impl("_flash_attention_forward", self.flash, key)
            library.impl("_scaled_dot_product_efficient_attention", self.efficient, key)
            library.impl("_scaled_dot_product_cudnn_attention", self.cudnn_attention, key)

    def event(self):
        return SimpleNamespace(record=lambda stream: None, query=lambda: not self.is_busy)

    def flash(
        self, q, k, v, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, **options
    ):
        self.calls.append("flash")
        assert self.capability >= (8, 0) and not dropout and not debug
        window = options.pop("window_size_left", None), options.pop("window_size_right", None)
        starts = None if starts_q is None else (starts_q, starts_k, max_q, max_k)
        out, lse = flash_2(q, k, v, starts, is_causal, window, **options)
        return out, lse, *[torch.empty(0)] * 3

    def efficient(self, q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale):
        self.calls.append("efficient")
        has_bfloat16 = self.capability >= (8, 0)
        check_rows(q, k, v, dtypes=[torch.float32, torch.float16] + [torch.bfloat16] * has_bfloat16)
        assert q.shape[1] == k.shape[1] == v.shape[1]
        if bias is not None:
            assert bias.shape == (*q.shape[:3], k.shape[2])
            check_rows(bias, q, dtypes=[q.dtype])
        out, lse = heads_first(q, k, v, bias, with_lse, is_causal, scale)
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=math.inf)
        return out, lse, torch.empty(0), torch.empty(0)

    def cudnn_attention(self, q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale):
        self.compile()
        self.calls.append("cudnn")
        check_rows(q, k, v)
        assert self.capability >= (8, 0) and k.shape[2] > 1
        assert q.shape[2] > 1 or self.capability[0] not in (10, 11), "its decode is wrong there"
        if bias is not None:
            assert bias.dtype is q.dtype and bias.is_contiguous() and bias.isfinite().all()
        out, lse = heads_first(q, k, v, bias, with_lse, is_causal, scale)
        if out.requires_grad and k.shape[2] % 128:
            # The backward pass scores the last tile's padding as 0, and exp(0 - lse) may overflow.
            out.register_hook(lambda grad: grad + 0 * (-lse).exp()[..., None].to(grad.dtype))
        none = torch.empty(0)
        return out, lse[..., None], none, none, q.shape[2], k.shape[2], none, none, none


def heads_first(q, k, v, bias, with_lse, is_causal, scale):
    check_grid(*q.shape[:2])
    assert not q.shape[-1] % 8 and not v.shape[-1] % 8
    assert with_lse or not (torch.is_grad_enabled() and q.requires_grad), "backward needs the lse"
    right = q.shape[2] - k.shape[2] if is_causal else None
    assert not right, "causal masks are aligned at the start"
    out, lse = attend(*(x.transpose(1, 2) for x in (q, k, v)), scale, right=right, bias=bias)
    return out.transpose(1, 2), lse.mT.detach() if with_lse else lse.new_empty(0, 0, 0)


def flash_2(q, k, v, starts, is_causal, window, scale, softcap=None, keys=None, alibi_slopes=None):
    """FlashAttention 2, which torch also carries. The lse is `[..., heads, queries]`."""
    check_rows(q, k, v)
    assert q.shape[-1] == v.shape[-1] <= 256 and not q.shape[-1] % 8
    starts_q, starts_k, max_q, max_k = starts or (None, None, q.shape[1], k.shape[1])
    left, right = (None if reach is None or reach >= max_k else reach for reach in window)
    options = {"left": left, "right": 0 if is_causal else right, "softcap": softcap}
    options["slopes"] = alibi_slopes
    check_grid(len(q) if starts is None else len(starts_q) - 1, q.shape[-2])
    if starts is None:
        out, lse = attend(q, k, v, scale, **options)
    else:
        keys = keys or packed_keys(k, v, starts_k)
        assert all(len(own) <= max_k for own, _ in keys)
        out, lse = within_grid(
            attend_each(q, starts_q, keys, scale=scale, **options), starts_q, max_q
        )
        if max_q == 1 and q.shape[1] > k.shape[-2]:  # it comes in the order of regrouped heads
            assert starts_q.tolist() == list(range(len(q) + 1)), "it reshapes q by the sequences"
            lse = lse * math.nan
    return out, lse.mT.contiguous().detach()
