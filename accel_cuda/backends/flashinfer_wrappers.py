"""The memory and the lifetime of FlashInfer's wrappers, each of which holds one plan."""

import importlib
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from accel import AttentionSpec
from accel.plugin import BuildError

MOST_CTAS = 512  # two per SM, on a chip larger than any so far


class WrapperKind(NamedTuple):
    """Wrappers of one kind can take each other's place."""

    device: torch.device
    is_paged: bool
    family: str  # "fa2" or "fa3"
    index_bytes: int


class Wrapper:
    """FlashInfer's wrapper, with small index buffers and no scratch memory of its own."""

    def __init__(self, kind: WrapperKind, **graph_buffers: torch.Tensor) -> None:
        package = importlib.import_module("flashinfer")
        self.kind, self._no_scratch = kind, _bytes(16, kind.device)
        make = (
            package.BatchPrefillWithPagedKVCacheWrapper
            if kind.is_paged
            else package.BatchPrefillWithRaggedKVCacheWrapper
        )
        self._inner = make(
            self._no_scratch,
            "NHD",
            use_cuda_graph=bool(graph_buffers),
            backend=kind.family,
            **graph_buffers,
        )
        # By default it keeps 8 MB on the device and 16 MB pinned, however small the batch.
        self._inner.reset_workspace_buffer(self._no_scratch, _bytes(kind.index_bytes, kind.device))
        if getattr(self._inner, "_float_workspace_buffer", None) is not self._no_scratch:
            raise BuildError(
                f"FlashInfer {package.__version__} keeps its workspace where accel cannot replace "
                "it; install the version that accel's `cuda` extra asks for"
            )
        self.planned = torch.cuda.Event()
        self._streams: list[torch.cuda.Stream] = []

    def plan(self, scratch_bytes: int, *lengths: object, **options: object) -> None:
        stream = torch.cuda.current_stream(self.kind.device)
        for other in self._streams:  # their kernels may still be reading the previous plan
            if other != stream:
                stream.wait_stream(other)
        self._streams, self._scratch_bytes = [stream], scratch_bytes
        self._with_scratch(self._inner.plan, *lengths, **options)
        self.planned.record(stream)

    def run(self, *tensors: object, **options: object) -> Any:
        stream = torch.cuda.current_stream(self.kind.device)
        if stream not in self._streams and not torch.cuda.is_current_stream_capturing():
            stream.wait_event(self.planned)
            self._streams.append(stream)
        return self._with_scratch(self._inner.run, *tensors, **options)

    def _with_scratch(self, method: Any, *arguments: object, **options: object) -> Any:
        # A plan holds only offsets into its scratch. Taken from torch's allocator for each call,
        # the memory is shared within a stream or a graph, and never between two.
        self._inner._float_workspace_buffer = _bytes(self._scratch_bytes, self.kind.device)
        try:
            return method(*arguments, **options)
        finally:
            self._inner._float_workspace_buffer = self._no_scratch


_idle: defaultdict[WrapperKind, deque[Wrapper]] = defaultdict(deque)


def lend(kind: WrapperKind, holder: object) -> Wrapper:
    """A wrapper for as long as `holder` lives.

    Dropping a wrapper, or planning anew, waits until the device has copied its last plan. So
    wrappers are kept, and one is lent again only when that copy is done.
    """
    idle, wrapper = _idle[kind], None
    with suppress(IndexError):  # there is none, or another thread took it
        if idle[0].planned.query():
            wrapper = idle.popleft()
    wrapper = wrapper or Wrapper(kind)
    weakref.finalize(holder, idle.append, wrapper)
    return wrapper


def index_bytes(spec: AttentionSpec, sequences: int, tokens: int) -> int:
    """Enough for either family's lists of work, as a power of two so that kinds are few."""
    needed = 32 * spec.num_heads * (tokens // 128 + 2 * sequences) + 4 * tokens + (64 << 10)
    return 1 << needed.bit_length()


def scratch_bytes(spec: AttentionSpec, fixed_rows: int = 0) -> int:
    """Enough for fa2's partial results: a tile per CTA, and what a graph's fixed grid adds."""
    return (MOST_CTAS * 128 + fixed_rows) * (spec.value_head_size + 1) * 4


def _bytes(count: int, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)
