"""The suite that every backend passes, on HPU_ATTN with merged prefill."""

import pytest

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
