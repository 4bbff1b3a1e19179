"""Graphs, and the calls that update a captured task."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from accel_npu.standin import device, runtime
from accel_npu.standin.capture import Capture, Task
from accel_npu.standin.meter import logged
from accel_npu.standin.operator import require
from accel_npu.standin.runtime import Stream


class NPUGraph:
    @logged
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._steps: list[Callable[[], object]] | None = None

    @logged
    def replay(self) -> None:
        require(self._steps is not None, "the graph has not been captured")
        machine = device.current()
        require(machine.racing is None, "an event was still set, so this could overtake the update")
        with torch.inference_mode():
            for step in self._steps or ():
                step()
        machine.replaying, machine.after_replay = runtime.current_stream(), []


class ExternalEvent:
    """A flag that a graph waits for, which something outside the graph must set."""

    @logged
    def __init__(self) -> None:
        self._is_set = False

    @logged
    def record(self, stream: Stream | None = None) -> None:
        if self._is_set:
            device.current().racing = stream or runtime.current_stream()
        _enqueue(lambda: setattr(self, "_is_set", True))

    @logged
    def reset(self, stream: Stream | None = None) -> None:
        _enqueue(lambda: setattr(self, "_is_set", False))

    @logged
    def wait(self, stream: Stream | None = None) -> None:
        _enqueue(self._pass)

    def _pass(self) -> None:
        if not self._is_set:
            warnings.warn(
                "this replay follows no update, so it keeps the old lengths; "
                "a device would first wait for the update's event",
                RuntimeWarning,
                stacklevel=3,
            )
        self._is_set = False


@contextmanager
def graph(npu_graph: NPUGraph, pool: Any = None, stream: Stream | None = None) -> Iterator[None]:
    runtime.synchronize()
    machine, capture = device.current(), Capture(stream or Stream())
    machine.capture = capture
    try:
        with runtime.stream(capture.stream), capture:
            yield
        require(capture.group is None, "a task group is still open")
    finally:
        machine.capture = None
        capture.undo()
    npu_graph._steps = capture.steps


def graph_pool_handle() -> object:
    return object()


def is_current_stream_capturing() -> bool:
    return device.current().capture is not None


def graph_task_group_begin(stream: Stream) -> None:
    capture = device.current().capture
    require(capture and capture.stream is stream, "a task group needs the capturing stream")
    require(capture.group is None, "task groups do not nest")
    capture.group = []


def graph_task_group_end(stream: Stream) -> list[Task]:
    capture = device.current().capture
    require(capture and capture.group is not None, "no task group is open")
    group, capture.group = capture.group, None
    return group


def graph_task_update_begin(stream: Stream, handle: list[Task]) -> None:
    machine = device.current()
    require(len(handle) == 1, "the stand-in models groups of one task")
    require(machine.capture is None and machine.updated_task is None, "it is not time to update")
    require(stream is not handle[0].stream, "an update needs another stream than the capture's")
    require(stream is runtime.current_stream(), "the update's stream must be the current one")
    is_ordered = machine.replaying is None or stream in machine.after_replay
    require(is_ordered, "the update could overtake the last replay")
    machine.updated_task = handle[0]


def graph_task_update_end(stream: Stream) -> None:
    require(device.current().updated_task is not None, "no update is open")
    device.current().updated_task = None


CLASSES = NPUGraph, ExternalEvent
FUNCTIONS = (
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)


def _enqueue(step: Callable[[], object]) -> None:
    capture = device.current().capture
    if capture is None:
        step()
    else:
        capture.steps.append(step)
