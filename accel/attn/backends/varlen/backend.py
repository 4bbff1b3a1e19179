"""The backend for any kernel that takes sequences end to end, with queries aligned at the end."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from accel.attn.backend import AttentionBackend
from accel.attn.backends.varlen.capture import Uncapturable
from accel.attn.backends.varlen.host import HostImpl
from accel.attn.backends.varlen.impl import Kernel, dense_as_packed, skip_fully_masked_rows
from accel.attn.backends.varlen.segments import Segments
from accel.attn.batch import MAX_TOKENS, Batch
from accel.attn.cache import KVCache
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility
from accel.attn.merge import add_sinks
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.errors import UnsupportedError
from accel.utils.index import Ints, cdiv
from accel.utils.jit import compiling
from accel.utils.tensors import Result, aligned

TRIAL_LENGTHS = ((1, 2048), (256, 256))  # decode, and prefill
TRIAL_WINDOW = 64
# A graph replays a dense call's buffers, and nobody tells us when that graph is gone.
_captured: set[DenseKernel] = set()


class VarlenBackend(AttentionBackend):
    """A subclass supplies `varlen_kernel`. Sinks, padding and fully masked rows are handled here.

    Attributes:
        reads_tails: the kernel multiplies a block's unused slots by zero, so they must be finite.
        builds_in_first_call: a small trial then pays for the build, and shows if it fails.
        max_sequences: in one call, if the kernel's grid limits them.
    """

    reads_tails = False
    builds_in_first_call = False
    max_sequences: int | None = None
    _is_tried = False

    # What a kernel family supplies

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> Kernel:
        """For aligned tensors `[tokens, heads, size]`, or a cache in pages of `page_size`.

        Every query sees a key. `page_ids` holds each segment's pages, end to end.
        """
        raise NotImplementedError

    def dense_kernel(self, queries: int, keys: int) -> Kernel | None:
        """The same for `[batch, tokens, heads, size]`. `None` leaves it to `varlen_kernel`."""
        return None

    @property
    def page_size(self) -> int:
        """The block size that the kernel is told of. It divides the cache's."""
        return self.block_size

    def reads_in_place(self, cache: KVCache) -> bool:
        """If the kernel cannot read a cache of these strides, it gets a copy of the blocks."""
        return True

    # What a platform supplies

    def is_capturing(self) -> bool:
        return False

    def device_guard(self) -> AbstractContextManager[Any]:
        """Makes the backend's device the current one, for kernels that launch there."""
        return nullcontext()

    # What both may use

    @property
    def needs_lse(self) -> bool:
        """Whether kernels must give the log-sum-exp."""
        return self.spec.return_lse or self.spec.has_sinks

    def call(self, kernel: Kernel, inputs: AttentionInputs) -> Result:
        """Runs a kernel on aligned tensors and on the right device, and adds the sinks."""
        inputs.q = aligned(inputs.q)
        if inputs.cache is None:
            inputs.k, inputs.v = aligned(inputs.k), aligned(inputs.v)
        elif (size := self.page_size) != self.block_size:
            k, v = (x.view(-1, size, *x.shape[2:]) for x in (inputs.k, inputs.v))
            inputs = dataclasses.replace(inputs, k=k, v=v)
        with self.device_guard():
            out, lse = kernel(inputs)
        if inputs.sinks is None:
            return out, lse
        assert lse is not None
        return add_sinks(out, lse, inputs.sinks)

    def refuse_planning_in_capture(self) -> None:
        if self.is_capturing():
            raise UnsupportedError(
                f"{self.name} plans on the host, which a graph cannot capture; "
                "make the plan, or run this shape once, before the capture"
            )

    def check_build(self, descriptor: BatchDescriptor) -> None:
        """Raises if the kernel cannot take so many sequences, or fails its trial."""
        if self.max_sequences and descriptor.sequences > self.max_sequences:
            raise UnsupportedError(
                f"{self.name} takes up to {self.max_sequences} sequences in a call, "
                f"not {descriptor.sequences}; TORCH_SDPA takes any number"
            )
        if self.builds_in_first_call and not self._is_tried:
            self.refuse_planning_in_capture()
            with compiling(f"{self.name} for {self.spec}"):
                self._run_trials()
            self._is_tried = True

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        self.check_build(descriptor)
        queries, keys = descriptor.max_query_len, descriptor.max_kv_len
        masked = int(Visibility.of(self.spec).fully_masked_rows(np.array(queries), np.array(keys)))
        if kernel := self.dense_kernel(queries - masked, keys):
            return skip_fully_masked_rows(self.spec, masked, partial(self.call, kernel))
        if descriptor.sequences * keys > MAX_TOKENS:
            raise UnsupportedError(f"{self.name} takes up to {MAX_TOKENS} keys in a call")
        return partial(self._retained, dense_as_packed(self, descriptor, partial(HostImpl, self)))

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        self.check_build(metadata.descriptor)
        impl = HostImpl(self, metadata)
        if metadata.capacity is None:  # its lengths never change, so a graph may hold it
            return impl
        return Uncapturable(impl, self.is_capturing, capture_refusal(self.name))

    def _retained(self, kernel: DenseKernel, inputs: AttentionInputs) -> Result:
        if self.is_capturing():
            _captured.add(kernel)
        return kernel(inputs)

    def _run_trials(self) -> None:
        """Libraries pick a kernel by the lengths, so each kind of length gets a call."""
        spec, lengths = self.spec, [*TRIAL_LENGTHS]
        if spec.window is not None:
            # No kernel depends on the window's size, and a short one is cheap to outgrow.
            window = min(spec.window, TRIAL_WINDOW)
            spec = dataclasses.replace(spec, window=window)
            lengths += [(1, window), (1, window + 1), (window, window)]
        twin = type(self)(spec, self.device, self.machine)
        twin._is_tried = True
        for queries, keys in lengths:
            _run_trial(twin, queries, keys)


def capture_refusal(name: str) -> str:
    return (
        f"{name} cannot be captured in a graph and then updated; "
        "use a backend whose supports_capture is true, such as TRITON_ATTN"
    )


def _run_trial(backend: AttentionBackend, queries: int, keys: int) -> None:
    spec = backend.spec
    zeros = partial(torch.zeros, dtype=spec.dtype, device=backend.device)
    q = zeros(queries, spec.num_heads, spec.head_size)
    sinks = zeros(spec.num_heads) if spec.has_sinks else None
    if spec.layout is Layout.PAGED:
        blocks = range(cdiv(keys, backend.block_size))
        batch = Batch(query_lens=[queries], kv_lens=[keys], new_kv_lens=[0], block_tables=[blocks])
        backend.plan(batch).run(q, None, None, backend.new_cache(len(blocks)), sinks=sinks)
        return
    k, v = (zeros(keys, spec.num_kv_heads, x) for x in (spec.head_size, spec.value_head_size))
    if spec.layout is Layout.DENSE:
        backend.run(q[None], k[None], v[None], sinks=sinks)
    else:
        backend.plan(Batch(query_lens=[queries], kv_lens=[keys])).run(q, k, v, sinks=sinks)
