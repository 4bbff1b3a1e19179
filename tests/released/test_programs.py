"""Programs that were written against version 0.1 keep working. They are in its style on purpose."""

import importlib
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import accel
from accel.attn.kernel import Launch
from accel.attn.limits import Feature, Limits
from accel.attn.portable import PortableBackend
from accel.attn.reference import ReferenceBackend
from accel.cpu.platform import CpuPlatform
from accel.machine import Package
from tests.support import check_dense, check_packed, check_paged, make_spec

HERE = Path(__file__).parent
RELEASED_FEATURES = 13


@pytest.mark.parametrize("line", (HERE / "names.txt").read_text().splitlines())
def test_a_released_module_has_its_names(line):
    module, *names = line.split()
    assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("folder", [HERE, HERE.parents[1] / "examples/plugin"], ids=["then", "now"])
def test_the_example_plugin_passes_accel_check(folder, tmp_path):
    record = tmp_path / "example-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: example\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[accel.platforms]\nexample = accel_example:detect\n")
    path = os.pathsep.join(map(str, (folder, tmp_path, HERE.parents[1])))
    name = "EXAMPLE_ATTN" if folder == HERE else "EXAMPLE_PAGED_ATTN"
    done = subprocess.run(
        [sys.executable, "-m", "accel", "check", "--backend", name],
        env=os.environ | {"PYTHONPATH": path, "ACCEL_PLATFORM": "example", "EXAMPLE_DEVICE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and name in done.stdout, done.stdout + done.stderr


class OwnLaunch(Launch):
    writes = 0

    def write(self, k, v, cache):
        OwnLaunch.writes += 1
        super().write(k, v, cache)

    def attend(self, q, k, v, sinks, out):
        step, result = self.step, torch.zeros_like(q)
        assert step.shape.sequences >= len(step.kv_lens) and len(step.slots) >= len(step.host_slots)
        for i, keys in enumerate(step.kv_lens):
            rows = slice(*step.query_starts[i : i + 2])
            own_k, own_v = (x[step.tables[i]].flatten(0, 1)[:keys] for x in (k, v))
            scores = torch.einsum("ihd,jhd->ihj", q[rows], own_k) / math.sqrt(q.shape[-1])
            result[rows] = torch.einsum("ihj,jhd->ihd", scores.softmax(-1), own_v)
        return result, None


class OwnBackend(accel.AttentionBackend):
    name = "OWN"
    limits = Limits(attn_types=("encoder",), lacks=(Feature.WINDOW, Feature.ODD_CACHE))
    _default_block_size = 32

    def _prepare(self, step):
        return OwnLaunch(step)


class Wrapper(PortableBackend):
    """It states no limits of its own, and calls the hooks that it overrides."""

    name = "WRAPPER"

    def _bind(self, shape):
        call = super()._bind(shape)
        return lambda q, k, v, mask, sinks, out: call(q, k, v, mask, sinks, out)

    def _prepare(self, step):
        launch = super()._prepare(step)
        assert launch.step is step and self._machine.package("own")
        return launch


class Platform(CpuPlatform):
    @classmethod
    def attention_order(cls, machine, spec=None, shape=None):
        return OwnBackend, Wrapper, PortableBackend, ReferenceBackend

    def _kernel_packages(self):
        return (*super()._kernel_packages(), Package("own", str(self._device_index(None))))


def test_a_launch_of_its_own():
    spec, writes = make_spec("paged", "encoder", num_kv_heads=4), OwnLaunch.writes
    backend = Platform().get_attn_backend(spec)
    assert (backend.name, backend.block_size) == ("OWN", 32)
    check_paged(backend, [3, 1], [50, 9])
    room = accel.Capacity(sequences=3, tokens=9, max_query_len=4, max_kv_len=64)
    check_paged(backend, [3, 1], [50, 9], capacity=room)
    assert OwnLaunch.writes == writes + 2
    assert Platform().get_attn_backend(make_spec("paged", "encoder", window=4)).name == "WRAPPER"


def test_hooks_that_call_their_base_class():
    def wrapper(layout):
        return Platform().get_attn_backend(make_spec(layout, window=9, has_sinks=True), "WRAPPER")

    check_dense(wrapper("dense"), 2, 5, 20)
    check_packed(wrapper("packed"), [3, 1], [50, 9])
    check_paged(wrapper("paged"), [3, 1], [50, 9])


@pytest.mark.parametrize(("backend", "lacking"), [(OwnBackend, 2), (Wrapper, 0)])
def test_it_keeps_the_released_features_and_gains_no_later_one(backend, lacking):
    released = list(Feature)[:RELEASED_FEATURES]
    features = backend.capabilities_on(Platform().get_machine()).features
    assert set(features) == set(released) - set(backend.limits.lacks)
    assert len(features) == RELEASED_FEATURES - lacking


def test_todays_backends_still_show_their_limits():
    assert ReferenceBackend.limits.by_name_only
    assert set(ReferenceBackend.limits.lacks) == {Feature.DEVICE_VALUES}
