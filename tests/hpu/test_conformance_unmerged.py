"""The same suite with merging off, less the files on masks and strides, which it cannot touch."""

import pytest

from tests.backends.test_capacity import *  # noqa: F403
from tests.backends.test_known_values import *  # noqa: F403
from tests.backends.test_laws import *  # noqa: F403
from tests.backends.test_layouts import *  # noqa: F403
from tests.backends.test_paged import *  # noqa: F403
from tests.hpu.support import conformance_maker


@pytest.fixture
def make(platform, small_buckets):
    return conformance_maker(platform, merged_prefill=False)
