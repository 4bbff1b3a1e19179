"""How far a result may lie from float64: a few times as far as torch's own kernel does."""

from functools import cache

import torch
import torch.nn.functional as F

SCORE_SPREAD = 2.0  # wide enough that a key seen wrongly shows
# In half precision the error is the output's own rounding. In float32 it is the order of sums and
# the exponential's last bits, which differ more between devices.
MARGINS = {2: 4, 4: 16}
# Relative, in norm. Rounding q, k, v and the weights to fp8 costs about half of this.
FP8_MATMUL_ERROR = 0.15


@cache
def tolerance(dtype: torch.dtype) -> float:
    """Both absolute and relative. Log-sum-exp is always float32, so float64 gets float32's."""
    dtype = torch.float32 if dtype is torch.float64 else dtype
    q, k, v = torch.randn(3, 1, 2, 128, 128, generator=torch.Generator()).to(dtype)
    inputs = q * SCORE_SPREAD, k, v
    exact = F.scaled_dot_product_attention(*(x.double() for x in inputs))
    error = (F.scaled_dot_product_attention(*inputs) - exact).abs().max()
    return MARGINS[dtype.itemsize] * float(error)
