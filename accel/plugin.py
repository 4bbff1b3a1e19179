"""All that a vendor's package needs, beside `accel` itself. docs/plugins.md is its manual."""

from accel import settings
from accel.attn.backends.reference import HostReferenceBackend, ReferenceBackend
from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.backends.sdpa.dense import attend_dense
from accel.attn.backends.sdpa.placed import Placement
from accel.attn.backends.sdpa.varlen import PagedImpl
from accel.attn.backends.varlen.backend import VarlenBackend, capture_refusal
from accel.attn.backends.varlen.capture import Uncapturable
from accel.attn.backends.varlen.device import DeviceVarlenBackend
from accel.attn.backends.varlen.impl import VarlenImpl, dense_as_packed, skip_fully_masked_rows
from accel.attn.backends.varlen.segments import Segments, padded_table
from accel.attn.backends.varlen.tables import VarlenTables
from accel.attn.batch import MAX_TOKENS
from accel.attn.cache import CacheWriter, register_cache_writer, reshape_and_cache
from accel.attn.capabilities import (
    HALF_DTYPES,
    Capabilities,
    ChipFamily,
    Feature,
    machine_reasons,
    needs_only,
    release,
    unsupported_reasons,
)
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.dispatch.select import BackendClass
from accel.attn.impl import AttentionImpl, DenseKernel, DeviceImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Bias, Visibility, restrict, to_bias
from accel.attn.merge import add_sinks
from accel.attn.metadata import AttentionMetadata
from accel.attn.quantize import dequantize, quantize
from accel.attn.results import empty_result
from accel.attn.spec import Layout
from accel.bench.portable import Bench, Peer
from accel.bench.problem import Contender, Problem
from accel.cpu.platform import CpuPlatform
from accel.errors import BuildError, one_line
from accel.machine import Machine, Package, probe_package
from accel.platform.devices import Device, DeviceEvent, listed_index
from accel.platform.torch_device import GuardedSdpaBackend, TorchDevicePlatform
from accel.utils import files
from accel.utils.index import Ints, cdiv, indptr, ragged_arange
from accel.utils.jit import cached_binary, compiling
from accel.utils.report import Report, printable, table
from accel.utils.tensors import (
    Result,
    Rows,
    aligned,
    disable_pinning,
    is_aligned,
    row_index,
    to_device,
    wants_grad,
)

__all__ = [
    "HALF_DTYPES",
    "MAX_TOKENS",
    "AttentionImpl",
    "AttentionInputs",
    "AttentionMetadata",
    "BackendClass",
    "BatchDescriptor",
    "Bench",
    "Bias",
    "BuildError",
    "CacheWriter",
    "Capabilities",
    "ChipFamily",
    "Contender",
    "CpuPlatform",
    "DenseKernel",
    "Device",
    "DeviceEvent",
    "DeviceImpl",
    "DeviceMetadata",
    "DeviceVarlenBackend",
    "Feature",
    "GuardedSdpaBackend",
    "HostReferenceBackend",
    "Ints",
    "Layout",
    "Machine",
    "MaskKind",
    "Package",
    "PagedImpl",
    "Peer",
    "Placement",
    "Problem",
    "ReferenceBackend",
    "Report",
    "Result",
    "Rows",
    "SdpaBackend",
    "Segments",
    "TorchDevicePlatform",
    "Uncapturable",
    "VarlenBackend",
    "VarlenImpl",
    "VarlenTables",
    "Visibility",
    "add_sinks",
    "aligned",
    "attend_dense",
    "cached_binary",
    "capture_refusal",
    "cdiv",
    "compiling",
    "dense_as_packed",
    "dequantize",
    "disable_pinning",
    "empty_result",
    "files",
    "indptr",
    "is_aligned",
    "listed_index",
    "machine_reasons",
    "needs_only",
    "one_line",
    "padded_table",
    "printable",
    "probe_package",
    "quantize",
    "ragged_arange",
    "register_cache_writer",
    "release",
    "reshape_and_cache",
    "restrict",
    "row_index",
    "settings",
    "skip_fully_masked_rows",
    "table",
    "to_bias",
    "to_device",
    "unsupported_reasons",
    "wants_grad",
]
