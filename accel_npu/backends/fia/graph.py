"""The vendor's protocol for changing an operator's host arguments inside a captured graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from accel_npu.device.vendor import torch_npu


@dataclass(frozen=True)
class _Task:
    issue: Callable[[], object]  # holds the call's tensors, which the graph only points at
    handle: Any
    event: Any


class GraphTasks:
    """The captured calls of one plan. Each waits in its graph until it is issued again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch_npu().npu.Stream(device)
        self._tasks: list[_Task] = []

    def capture(self, issue: Callable[[], object]) -> None:
        """`issue` makes one `.out` call, with the lengths that are current when it is called."""
        npu = torch_npu().npu
        stream, event = npu.current_stream(self._device), npu.ExternalEvent()
        event.wait(stream)
        event.reset(stream)
        npu.graph_task_group_begin(stream)
        try:
            issue()
        finally:
            handle = npu.graph_task_group_end(stream)
        self._tasks.append(_Task(issue, handle, event))

    def update(self) -> None:
        if not self._tasks:
            return
        npu = torch_npu().npu
        npu.synchronize(self._device)  # an update must not overtake the last replay
        with npu.stream(self._stream):
            for task in self._tasks:
                npu.graph_task_update_begin(self._stream, task.handle)
                try:
                    task.issue()
                finally:
                    npu.graph_task_update_end(self._stream)
                task.event.record(self._stream)
