"""`AMPERE_ATTN` for each card. It takes minutes, so only the lane `ampere` runs it."""

import pytest
import torch

from tests.cuda.kernels.test_ampere import ALL, FP8, INT8, check_build

FORMS = {
    "plain": {},
    "fp8": FP8,
    "all": ALL | {"dtype": torch.float16, "block_size": 1},
    "all-int8": ALL | INT8 | {"num_heads": 14, "block_size": 12},
}


@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("size", [64, 96, 128, 192, 256, 512])
@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
def test_it_spills_nothing(architecture, size, fields):
    check_build(architecture, head_size=size, **fields)
