"""The long runs, briefly and on the CPU."""

import dataclasses
import mmap

import pytest

import accel
from accel.attn.backends.reference import ReferenceBackend
from accel.cpu.platform import CpuPlatform
from accel.cpu.sdpa import CpuSdpaBackend
from tests.soak import memory
from tests.soak.__main__ import main

SHORT = [
    "--steps",
    "3",
    "--large",
    "0",
    "--backends",
    "auto",
    "--specs",
    "paged.*head_size=(16|32) ",
]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")


def test_right_calls_are_counted(capsys):
    assert main([*SHORT, "--calls", "48"]) == 0
    assert "48 calls right, 0 failed" in capsys.readouterr().out


def test_a_scale_that_is_a_little_off_is_caught_and_can_be_run_again(monkeypatch, capsys):
    class Faulty(CpuSdpaBackend):
        def __init__(self, spec, *others):
            super().__init__(dataclasses.replace(spec, scale=spec.scale * 1.03), *others)

    order = Faulty, ReferenceBackend
    monkeypatch.setattr(CpuPlatform, "attention_order", classmethod(lambda *_: order))
    assert main([*SHORT, "--calls", "24"]) == 1
    again = capsys.readouterr().out.partition("FAILED ")[2].partition("\n")[0]
    with pytest.raises(accel.testing.WrongResultError, match="the output is wrong"):
        main(again.split())


@pytest.mark.parametrize(("offset", "status"), [(0, 0), (-1, 1)], ids=["tail", "last_key"])
def test_only_a_blocks_tail_may_be_cleared(monkeypatch, offset, status):
    def clearing(plan, q, k, v, cache, **given):
        result, metadata = run(plan, q, k, v, cache, **given), plan.metadata
        if plan.backend_name != "REFERENCE" and k is not None:
            for i, keys in enumerate(metadata.kv_lens):
                if used := keys % cache.block_size:
                    cache.key[metadata.tables[i][keys // cache.block_size], used + offset :] = 0
        return result

    run = accel.Plan.run
    monkeypatch.setattr(accel.Plan, "run", clearing)
    assert main([*SHORT, "--calls", "24"]) == status


def test_a_leak_is_caught(monkeypatch):
    def leaking(plan):
        kept.append(pages := mmap.mmap(-1, 64 << 20))  # malloc could reuse what is resident
        pages.write(bytes(len(pages)))
        refresh(plan)

    kept, refresh = [], accel.DevicePlan.refresh
    monkeypatch.setattr(accel.DevicePlan, "refresh", leaking)
    assert memory.main(["--steps", "3"]) == 1
