"""The sweep finds each kind of fault that it is there for."""

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

import accel
from accel import drop_in
from accel.integrations.transformers import calls, guards
from tests.sweep import diffusers_models, transformers_models
from tests.sweep.verdicts import Verdict, judge


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("llama", Verdict.EQUAL), ("pegasus_x", Verdict.PARTLY), ("bloom", Verdict.REFUSED)],
)
def test_verdicts(name, verdict):
    assert judge(transformers_models.check, name)[0] is verdict


@pytest.mark.parametrize(
    ("module", "name", "fault", "detail"),
    [
        (calls, "attention", lambda *a, **_: accel.attention(*a), "differs from eager"),
        (calls, "attention", lambda *a, **_: 1 / 0, "ZeroDivisionError"),
        (guards, "warn_of", lambda *_: None, "silently off accel: PegasusXGlobalLocalAttention"),
    ],
)
def test_faults_in_transformers(module, name, fault, detail, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    verdict, said = judge(transformers_models.check, "pegasus_x")
    assert verdict is Verdict.FAULT and detail in said


def test_a_fault_in_diffusers(monkeypatch):
    assert judge(diffusers_models.check, "FluxTransformer2DModel")[0] is Verdict.EQUAL
    monkeypatch.setattr(drop_in, "_laid_out", lambda out, *_: out.flip(2))
    assert judge(diffusers_models.check, "FluxTransformer2DModel")[0] is Verdict.FAULT
