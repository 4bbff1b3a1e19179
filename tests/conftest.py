import os
from pathlib import Path

import pytest
import torch

VENDORS = ("cuda", "npu", "hpu", "rocm", "xpu", "mps")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    no_gpu = pytest.mark.skip(reason="needs an NVIDIA GPU")
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        if folder in VENDORS:
            item.add_marker(folder)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(no_gpu)


@pytest.fixture(autouse=True, scope="session")
def own_settings(tmp_path_factory):
    """The user's overrides and tuning results never reach a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ACCEL_")]:
            patch.delenv(name)
        patch.setenv("ACCEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
