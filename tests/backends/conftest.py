"""One suite for every backend of this machine. `-m gpu -k TRITON_ATTN` runs it for one."""

import functools

import pytest
import torch

import accel
from tests.backends.refusals import backend_or_skip
from tests.support import make_spec

AUTOMATIC = "AUTOMATIC"


def choices(platforms, with_reference):
    for platform in map(accel.get_platform, platforms):
        names = [backend.name for backend in platform.attention_order(platform.get_machine())]
        marks = [pytest.mark.gpu] if platform.is_cuda() else []
        for name in (*names, AUTOMATIC):
            if with_reference or name != "REFERENCE":
                yield pytest.param((platform, name), id=f"{platform.name}-{name}", marks=marks)


def pytest_generate_tests(metafunc):
    if "choice" in metafunc.fixturenames:
        platforms = ["cuda"] if torch.cuda.is_available() else []
        if not (platforms and metafunc.definition.get_closest_marker("gpu")):
            platforms.insert(0, "cpu")
        # REFERENCE meets known values, but is never compared with itself.
        with_reference = getattr(metafunc.module, "KNOWS_THE_VALUES", False)
        metafunc.parametrize("choice", list(choices(platforms, with_reference)))


@functools.cache
def why_not_downloaded(name):
    """The Hub's kernels need a network, which is no part of their limits."""
    try:
        accel.get_platform("cuda").get_attn_backend(make_spec("dense", dtype=torch.float16), name)
    except accel.UnsupportedError as error:
        return str(error) if "cannot load" in str(error) else None


@pytest.fixture
def make(choice):
    """Makes the backend under test. Its dtype is by default the usual one of its device."""
    platform, name = choice
    if name.endswith("_HUB") and (reason := why_not_downloaded(name)):
        pytest.skip(reason)
    dtype = torch.float32 if platform.is_cpu() else torch.bfloat16

    def backend(layout, attn_type="decoder", **fields):
        # Few distinct forms, since on a GPU each costs a compile.
        heads = (8, 2, 128) if attn_type == "decoder" else (4, 4, 64)
        usual = dict(zip(("num_heads", "num_kv_heads", "head_size"), heads, strict=True))
        spec = make_spec(layout, attn_type, **usual | {"dtype": dtype} | fields)
        named = None if name == AUTOMATIC else name
        return backend_or_skip(platform, spec, named, may_be_absent=not platform.is_cpu())

    return backend
