"""Loads the latent kernel for one spec, and launches it."""

from dataclasses import replace
from functools import cache, lru_cache

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, Result, compiling
from accel_cuda.jit import driver, nvrtc, runtime
from accel_cuda.kernels import optional_inputs
from accel_cuda.kernels.device_runtime import runtime_for
from accel_cuda.kernels.params import PAGED_CACHE, PARAMS
from accel_cuda.kernels.sm90.latent.traits import (
    BAND_KEYS,
    DIVISION,
    LATENT_PARAMS,
    THREADS,
    TILE,
    VALUE_SIZE,
    LatentTraits,
)
from accel_cuda.kernels.sm90.latent.work import LatentPlanner, LatentWork
from accel_cuda.kernels.sm90.tma import BOX_COLUMNS, View, can_read, readable
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT

COMBINE_THREADS = 128
COMBINE_CTAS_PER_SM = 8
STATS_BYTES, RECORD_BYTES = 8, 16
MIN_SPLIT_KEYS = 2 * TILE
MAX_SPLITS = 1 << 16


@cache
def _load(traits: LatentTraits, device: torch.device) -> tuple[driver.Kernel, driver.Kernel]:
    with compiling("HOPPER_ATTN for latent attention"), torch.cuda.device(device):
        module = driver.load_module(nvrtc.cached_cubin(traits.program()))
        return (
            driver.Kernel(module, "attend", THREADS, SHARED_LIMIT, pdl=True),
            driver.Kernel(module, "combine", COMBINE_THREADS, pdl=True),
        )


class LatentLauncher:
    """Making one compiles the kernels. Calls may come from several threads."""

    def __init__(self, spec: AttentionSpec, block_size: int, device: torch.device) -> None:
        self.runtime = runtime_for(device)
        self.planner = LatentPlanner(spec, self.runtime)
        self._spec, self._index = spec, device.index
        self._traits = LatentTraits.of(spec, block_size)
        self._attend, self._combine = _load(self._traits, device)
        self._uses_tma, self._empty = self._traits.uses_tma, runtime.tensor_factory()
        self._combine_ctas = COMBINE_CTAS_PER_SM * self.runtime.target.sms

    def attend(self, work: LatentWork, inputs: AttentionInputs) -> Result:
        if runtime.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.attend(work, inputs)
        q, k, v, sinks, out = inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.out
        q_at, q_strides = q.data_ptr(), q.stride()
        if not can_read(q_at, q_strides):
            return self.attend(work, replace(inputs, q=readable(q)))
        spec, (tokens, heads, _) = self._spec, q.shape
        if out is None:
            strides = heads * VALUE_SIZE, VALUE_SIZE, 1
            out = self._empty((tokens, heads, VALUE_SIZE), strides, spec.dtype)
        lse = q.new_empty((tokens, heads), dtype=torch.float32) if spec.return_lse else None
        if sinks is not None:
            sinks = (sinks if sinks.dtype is spec.dtype else sinks.float()).contiguous()
        optional = b""
        if spec.kv_dtype is not None:
            inputs = optional_inputs.with_unit_strides(inputs)
            optional = optional_inputs.pack(inputs)
        listed_keys = 0, 0, 0, MAX_SPLITS
        if (indices := inputs.key_indices) is not None:
            if indices.stride(1) != 1:
                indices = indices.contiguous()
            top_k = indices.shape[1]
            # Null would mean all keys, and an empty tensor's address is null.
            at = indices.data_ptr() or q_at
            listed_keys = at, indices.stride(0), top_k, top_k // MIN_SPLIT_KEYS
        keys = _sources((k.data_ptr(), k.shape, k.stride()), k.itemsize, self._uses_tma)
        values = keys
        if not spec.latent:
            values = _sources((v.data_ptr(), v.shape, v.stride()), v.itemsize, self._uses_tma)
        stream = runtime.current_stream(self._index)
        work.work_list.use_on(stream)

        # Scratch holds the partials, then the records of their splits, then their stats.
        rows, records = work.num_partials * heads, work.num_split_records
        records_at = 2 * VALUE_SIZE * rows
        stats_at = records_at + RECORD_BYTES * records
        scratch = stats_at and runtime.allocate(stats_at + STATS_BYTES * rows, stream)
        try:
            common = PARAMS.pack(
                work.problem,
                q_at, 0, q_strides[0], q_strides[1],
                out.data_ptr(), 0 if lse is None else lse.data_ptr(),
                scratch, scratch + stats_at,
                0 if sinks is None else sinks.data_ptr(),
                sinks is not None and sinks.dtype is torch.float32, tokens, optional,
            )  # fmt: skip
            division = DIVISION.pack(common, *work.division, records)
            params = LATENT_PARAMS.pack(division, scratch + records_at, *listed_keys, *keys, *values)
            self._attend.launch(work.group_ctas, work.cta_groups, stream, params)
            if work.num_combines:
                combines = min(work.num_combines, self._combine_ctas)
                ctas = min(self._combine_ctas // combines, -(-heads // 4))
                self._combine.launch(ctas, combines, stream, params)
        finally:
            if scratch:
                runtime.free(scratch)
        return out, lse


@lru_cache(4096)
def _sources(view: View, itemsize: int, uses_tma: bool) -> tuple[bytes, bytes]:
    """A cache whose rows are aligned to 16 bytes, as `cp.async` and TMA read it."""
    address, (blocks, tokens, heads, size), strides = view
    # The driver checks even the stride of an axis of one element.
    block, token, head = (
        itemsize * (stride if count > 1 else size)
        for count, stride in zip((blocks, tokens, heads), strides, strict=False)
    )
    paged = PAGED_CACHE.pack(address, block, token, head, blocks)
    if not uses_tma:
        return paged, b""
    panels = size // BOX_COLUMNS
    return paged, driver.encode_tensor_map(
        address,
        [BOX_COLUMNS, tokens, panels, heads, blocks],
        [token, itemsize * BOX_COLUMNS, head, block],
        [BOX_COLUMNS, BAND_KEYS, panels, 1, 1],
    )
