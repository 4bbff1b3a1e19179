"""The stated order of the backends, which decides wherever nothing was measured."""

from accel import AttentionSpec, DeviceCapability
from accel.plugin import BackendClass, BatchDescriptor, Layout, Machine, ReferenceBackend
from accel_cuda.backends.ampere import AmpereBackend
from accel_cuda.backends.cudnn import CudnnBackend
from accel_cuda.backends.flash import FlashBackend
from accel_cuda.backends.flashinfer import FlashInferBackend
from accel_cuda.backends.hopper import HopperBackend
from accel_cuda.backends.hub import Flash3HubBackend, FlashHubBackend
from accel_cuda.backends.sage import Sage3Backend, SageBackend
from accel_cuda.backends.sdpa import CudaSdpaBackend
from accel_cuda.backends.support import BLACKWELL_MAJORS
from accel_cuda.backends.triton import TritonBackend
from accel_cuda.backends.trtllm import TrtllmBackend

BY_NAME = FlashHubBackend, Flash3HubBackend, SageBackend, Sage3Backend
ADAPTERS = FlashBackend, FlashInferBackend, TrtllmBackend, CudnnBackend, *BY_NAME
PORTABLE = (
    AmpereBackend,
    TritonBackend,
)  # ours for any card, which come after the vendors' tuned ones
EVERY: tuple[BackendClass, ...] = (HopperBackend, *ADAPTERS, *PORTABLE, ReferenceBackend)


def attention_order(
    machine: Machine, spec: AttentionSpec | None, shape: BatchDescriptor | None
) -> list[BackendClass]:
    is_paged = spec is not None and spec.layout is Layout.PAGED
    stated = _stated(machine.capability or DeviceCapability(0, 0), is_paged)
    suited = [b for b in stated if spec is None or _suits(b, machine, spec, shape)]
    return list(dict.fromkeys([*suited, CudaSdpaBackend, *EVERY]))


def _stated(capability: DeviceCapability, is_paged: bool) -> tuple[BackendClass, ...]:
    if capability.major >= min(BLACKWELL_MAJORS):
        return TrtllmBackend, CudnnBackend, FlashInferBackend, FlashBackend, *PORTABLE
    if capability.major == 9:
        return HopperBackend, FlashBackend, FlashInferBackend, CudnnBackend, *PORTABLE
    if is_paged:
        return FlashInferBackend, FlashBackend, *PORTABLE
    return FlashBackend, FlashInferBackend, CudnnBackend, *PORTABLE


def _suits(
    backend: BackendClass, machine: Machine, spec: AttentionSpec, shape: BatchDescriptor | None
) -> bool:
    """A backend that serves a call right, but wastefully, goes behind torch's."""
    if backend is FlashBackend and spec.layout is Layout.PAGED and not spec.block_size:
        # The authors' version 2 would impose its large blocks on the whole cache.
        multiple = FlashBackend.capabilities_on(machine, spec).block_size_multiple
        return multiple <= FlashBackend.default_block_size
    if backend is TrtllmBackend:
        return spec.layout is Layout.PAGED or spec.head_size == 128
    if backend is CudnnBackend:
        # It would build a kernel for each chunk of a window, and for each step of a growing cache.
        # Such a step need not be causal: with padding it comes as one query and a mask.
        is_decode = shape is not None and shape.max_query_len == 1
        return spec.window is None and not is_decode
    return True
