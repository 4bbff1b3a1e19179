"""`FLASH_ATTN`: FlashAttention 2, 3 or 4, whichever is best of those with kernels for the card."""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

import torch

from accel import AttentionSpec
from accel.plugin import (
    HALF_DTYPES,
    AttentionInputs,
    Capabilities,
    DenseKernel,
    Feature,
    Ints,
    Layout,
    Machine,
    Result,
    Segments,
    Visibility,
    indptr,
)
from accel_cuda.backends.sdpa import forgets_window, length_bounds
from accel_cuda.backends.support import BLACKWELL_MAJORS, MultiArchBackend, on_cards
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

MODULES = {
    "flash-attn-2": "flash_attn",
    "flash-attn-3": "flash_attn_interface",
    "flash-attn-4": "flash_attn.cute",
}
DENSE_AND_PACKED = ("flash_attn_func", "flash_attn_varlen_func")
FUNCTIONS = {
    2: DENSE_AND_PACKED,
    3: (*DENSE_AND_PACKED, "flash_attn_with_kvcache"),
    4: DENSE_AND_PACKED,
}
FORWARD = (Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS, Feature.LSE)

VERSION_3 = Capabilities(
    packages=("flash-attn-3",),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, 257, 8),
    max_heads=MAX_GRID,
    features=(*FORWARD, Feature.GRADIENTS),
)
VERSION_2 = dataclasses.replace(VERSION_3, packages=("flash-attn-2",), block_size_multiple=256)
# Version 4's backward pass takes fewer cards, head sizes and options than its forward pass.
VERSION_4 = dataclasses.replace(VERSION_3, packages=("flash-attn-4",), features=FORWARD)
VERSION_4_NARROW = dataclasses.replace(VERSION_4, head_sizes=range(8, 129, 8))
VERSION_4_WITH_256 = dataclasses.replace(VERSION_4, head_sizes=(*range(8, 129, 8), 256))


def _by_layout(row: Capabilities) -> tuple[Capabilities, Capabilities]:
    """From 9.0 to 11.x, version 4 reads a cache only for heads that are multiples of 16."""
    assert row.head_sizes is not None
    paged_sizes = tuple(size for size in row.head_sizes if size % 16 == 0)
    return (
        dataclasses.replace(row, layouts=(Layout.DENSE, Layout.PACKED)),
        dataclasses.replace(row, layouts=(Layout.PAGED,), head_sizes=paged_sizes),
    )


class FlashBackend(MultiArchBackend, CudaVarlenBackend):
    name = "FLASH_ATTN"
    support: ClassVar[tuple[Capabilities, ...]] = (
        on_cards(VERSION_3, "9.x"),
        *_by_layout(on_cards(VERSION_4, "9.x")),
        on_cards(VERSION_2, "8.x", "9.x", since="2.7"),
        *_by_layout(on_cards(VERSION_4_WITH_256, "10.x", "11.x")),
        on_cards(VERSION_4_NARROW, "8.x", "12.x"),
        on_cards(VERSION_2, "10.x", "12.x", since="2.8"),
    )
    max_sequences = MAX_GRID

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._version, self._library = self._load()
        self.reads_tails = self._version > 2  # they load whole blocks where they can
        # Version 4 compiles. Version 3 may have been built without some options or head sizes,
        # and version 2 without Blackwell.
        is_blackwell = (machine.capability or (0, 0))[0] in BLACKWELL_MAJORS
        self.builds_in_first_call = self._version > 2 or is_blackwell

    def _load(self) -> tuple[int, ModuleType]:
        package = self.capabilities.packages[0]
        return int(package[-1]), importlib.import_module(MODULES[package])

    def dense_kernel(self, queries: int, keys: int) -> DenseKernel | None:
        if self._version == 2 and forgets_window(self.spec, queries, keys):
            return None
        return self._bound(self._library.flash_attn_func)

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> DenseKernel:
        version = self._version
        queries, keys = length_bounds(segments, 2 if version == 2 and self.needs_lse else 1)
        lengths: dict[str, Any] = {"cu_seqlens_q": self.int32(indptr(segments.query_lens))}
        table = None if page_ids is None else self.page_table(page_ids, segments.kv_lens)
        if table is not None and version == 3:
            return self._bound(
                self._library.flash_attn_with_kvcache,
                "return_softmax_lse",
                page_table=table,
                cache_seqlens=self.int32(segments.kv_lens),
                max_seqlen_q=queries,
                **lengths,
            )
        if table is not None and version == 4:
            lengths |= {"page_table": table, "seqused_k": self.int32(segments.kv_lens)}
        else:
            lengths["cu_seqlens_k"] = self.int32(indptr(segments.kv_lens))
            lengths |= {} if table is None else {"block_table": table}
        function = self._library.flash_attn_varlen_func
        return self._bound(function, max_seqlen_q=queries, max_seqlen_k=keys, **lengths)

    def _bound(
        self, function: Callable[..., Any], lse_flag: str | None = None, **lengths: Any
    ) -> DenseKernel:
        spec, needs_lse = self.spec, self.needs_lse
        options: dict[str, Any] = {"softmax_scale": spec.scale, "causal": spec.is_causal, **lengths}
        if spec.window is not None:
            options["window_size"] = Visibility.of(spec).window_size()
        if spec.softcap is not None:
            options["softcap"] = spec.softcap
        if needs_lse:
            options[lse_flag or ("return_lse" if self._version == 4 else "return_attn_probs")] = (
                True
            )

        def kernel(inputs: AttentionInputs) -> Result:
            result = function(inputs.q, inputs.k, inputs.v, **options)
            if isinstance(result, torch.Tensor):
                return result, None
            return result[0], result[1].mT if needs_lse else None

        return kernel
