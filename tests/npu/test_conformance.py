"""The suite that every platform's backends pass, on each CANN release."""

import inspect

import pytest
import torch

from tests.backends import (
    test_capacity,
    test_known_values,
    test_laws,
    test_layouts,
    test_masks,
    test_memory_layout,
    test_paged,
)
from tests.backends.refusals import backend_or_skip
from tests.npu.machines import HAS_DEVICE, under_test
from tests.support import make_spec

SUITE = test_capacity, test_known_values, test_layouts, test_masks, test_memory_layout, test_paged
SUITE += (test_laws,)
NAMES = "ASCEND_FIA", "ASCEND_ATB", "ASCEND_FUSION", "TORCH_SDPA"
# A release, a backend's name or automatic choice, and the parts of the suite to run.
ON_A_DEVICE = [("device", name, SUITE) for name in (None, *NAMES)]
ON_THE_STAND_IN = [
    ("8.2.RC1", None, [module for module in SUITE if module is not test_masks]),  # as on 9
    ("8.3.RC1", None, (test_capacity, test_known_values, test_paged)),  # as 9, but for the write
    ("9.0.0", None, SUITE),
    *(("9.0.0", name, (test_known_values,)) for name in NAMES[:3]),
]


def suite_for(release, name, modules):
    class Suite:
        @pytest.fixture
        def make(self):
            def backend(layout, attn_type="decoder", **fields):
                heads = (8, 2, 128) if attn_type == "decoder" else (4, 4, 64)
                usual = dict(zip(("num_heads", "num_kv_heads", "head_size"), heads, strict=True))
                spec = make_spec(layout, attn_type, **usual | {"dtype": torch.bfloat16} | fields)
                return backend_or_skip(platform, spec, name, may_be_absent=HAS_DEVICE)

            with under_test(release) as platform:
                yield backend

    for module in modules:
        for label, test in inspect.getmembers(module, inspect.isfunction):
            marks = [mark.name for mark in getattr(test, "pytestmark", ())]
            if label.startswith("test_") and "gpu" not in marks:
                setattr(Suite, label, staticmethod(test))
    return Suite


for release, name, modules in ON_A_DEVICE if HAS_DEVICE else ON_THE_STAND_IN:
    label = f"Test_{release.replace('.', '_')}_{name or 'AUTOMATIC'}"
    globals()[label] = suite_for(release, name, modules)
