"""The backend for any kernel that takes sequences end to end, with queries aligned at the end."""

import dataclasses
import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from accel.attn.kernel import DenseCall, Launch
from accel.attn.notice import compiling
from accel.attn.shape import Shape
from accel.attn.step import Step, blind_rows
from accel.attn.tensors import Result, aligned

from accel.attn.backend import AttentionBackend
from accel.attn.spec import Layout
from accel.errors import UnsupportedError
from accel_cuda.adapter.capture import guarded, refuse_planning_in_capture
from accel_cuda.adapter.launch import Kernel, VarlenLaunch, with_sinks
from accel_cuda.adapter.sequences import Sequences

MAX_GRID = 65535  # the second and third axes of a CUDA grid, where kernels put heads and sequences
TRIAL_LENGTHS: tuple[tuple[int, int], ...] = ((1, 2048), (256, 256))  # decode, and prefill
TRIAL_WINDOW = 64
# A graph replays a dense call's buffers, and nobody tells us when that graph is gone.
_captured: set[Kernel] = set()


class VarlenBackend(AttentionBackend):
    """A subclass supplies `_kernel`. Sinks, padding and rows that see no key are handled here.

    Attributes:
        reads_tails: the kernel multiplies a block's unused slots by zero, so they must be finite.
        builds_in_first_call: a small trial then pays for the build, and shows if it fails.
        max_sequences: in one call, if the kernel's grid limits them.
    """

    reads_tails = False
    builds_in_first_call = False
    max_sequences: int | None = None
    _is_tried = False

    def _kernel(self, sequences: Sequences) -> Kernel:
        """For tensors `[tokens, heads, size]`, or a cache. Every query sees a key."""
        raise NotImplementedError

    def _dense_kernel(self, batch: int, queries: int, keys: int) -> Kernel:
        """The same, for tensors `[batch, tokens, heads, size]`."""
        return partial(_as_packed, self._planned(Sequences.alike(batch, queries, keys)))

    def _reads_in_place(self, k: torch.Tensor, v: torch.Tensor, block_size: int) -> bool:
        """If the kernel cannot read a cache of these strides, it gets a copy of the blocks."""
        return True

    @property
    def _needs_lse(self) -> bool:
        return self.spec.return_lse or self.spec.has_sinks

    def _planned(self, sequences: Sequences) -> Kernel:
        refuse_planning_in_capture(self.name)
        return self._kernel(sequences)

    def _bind(self, shape: Shape) -> DenseCall:
        self._check_grid(shape)
        self._try_once(self.block_size)
        batch, queries, keys = shape[:3]
        blind = int(blind_rows(self.spec, np.array(queries), np.array(keys)))
        return partial(_attend_dense, self._dense_kernel(batch, queries - blind, keys), blind)

    def _prepare(self, step: Step) -> Launch:
        self._check_grid(step.shape)
        self._try_once(step.block_size)
        return guarded(self.name, VarlenLaunch(self, step))

    def _check_grid(self, shape: Shape) -> None:
        if self.max_sequences and shape.sequences > self.max_sequences:
            raise UnsupportedError(
                f"{self.name} takes up to {self.max_sequences} sequences in a call, "
                f"not {shape.sequences}; TORCH_SDPA takes any number"
            )

    def _try_once(self, block_size: int) -> None:
        """Libraries pick a kernel by the lengths, so each kind of length gets a call."""
        if self._is_tried or not self.builds_in_first_call:
            return
        refuse_planning_in_capture(self.name)
        backend, lengths = self, TRIAL_LENGTHS
        if self.spec.window is not None:
            # No kernel depends on the window's size, and a short one is cheap to outgrow.
            window = min(self.spec.window, TRIAL_WINDOW)
            spec = dataclasses.replace(self.spec, window=window)
            backend = type(self)(spec, self.device, self._machine)
            lengths += ((1, window), (window, window))
        for queries, keys in lengths:
            backend._try(queries, keys, block_size)
        self._is_tried = True

    def _try(self, queries: int, keys: int, block_size: int) -> None:
        spec, sequences = self.spec, Sequences.alike(1, queries, keys)
        batch = (1,) if spec.layout is Layout.DENSE else ()
        key_rows = (*batch, keys)
        if spec.layout is Layout.PAGED:
            blocks = np.arange(-(-keys // block_size))
            sequences = sequences._replace(block_size=block_size, block_ids=blocks)
            key_rows = len(blocks), block_size
        zeros = partial(torch.zeros, dtype=spec.dtype, device=self.device)
        q = zeros(*batch, queries, spec.num_heads, spec.head_size)
        k = zeros(*key_rows, spec.num_kv_heads, spec.head_size)
        v = zeros(*key_rows, spec.num_kv_heads, spec.value_head_size)
        kernel = self._dense_kernel(1, queries, keys) if batch else self._kernel(sequences)
        with compiling(f"{self.name} for {spec}"), torch.cuda.device_of(q):
            kernel(q, k, v, None)


def _attend_dense(
    kernel: Kernel,
    blind: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    out: torch.Tensor | None,
) -> Result:
    with torch.cuda.device_of(q):
        if not blind:
            return with_sinks(kernel(aligned(q), aligned(k), aligned(v), out), sinks)
        part, lse = kernel(aligned(q[:, blind:]), aligned(k), aligned(v), None)
    if lse is not None:
        lse = F.pad(lse, (0, 0, blind, 0), value=-math.inf)
    return with_sinks((F.pad(part, (0, 0, 0, 0, blind, 0)), lse), sinks)


def _as_packed(
    kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None
) -> Result:
    if torch.cuda.is_current_stream_capturing():
        _captured.add(kernel)
    rows = None if out is None else out.flatten(0, 1)
    result, lse = kernel(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), rows)
    if out is None or result is not rows:
        out = result.unflatten(0, q.shape[:2])
    return out, None if lse is None else lse.unflatten(0, q.shape[:2])
