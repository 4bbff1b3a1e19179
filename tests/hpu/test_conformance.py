"""The suite that every backend passes, on HPU_ATTN with merged prefill."""

import pytest
import torch

from tests.backends import test_feature_values
from tests.backends.test_capacity import *  # noqa: F403
from tests.backends.test_device_plans import *  # noqa: F403
from tests.backends.test_feature_values import *  # noqa: F403
from tests.backends.test_features import *  # noqa: F403
from tests.backends.test_hard_calls import *  # noqa: F403
from tests.backends.test_known_values import *  # noqa: F403
from tests.backends.test_laws import *  # noqa: F403
from tests.backends.test_layouts import *  # noqa: F403
from tests.backends.test_masks import *  # noqa: F403
from tests.backends.test_memory_layout import *  # noqa: F403
from tests.backends.test_paged import *  # noqa: F403
from tests.hpu.support import conformance_maker


@pytest.fixture
def make(platform, small_buckets):
    return conformance_maker(platform, merged_prefill=True)


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.int8], ids=str)
def test_a_write_divides_rounds_to_even_and_saturates(platform, make, kv_dtype):
    """In place of the common test, as Gaudi 2's fp8 ends at 240."""
    most = 240 if platform.get_device_name() == "GAUDI2" else 448
    stored = [0.5, 1.5, 2.5, 16, 20, most, -most, most, -most]
    if kv_dtype is torch.int8:
        stored = [0, 2, 2, 17, 19, 127, -128, 127, -128]
    test_feature_values.test_a_write_divides_rounds_to_even_and_saturates(make, kv_dtype, stored)
