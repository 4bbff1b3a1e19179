"""`FLASH_ATTN`: FlashAttention 2, 3 or 4, whichever is best of those with kernels for the card."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import torch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.tensors import Result

from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import offsets
from accel.machine import Machine
from accel_cuda.adapter.launch import Kernel
from accel_cuda.adapter.sequences import Sequences, int32, window_reach
from accel_cuda.adapter.support import BLACKWELL_MAJORS, CardBackend, on_cards
from accel_cuda.adapter.varlen import MAX_GRID, VarlenBackend
from accel_cuda.backends.sdpa import forgets_window, length_bounds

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
LACKS = (
    Feature.MASK,
    Feature.LSE_GRADIENTS,
    Feature.OTHER_VALUE_SIZE,
    Feature.NONPOSITIVE_SCALE,
    Feature.DEVICE_VALUES,
    Feature.ODD_CACHE,
)

VERSION_3 = Limits(
    packages=("flash-attn-3",),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, 257, 8),
    max_heads=MAX_GRID,
    lacks=LACKS,
)
VERSION_2 = dataclasses.replace(VERSION_3, packages=("flash-attn-2",), block_size_multiple=256)
# Version 4's backward pass takes fewer cards, head sizes and options than its forward pass.
VERSION_4 = dataclasses.replace(
    VERSION_3, packages=("flash-attn-4",), lacks=(*LACKS, Feature.GRADIENTS)
)
VERSION_4_NARROW = dataclasses.replace(VERSION_4, head_sizes=range(8, 129, 8))
VERSION_4_WITH_256 = dataclasses.replace(VERSION_4, head_sizes=(*range(8, 129, 8), 256))


def _by_layout(limits: Limits) -> tuple[Limits, Limits]:
    """From 9.0 to 11.x, version 4 reads a cache only for heads that are multiples of 16."""
    assert limits.head_sizes is not None
    paged_sizes = tuple(size for size in limits.head_sizes if size % 16 == 0)
    return (
        dataclasses.replace(limits, layouts=(Layout.DENSE, Layout.PACKED)),
        dataclasses.replace(limits, layouts=(Layout.PAGED,), head_sizes=paged_sizes),
    )


class FlashBackend(CardBackend, VarlenBackend):
    name = "FLASH_ATTN"
    support: ClassVar[tuple[Limits, ...]] = (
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
        package = self.limits.packages[0]
        return int(package[-1]), importlib.import_module(MODULES[package])

    def _dense_kernel(self, batch: int, queries: int, keys: int) -> Kernel:
        if self._version == 2 and forgets_window(self.spec, queries, keys):
            return super()._dense_kernel(batch, queries, keys)
        return self._bound(self._library.flash_attn_func)

    def _kernel(self, sequences: Sequences) -> Kernel:
        on_device, version = partial(int32, device=self.device), self._version
        queries, keys = length_bounds(sequences, 2 if version == 2 and self._needs_lse else 1)
        lengths: dict[str, Any] = {"cu_seqlens_q": on_device(offsets(sequences.query_lens))}
        table = None if sequences.block_ids is None else on_device(sequences.padded_table())
        if table is not None and version == 3:
            return self._bound(
                self._library.flash_attn_with_kvcache,
                "return_softmax_lse",
                page_table=table,
                cache_seqlens=on_device(sequences.kv_lens),
                max_seqlen_q=queries,
                **lengths,
            )
        if table is not None and version == 4:
            lengths |= {"page_table": table, "seqused_k": on_device(sequences.kv_lens)}
        else:
            lengths["cu_seqlens_k"] = on_device(offsets(sequences.kv_lens))
            lengths |= {} if table is None else {"block_table": table}
        function = self._library.flash_attn_varlen_func
        return self._bound(function, max_seqlen_q=queries, max_seqlen_k=keys, **lengths)

    def _bound(
        self, function: Callable[..., Any], lse_flag: str | None = None, **lengths: Any
    ) -> Kernel:
        spec, needs_lse = self.spec, self._needs_lse
        options: dict[str, Any] = {"softmax_scale": spec.scale, "causal": spec.is_causal, **lengths}
        if spec.window is not None:
            reach = window_reach(spec)
            options["window_size"] = reach, 0 if spec.is_causal else reach
        if spec.softcap is not None:
            options["softcap"] = spec.softcap
        if needs_lse:
            options[lse_flag or ("return_lse" if self._version == 4 else "return_attn_probs")] = (
                True
            )

        def kernel(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None
        ) -> Result:
            result = function(q, k, v, **options)
            if isinstance(result, torch.Tensor):
                return result, None
            return result[0], result[1].mT if needs_lse else None

        return kernel
