"""Kernels and schedulers that belong to no vendor. Triton is imported only when one is built."""

from accel.kernels.runtime import DeviceRuntime, InterpreterRuntime, Target
from accel.kernels.schedule.device import MAX_DEVICE_SEQUENCES, DeviceWorkList
from accel.kernels.schedule.split_kv import best_tiling, partial_cost, should_stagger
from accel.kernels.schedule.stream_k import MAX_KV_TILES, CtaGroups
from accel.kernels.schedule.tiles import Geometry, staggered_tiles, swizzle_heads
from accel.kernels.schedule.worklist import HostWorkList, WorkList
from accel.kernels.triton.backend import TritonBackend, probe_triton

__all__ = [
    "MAX_DEVICE_SEQUENCES",
    "MAX_KV_TILES",
    "CtaGroups",
    "DeviceRuntime",
    "DeviceWorkList",
    "Geometry",
    "HostWorkList",
    "InterpreterRuntime",
    "Target",
    "TritonBackend",
    "WorkList",
    "best_tiling",
    "partial_cost",
    "probe_triton",
    "should_stagger",
    "staggered_tiles",
    "swizzle_heads",
]
