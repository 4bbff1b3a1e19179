import pkgutil
from functools import partial

import pytest

import accel

pytest.importorskip("transformers")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    return accel.get_platform(request.param)


@pytest.fixture
def make_worker(platform):
    kind = pkgutil.resolve_name(platform.get_omni_ar_worker_cls())
    return partial(kind, platform=platform, num_blocks=64, max_sequences=8)
