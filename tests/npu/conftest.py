"""The Ascend lane. It runs on the device if there is one, and else on the stand-in."""

from contextlib import ExitStack

import pytest

import accel_npu
from tests.npu.cann.library import is_loaded
from tests.npu.machines import HAS_DEVICE, RELEASES, simulated, under_test


def pytest_report_header():
    if is_loaded():
        return "Ascend: the real torch_npu, on a mock of CANN"
    return "Ascend: " + ("the device" if HAS_DEVICE else f"the stand-in ({accel_npu.why_absent()})")


@pytest.fixture
def npu(request):
    """The platform; the newest release unless a test is marked `each_release`."""
    with under_test(getattr(request, "param", RELEASES[-1])) as platform:
        yield platform


@pytest.fixture
def simulate():
    """Makes a simulated machine, for tests that look inside the stand-in."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(simulated(*args, **kwargs))
