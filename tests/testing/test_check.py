"""`accel check` passes on right backends, and catches each planted fault."""

import dataclasses
import json
from functools import partial

import pytest
import torch

from accel.attn.backends.reference import ReferenceBackend
from accel.cli import check
from accel.cli.main import main
from accel.cpu.platform import CpuPlatform
from accel.cpu.sdpa import CpuSdpaBackend
from accel.testing import WrongResultError, case, cases

SUITE = [each for each in cases() if each.spec["dtype"] == "bf16"]  # the widest tolerance


def other_spec(**changes):
    class Faulty(CpuSdpaBackend):
        def __init__(self, spec, *others):
            changed = {name: change(getattr(spec, name)) for name, change in changes.items()}
            super().__init__(dataclasses.replace(spec, **changed), *others)

    return Faulty


def other_call(change):
    class Faulty(CpuSdpaBackend):
        def build_dense(self, descriptor):
            return partial(change, self.attend_dense, self.spec)

    return Faulty


def other_impl(method, replacement):
    class Faulty(CpuSdpaBackend):
        def build_varlen(self, metadata):
            impl = super().build_varlen(metadata)
            setattr(impl, method, replacement)
            return impl

    return Faulty


def other_inputs(change):
    class Faulty(CpuSdpaBackend):
        _has_shortcuts = False

        def attend_dense(self, inputs, *others):
            return super().attend_dense(dataclasses.replace(inputs, **change(inputs)), *others)

    return Faulty


def top_left(call, spec, x):
    keys = x.q.shape[1] if spec.is_causal and x.mask is None else None
    return call(dataclasses.replace(x, k=x.k[:, :keys], v=x.v[:, :keys]))


def base_2(call, spec, inputs):
    out, lse = call(inputs)
    return out, lse if lse is None else lse * 1.4427


def nan_when_blind(call, spec, inputs):
    out, lse = call(inputs)
    return out.masked_fill((out == 0).all(-1, keepdim=True), torch.nan), lse


def heads_in_turn(call, spec, x):
    k, v = (y.repeat(1, 1, spec.group_size, 1)[:, :, :: spec.group_size] for y in (x.k, x.v))
    return call(dataclasses.replace(x, k=k, v=v))


FAULTS = {
    "wrong causal corner": other_call(top_left),
    "window off by one": other_spec(window=lambda window: window and window + 1),
    "dropped mask": other_inputs(lambda _: {"mask": None}),
    "dropped sinks": other_inputs(lambda _: {"sinks": None}),
    "dropped softcap": other_spec(softcap=lambda _: None),
    "dropped scale": other_spec(scale=lambda _: None),
    "base-2 log-sum-exp": other_call(base_2),
    "wrong head grouping": other_call(heads_in_turn),
    "NaN without keys": other_call(nan_when_blind),
    "stale update": other_impl("update", lambda step: None),
    "lost cache write": other_impl("store", lambda *_: None),
}


@pytest.fixture
def plant(monkeypatch):
    def install(backend):
        faulty = type("Faulty", (backend,), {"name": "FAULTY"})
        faulty.capabilities = CpuSdpaBackend.capabilities
        order = faulty, CpuSdpaBackend, ReferenceBackend
        monkeypatch.setattr(CpuPlatform, "attention_order", classmethod(lambda *_: order))

    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")
    case._backend.cache_clear()
    yield install
    case._backend.cache_clear()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(plant, fault):
    plant(FAULTS[fault])
    small = (each for each in SUITE if sum(each.query_lens) < 12)
    with pytest.raises(WrongResultError):
        for each in small:
            each.run("FAULTY")


FEATURE_FAULTS = {
    "chunk": other_spec(chunk=lambda chunk: chunk + 1),
    "window_in_spans": other_spec(window_in_spans=lambda _: False),
    "has_mask": other_inputs(lambda _: {"mask": None}),
    "has_alibi": other_inputs(lambda x: {"alibi_slopes": x.alibi_slopes.flip(0)}),
    "has_key_indices": other_inputs(lambda x: {"key_indices": x.key_indices.clamp(min=0)}),
    "sparse_block": other_inputs(lambda x: {"block_mask": x.block_mask[:, :1]}),
    "latent": other_inputs(lambda x: {"k": x.k.flip(-1), "q": x.q.flip(-1)}),
    "kv_dtype": other_inputs(lambda x: {"k": x.k * 1.25}),
    "matmul_dtype": other_inputs(lambda x: {"k": x.k * 1.25}),
}


@pytest.mark.parametrize("field", FEATURE_FAULTS)
def test_a_planted_fault_in_a_feature_is_caught(plant, field):
    plant(FEATURE_FAULTS[field])
    with pytest.raises(WrongResultError):
        for each in (each for each in reversed(SUITE) if field in each.spec):
            each.run("FAULTY")


def test_products_in_fp8_pass_where_they_are_permitted(plant):
    def rounded(x):
        return {n: getattr(x, n).to(torch.float8_e4m3fn).to(x.q.dtype) for n in "qkv"}

    plant(other_inputs(rounded))
    for each in (each for each in SUITE if "matmul_dtype" in each.spec):
        each.run("FAULTY")
    with pytest.raises(WrongResultError):
        dataclasses.replace(each, spec=each.spec | {"matmul_dtype": None}).run("FAULTY")


def test_the_report_reproduces_a_failure(plant, monkeypatch, capsys):
    plant(FAULTS["wrong causal corner"])
    monkeypatch.setattr(check, "cases", lambda _: SUITE[:4])
    assert main(["check", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["failed"], report["refused"]) == (6, 2, 0)
    with pytest.raises(WrongResultError, match="the output is wrong"):
        exec(report["failures"][0]["reproduce"])


def test_the_cpu_passes(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    total, counts = len(list(cases())), report["backends"]
    assert counts["TORCH_SDPA"]["passed"] == total
    assert total // 3 < counts["CPU_ATTN"]["passed"] == total - report["refused"]


def test_cases_may_run_in_other_processes(monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")
    monkeypatch.setattr(check, "jobs_of", lambda *_: 2)
    monkeypatch.setattr(check, "cases", lambda _: SUITE[:4])
    assert main(["check", "--backend", "torch_sdpa", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["passed"] == 4
