"""The common suite's tests that reach a prefill pass, with merging off."""

import pytest

from tests.backends import test_known_values, test_layouts
from tests.backends.helpers import each_kind
from tests.backends.test_capacity import test_updating_a_packed_plan  # noqa: F401
from tests.backends.test_laws import test_chunked_prefill_equals_whole_prefill  # noqa: F401
from tests.backends.test_paged import (  # noqa: F401
    test_blocks_behind_the_window_may_be_freed,
    test_cross_attention_gets_its_keys_on_the_first_step_only,
    test_exact_lengths_on_the_device,
    test_new_keys_may_be_more_or_fewer_than_the_queries,
    test_unused_slots_may_hold_nan,
)
from tests.hpu.support import conformance_maker

each_varlen_layout = pytest.mark.parametrize("layout", ["packed", "paged"])
each_prefill = pytest.mark.parametrize("batch", ["prefill", "mixed"])


@pytest.fixture
def make(platform, use_buckets):
    use_buckets("([1, 3], [8, 64, 192], [0, 1, 8])\n([2, 8], 1, [4, 16, 64])")
    return conformance_maker(platform, merged_prefill=False)


@each_varlen_layout
@each_kind()
@each_prefill
def test_each_kind_of_layer(make, layout, kind, batch):
    getattr(test_layouts, f"test_{layout}")(make, kind, test_layouts.RAGGED[batch])


@each_varlen_layout
@each_kind("decoder", "encoder", "window", "two_sided_window")
@each_prefill
def test_each_visible_key_counts_once(make, layout, kind, batch):
    lengths = test_known_values.CENSUS_LENGTHS[batch]
    test_known_values.test_each_visible_key_counts_once_and_no_other(make, layout, kind, lengths)
