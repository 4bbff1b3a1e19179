"""The suite that every platform's backends pass: whole on the newest CANN, and on older ones
wherever they take another path."""

import importlib
import inspect
import pkgutil

import pytest
import torch

from tests import backends
from tests.backends.refusals import backend_or_skip
from tests.npu.machines import HAS_DEVICE, RELEASES, under_test
from tests.support import make_spec

OWN_FIXTURES = "endurance", "refusals"
PARTS = [
    part
    for module in pkgutil.iter_modules(backends.__path__)
    if (part := module.name.removeprefix("test_")) not in (module.name, *OWN_FIXTURES)
]


def suite(*parts):
    """A base class with the tests of these files of tests/backends."""
    modules = [importlib.import_module(f"tests.backends.test_{part}") for part in parts]
    tests = {
        name: staticmethod(test)
        for module in modules
        for name, test in inspect.getmembers(module, inspect.isfunction)
        if name.startswith("test_")
        and "make" in inspect.signature(test).parameters
        and "gpu" not in [mark.name for mark in getattr(test, "pytestmark", ())]
    }
    return type("Suite", (OnAscend,), tests)


class OnAscend:
    release, name = RELEASES[-1], None

    @pytest.fixture
    def make(self):
        def backend(layout, attn_type="decoder", **fields):
            heads = (8, 2, 128) if attn_type == "decoder" else (4, 4, 64)
            usual = dict(zip(("num_heads", "num_kv_heads", "head_size"), heads, strict=True))
            spec = make_spec(layout, attn_type, **usual | {"dtype": torch.bfloat16} | fields)
            return backend_or_skip(platform, spec, self.name, may_be_absent=HAS_DEVICE)

        with under_test(self.release) as platform:
            yield backend


class TestAutomatic(suite(*PARTS)):
    pass


class TestFia(suite("known_values")):
    """Automatic choice sends it no packed or dense encoder."""

    name = "ASCEND_FIA"


class TestAtb(
    suite("capacity", "device_plans", "known_values", "layouts", "memory_layout", "paged")
):
    release, name = RELEASES[0], "ASCEND_ATB"


class TestFusion(suite("capacity", "known_values", "layouts", "paged")):
    release, name = RELEASES[0], "ASCEND_FUSION"
