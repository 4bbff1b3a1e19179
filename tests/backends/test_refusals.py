"""The suite and `accel check` fail a backend whose refusals its limits do not explain."""

import argparse
from itertools import islice

import pytest
import torch

import accel
from accel.attn.capabilities import Capabilities, Feature
from accel.cli import check
from accel.testing import case, cases
from tests.backends.refusals import backend_or_skip
from tests.support import check_dense, make_spec

NAME = "TORCH_SDPA"
MASKS = Feature.MASK, Feature.GENERAL_MASK


@pytest.fixture
def sdpa(monkeypatch):
    case._backend.cache_clear()
    yield type(accel.get_platform("cpu").get_attn_backend(make_spec("dense"), NAME))
    case._backend.cache_clear()


def refuse(*_):
    raise accel.UnsupportedError(f"{NAME} cannot serve this call")


def outcome():
    """Of a conformance test with a mask. A skip is caught, or it would skip the test of it."""
    try:
        spec = make_spec("dense", has_mask=True)
        backend = backend_or_skip(accel.get_platform("cpu"), spec, NAME)
        check_dense(backend, 1, 3, 5, torch.randn(3, 5))
    except pytest.skip.Exception:
        return "skipped"
    except (accel.UnsupportedError, AssertionError):
        return "failed"
    return "passed"


@pytest.mark.parametrize(
    ("attribute", "value", "expected"),
    [
        ("capabilities", Capabilities(features=MASKS), "passed"),
        ("capabilities", Capabilities(), "skipped"),
        ("capabilities", Capabilities(features=(Feature.MASK,)), "skipped"),
        ("capabilities", Capabilities(head_sizes=(1,)), "failed"),
        ("capabilities", Capabilities(max_tokens=1), "failed"),
        ("capabilities", Capabilities(packages=("absent",)), "failed"),
        ("build_dense", refuse, "failed"),
        ("_require", refuse, "failed"),
    ],
)
def test_the_suite(sdpa, monkeypatch, attribute, value, expected):
    monkeypatch.setattr(sdpa, attribute, value)
    assert outcome() == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="a case runs on the current platform")
@pytest.mark.parametrize(
    ("attribute", "value", "error"),
    [
        ("capabilities", Capabilities(features=tuple(Feature), max_tokens=4), None),
        ("capabilities", Capabilities(head_sizes=(1,)), "refuses every case"),
        ("build_dense", refuse, "within its limits"),
    ],
)
def test_accel_check(sdpa, monkeypatch, attribute, value, error):
    monkeypatch.setattr(sdpa, attribute, value)
    monkeypatch.setattr(check, "cases", lambda _: islice(cases(), 3))
    report = check.run(argparse.Namespace(backend=NAME, thorough=False, jobs=1))
    data, code = report.data, report.exit_code
    if error:
        assert code == 1 and error in data["failures"][0]["error"]
    else:
        assert (code, data["passed"], data["refused"]) == (0, 1, 2)
