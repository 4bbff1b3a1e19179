"""The Gaudi lane runs on a card if there is one, and else on the stand-in."""

import os
from unittest import mock

import pytest
import torch

import accel
from accel.attn import cache
from accel_hpu.device import cards
from tests.hpu.support import forget_platforms, spy_on_kernel
from tests.support import make_spec

HAS_CARD = bool(cards.scan())


@pytest.fixture(autouse=True)
def clean_process(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(cache, "_writers", dict(cache._writers))
    forget_platforms()
    with mock.patch.dict(os.environ):  # choosing a card writes to it
        yield
    forget_platforms()


@pytest.fixture(autouse=True)
def graphs_on_request(request):
    """Tracing takes a while for each shape, so only tests that ask for `graphs` compile."""
    is_wanted = HAS_CARD or "graphs" in request.fixturenames
    with torch.compiler.set_stance("default" if is_wanted else "force_eager"):
        yield


@pytest.fixture
def graphs():
    yield
    torch.compiler.reset()


@pytest.fixture
def platform(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        pytest.skip("a test of the common suite that is for CUDA alone")
    if not HAS_CARD:
        monkeypatch.setenv("ACCEL_SIMULATE", "hpu")
        monkeypatch.delenv(cards.VISIBLE_MODULES, raising=False)
    return accel.get_platform("hpu")


@pytest.fixture
def without_card(monkeypatch, tmp_path):
    """For tests that replace the vendor's modules, which a process with a card must keep."""
    if HAS_CARD:
        pytest.skip("replaces the bridge, which this machine really has")
    monkeypatch.setattr(cards, "ROOT", tmp_path)
    for name in (cards.VISIBLE_MODULES, "HLS_MODULE_ID", "PT_HPU_LAZY_MODE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(params=["merged", "unmerged"])
def merging(request, monkeypatch):
    monkeypatch.setenv("ACCEL_MERGED_PREFILL", str(request.param == "merged"))


@pytest.fixture
def use_buckets(monkeypatch, tmp_path):
    def use(text):
        (tmp_path / "buckets.txt").write_text(text)
        monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(tmp_path / "buckets.txt"))

    return use


@pytest.fixture
def small_buckets(use_buckets):
    """They keep the arithmetic short, and send long input through several passes."""
    use_buckets("(1, [8, 64, 192, 448], [0, 1, 8])\n([2, 8], 1, [4, 16, 64])")


@pytest.fixture
def make(platform):
    def backend(layout, attn_type="decoder", **fields):
        return platform.get_attn_backend(make_spec(layout, attn_type, **fields), "HPU_ATTN")

    return backend


@pytest.fixture
def on_meta(make, monkeypatch):
    """Makes a backend whose tensors have shapes and no values, so reading one back fails."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)

    def backend(layout, **fields):
        made = make(layout, **fields)
        made.device = torch.device("meta")
        made.calls = spy_on_kernel(made, kernel=lambda q, *_: q)
        return made

    return backend
