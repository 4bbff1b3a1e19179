"""What a call does before any attention kernel is launched: its outputs, scratch and `Params`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, Result
from accel_cuda.jit import runtime
from accel_cuda.kernels import optional_inputs
from accel_cuda.kernels.device_runtime import runtime_for
from accel_cuda.kernels.params import PARAMS
from accel_cuda.kernels.strides import View, can_read, readable
from accel_cuda.kernels.traits import AttentionTraits
from accel_cuda.kernels.work import Work

STATS_BYTES = 8  # a partial's row_max and row_sum


@dataclass(slots=True)
class Call:
    work: Work
    stream: int
    params: bytes  # a packed `Params`
    q: View
    k: View
    v: View
    out: int  # the address
    scratch: int  # it begins with any saved states, and then has the decode kernel's partials
    inputs: AttentionInputs


class BaseLauncher(ABC):
    """Making one compiles the kernels. Calls may come from several threads."""

    def __init__(self, spec: AttentionSpec, traits: AttentionTraits, device: torch.device) -> None:
        self.runtime = runtime_for(device)
        self._spec, self._index, self._is_paged = spec, device.index, traits.paged
        self._empty = runtime.tensor_factory()
        self._has_optional = traits.masked or traits.alibi or spec.kv_dtype is not None
        self._cta_group_bytes = 0  # of scratch, for each CTA group of a decode kernel

    @abstractmethod
    def _launch(self, call: Call) -> None:
        """Launches the kernels of its architecture."""

    def attend(self, work: Work, inputs: AttentionInputs) -> Result:
        if runtime.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.attend(work, inputs)
        q, k, v, sinks, out = inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.out
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        q_strides, k_strides, v_strides = q.stride(), k.stride(), v.stride()
        if not can_read(q_at, q_strides):
            return self.attend(work, replace(inputs, q=readable(q)))
        # A cache is never copied: an unaligned one goes to another backend.
        if not (self._is_paged or (can_read(k_at, k_strides) and can_read(v_at, v_strides))):
            return self.attend(work, replace(inputs, k=readable(k), v=readable(v)))
        k_view, v_view = (k_at, k.shape, k_strides), (v_at, v.shape, v_strides)

        spec, q_shape = self._spec, q.shape
        if out is None:
            out = self._empty((q_shape[0], *work.out_sizes), work.out_strides, spec.dtype)
        out_at = out.data_ptr()
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if spec.return_lse else None
        if sinks is not None:
            sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        optional, _copies = optional_inputs.pack(inputs) if self._has_optional else (b"", ())
        stream = runtime.current_stream(self._index)
        if work.work_list is not None:
            work.work_list.use_on(stream)

        # The tile kernel's partials and their stats end the scratch memory.
        rows = work.num_partials * spec.num_heads
        groups = work.cta_groups
        partials_at = work.state_bytes
        if groups > 1:
            partials_at += groups * work.row_tiles * self._cta_group_bytes
        stats_at = partials_at + 4 * rows * spec.value_head_size
        scratch = stats_at and runtime.allocate(stats_at + STATS_BYTES * rows, stream)
        try:
            params = PARAMS.pack(
                work.problem,
                q_at, q_strides[0], q_strides[-3], q_strides[-2],
                out_at, 0 if lse is None else lse.data_ptr(),
                scratch + partials_at, scratch + stats_at,
                0 if sinks is None else sinks.data_ptr(),
                sinks is not None and sinks.dtype is torch.float32, q_shape[0], optional,
            )  # fmt: skip
            q_view = q_at, q_shape, q_strides
            call = Call(work, stream, params, q_view, k_view, v_view, out_at, scratch, inputs)
            self._launch(call)
        finally:
            if scratch:
                runtime.free(scratch)
        return out, lse
