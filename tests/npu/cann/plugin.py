"""`pytest -p tests.npu.cann.plugin`: the Ascend tests take the mock for a device."""

import importlib
import os
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import torch
from torch.nn.attention.bias import CausalBias
from torch.utils._python_dispatch import _disable_current_modes

from accel_npu.device import nodes
from accel_npu.standin import device
from tests.npu.cann.build import CANN, CHIP
from tests.npu.cann.values import Values, is_npu


def follow(owner, name, action):
    """`action` takes the result and the arguments of each call."""
    real = getattr(owner, name)

    @wraps(real)
    def both(*args, **kwargs):
        result = real(*args, **kwargs)
        action(result, *args)
        return result

    setattr(owner, name, both)


def defer_to(work, *_):
    Values.deferred = work


class Graphs:
    """A graph's work is a list of lists, so that an update can replace one task group's."""

    def __init__(self, npu):
        self._parts, self._groups = None, {}
        follow(npu.NPUGraph, "capture_begin", self._begin)
        follow(npu.NPUGraph, "capture_end", partial(defer_to, None))
        follow(npu.NPUGraph, "replay", self._replay)
        follow(npu, "graph_task_group_begin", self._next_part)
        follow(npu, "graph_task_group_end", self._end_group)
        follow(npu, "graph_task_update_begin", self._update)
        follow(npu, "graph_task_update_end", partial(defer_to, None))

    def _begin(self, _, graph, *options):
        self._parts = graph.parts = []
        self._next_part()

    def _next_part(self, *_):
        self._parts.append([])
        defer_to(self._parts[-1])

    def _end_group(self, handle, stream):
        self._groups[id(handle)] = self._parts[-1]
        self._next_part()

    def _update(self, _, stream, handle):
        self._groups[id(handle)].clear()
        defer_to(self._groups[id(handle)])

    def _replay(self, _, graph):
        with _disable_current_modes(), torch.inference_mode():
            for part in graph.parts:
                for work in part:
                    work()


def double(tensor, real=torch.Tensor.double):
    assert not is_npu(tensor), "the device has no float64, and torch_npu would give float32"
    return real(tensor)


# torch_npu will not load beside a CUDA build of torch, which is what pip installs on x86.
with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
    Graphs(importlib.import_module("torch_npu").npu)
nodes.FOLDER = Path(os.environ["ASCEND_HOME_PATH"]) / "dev"
device.replace(device.Device(CANN, CHIP, count=1, has_nnal=True))  # for the stand-in's kernels
torch.autograd.set_multithreading_enabled(False)  # a mode holds in one thread
torch.Tensor.double = double
# torch cannot make this tensor subclass under a dispatch mode.
CausalBias.__new__ = _disable_current_modes()(CausalBias.__new__)
Values().__enter__()


def pytest_sessionstart():
    from tests.npu.machines import HAS_DEVICE

    assert HAS_DEVICE, "the tests would run on the stand-in"
