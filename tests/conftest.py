import functools
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from accel.cpu import library
from accel.utils import jit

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


@pytest.fixture(autouse=True, scope="session")
def one_cpu_build(own_settings, tmp_path_factory):
    """All workers share one build of CPU_ATTN, whichever test first needs it."""
    own, base = Path(os.environ["ACCEL_CACHE_DIR"]), tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    shared.mkdir(exist_ok=True)
    (own / "kernels").symlink_to(shared)
    load = library._library_or_error.__wrapped__

    def load_shared():
        with FileLock(shared / "lock"), pytest.MonkeyPatch.context() as patch:
            patch.setenv("ACCEL_CACHE_DIR", str(own))
            patch.setattr(jit, "MOMENT_SECONDS", 600)  # or some test would find it in its log
            return load()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_library_or_error", functools.cache(load_shared))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
