"""`FLASH_ATTN`: the best build of FlashAttention 2, 3 or 4 that has kernels for the card."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ClassVar

import torch

from accel import AttentionSpec
from accel.plugin import (
    HALF_DTYPES,
    AttentionInputs,
    Capabilities,
    DenseKernel,
    DeviceVarlenBackend,
    Feature,
    Layout,
    Machine,
    Result,
    VarlenTables,
    Visibility,
)
from accel_cuda.backends import flash_vllm
from accel_cuda.backends.sdpa import forgets_window, length_bounds
from accel_cuda.backends.support import BLACKWELL_MAJORS, MultiArchBackend, on_cards
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

MODULES = {
    "flash-attn-2": "flash_attn",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-4": "flash_attn.cute",
    "fa3-fwd": "fa3_fwd_interface",
}
VLLM_BUILDS = {"vllm-flash-attn-2": 2, "vllm-flash-attn-3": 3}
VERSIONS = {"flash-attn-2": 2, "flash-attn-3": 3, "flash-attn-4": 4, "fa3-fwd": 3, **VLLM_BUILDS}
LEAST_TMA_BLOCK = 64  # version 3 loads smaller blocks row by row, and stops at the last key
DENSE_AND_PACKED = ("flash_attn_func", "flash_attn_varlen_func")
FUNCTIONS = {
    2: DENSE_AND_PACKED,
    3: (*DENSE_AND_PACKED, "flash_attn_with_kvcache"),
    4: DENSE_AND_PACKED,
}
FORWARD = (
    Feature.WINDOW,
    Feature.TWO_SIDED_WINDOW,
    Feature.SOFTCAP,
    Feature.SINKS,
    Feature.LSE,
    Feature.DEVICE_VALUES,
)

# Version 2's causal ALiBi adds `slope * j`, which float32 rounds too coarsely far into a sequence.
MAX_ALIBI_TOKENS = 1 << 17

VERSION_3 = Capabilities(
    packages=("flash-attn-3",),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, 257, 8),
    max_heads=MAX_GRID,
    features=(*FORWARD, Feature.GRADIENTS, Feature.CHUNK),
    plans_on_device=True,
)
VERSION_2 = dataclasses.replace(
    VERSION_3,
    packages=("flash-attn-2",),
    block_size_multiple=256,
    features=(*FORWARD, Feature.GRADIENTS, Feature.ALIBI),
)
# Version 4's backward pass takes fewer cards, head sizes and options than its forward pass.
VERSION_4 = dataclasses.replace(VERSION_3, packages=("flash-attn-4",), features=FORWARD)
VERSION_4_NARROW = dataclasses.replace(VERSION_4, head_sizes=range(8, 129, 8))
VERSION_4_WITH_256 = dataclasses.replace(VERSION_4, head_sizes=(*range(8, 129, 8), 256))
VLLM_3 = dataclasses.replace(VERSION_3, packages=("vllm-flash-attn-3",), features=FORWARD)
VLLM_2 = dataclasses.replace(
    VLLM_3,
    packages=("vllm-flash-attn-2",),
    block_size_multiple=16,
    features=(*FORWARD, Feature.ALIBI),
)
FA3_FWD = dataclasses.replace(
    VERSION_3,
    packages=("fa3-fwd",),
    layouts=(Layout.DENSE, Layout.PACKED),
    dtypes=(torch.bfloat16,),
    features=(Feature.SOFTCAP, Feature.SINKS, Feature.LSE),
)


def _by_layout(row: Capabilities) -> tuple[Capabilities, Capabilities]:
    """From 9.0 to 11.x, version 4 reads a cache only for heads that are multiples of 16."""
    assert row.head_sizes is not None
    paged_sizes = tuple(size for size in row.head_sizes if size % 16 == 0)
    return (
        dataclasses.replace(row, layouts=(Layout.DENSE, Layout.PACKED)),
        dataclasses.replace(row, layouts=(Layout.PAGED,), head_sizes=paged_sizes),
    )


def _refusals(spec: AttentionSpec, row: Capabilities, block_size: int) -> Iterator[str]:
    if spec.has_alibi and row.supports(Feature.ALIBI):
        if spec.return_lse or spec.has_sinks:  # each row's scores are off by a constant
            yield "takes ALiBi only without return_lse and sinks"
        if spec.requires_grad:
            yield "takes ALiBi only without gradients"
    if spec.chunk and row.supports(Feature.CHUNK):
        if spec.requires_grad:
            yield "takes a chunk only without gradients"
        # It counts chunks from the first page that it is shown, and freed pages are left out.
        if spec.layout is Layout.PAGED and (spec.window or spec.chunk % block_size):
            yield "takes a paged chunk only of whole blocks, and without a window"


class FlashBackend(MultiArchBackend, CudaVarlenBackend, DeviceVarlenBackend):
    name = "FLASH_ATTN"
    support: ClassVar[tuple[Capabilities, ...]] = (
        on_cards(VERSION_3, "9.x"),
        on_cards(VLLM_3, "9.x"),
        on_cards(FA3_FWD, "9.x"),
        *_by_layout(on_cards(VERSION_4, "9.x")),
        on_cards(VLLM_2, "8.x", "9.x"),
        on_cards(VERSION_2, "8.x", "9.x", since="2.7"),
        *_by_layout(on_cards(VERSION_4_WITH_256, "10.x", "11.x")),
        on_cards(VERSION_4_NARROW, "8.x", "12.x"),
        on_cards(VLLM_2, "10.x", "12.x"),
        on_cards(VERSION_2, "10.x", "12.x", since="2.8"),
    )
    max_sequences = MAX_GRID
    takes_empty_sequences = True

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._version, self._library = self._load()
        # Where they can, they load whole blocks.
        is_large = self.block_size >= LEAST_TMA_BLOCK
        self.reads_tails = self._version == 4 or (self._version == 3 and is_large)
        # Version 4 compiles. Version 3 may have been built without some options or head sizes,
        # and version 2 without Blackwell. vLLM's libraries are loaded by their first call.
        is_blackwell = (machine.capability or (0, 0))[0] in BLACKWELL_MAJORS
        self.builds_in_first_call = self._version > 2 or is_blackwell or self._library is None

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        row = super().capabilities_on(machine, spec)
        if spec is None or not (spec.has_alibi or spec.chunk):
            return row
        refusals = tuple(_refusals(spec, row, spec.block_size or cls.default_block_size))
        most = MAX_ALIBI_TOKENS if spec.has_alibi else None
        return dataclasses.replace(row, refusals=refusals, max_tokens=most)

    def _load(self) -> tuple[int, ModuleType | None]:
        """The version, and its module unless the build is vLLM's."""
        package = self.capabilities.packages[0]
        module = None if package in VLLM_BUILDS else importlib.import_module(MODULES[package])
        return VERSIONS[package], module

    def dense_kernel(self, queries: int, keys: int) -> DenseKernel | None:
        if self._library is None:  # vLLM builds only the variable-length kernels
            return None
        if self._version == 2 and forgets_window(self.spec, queries, keys):
            return None
        return self._bound(self._library.flash_attn_func)

    def table_kernel(self, tables: VarlenTables) -> DenseKernel:
        version, table = self._version, tables.page_table
        least_queries = 2 if version == 2 and self.needs_lse else 1
        queries, keys = length_bounds(tables.max_query_len, tables.max_kv_len, least_queries)
        if self._library is None:
            tables = tables._replace(max_query_len=queries, max_kv_len=keys)
            return flash_vllm.kernel(version, self.spec, tables, self.needs_lse)
        lengths: dict[str, Any] = {"cu_seqlens_q": tables.cu_seqlens_q, "max_seqlen_q": queries}
        if table is not None and version == 3:
            lengths |= {"page_table": table, "cache_seqlens": tables.kv_lens}
            function = self._library.flash_attn_with_kvcache
            return self._bound(function, "return_softmax_lse", **lengths)
        if table is not None and version == 4:
            lengths |= {"page_table": table, "seqused_k": tables.kv_lens}
        else:
            lengths["cu_seqlens_k"] = tables.cu_seqlens_k
            lengths |= {} if table is None else {"block_table": table}
        return self._bound(self._library.flash_attn_varlen_func, max_seqlen_k=keys, **lengths)

    def _bound(
        self, function: Callable[..., Any], lse_flag: str | None = None, **lengths: Any
    ) -> DenseKernel:
        spec, needs_lse = self.spec, self.needs_lse
        options: dict[str, Any] = {"softmax_scale": spec.scale, "causal": spec.is_causal, **lengths}
        if spec.window is not None:
            options["window_size"] = Visibility.of(spec).window_size()
        if spec.softcap is not None:
            options["softcap"] = spec.softcap
        if spec.chunk is not None:
            options["attention_chunk"] = Visibility.of(spec).chunk
        if needs_lse:
            options[lse_flag or ("return_lse" if self._version == 4 else "return_attn_probs")] = (
                True
            )

        def kernel(inputs: AttentionInputs) -> Result:
            result = function(inputs.q, inputs.k, inputs.v, **options, **flash_vllm.slopes(inputs))
            if isinstance(result, torch.Tensor):
                return result, None
            return result[0], result[1].mT if needs_lse else None

        return kernel
