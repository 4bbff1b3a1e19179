"""Loads the latent kernel for one spec, and launches it."""

from functools import cache, lru_cache

import torch

from accel import AttentionSpec
from accel.plugin import compiling
from accel_cuda.jit import driver, nvrtc
from accel_cuda.kernels.launch import BaseLauncher, Call
from accel_cuda.kernels.sm90.latent.traits import (
    BAND_KEYS,
    COMBINE_CTAS_PER_SM,
    COMBINE_THREADS,
    LATENT_PARAMS,
    THREADS,
    LatentTraits,
)
from accel_cuda.kernels.sm90.latent.work import MAX_STREAM_TOKENS, LatentPlanner
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT
from accel_cuda.kernels.strides import View, byte_strides, paged_cache

RECORD_BYTES = 16
PANEL_COLUMNS = 64


@cache
def _load(traits: LatentTraits, device: torch.device) -> tuple[driver.Kernel, driver.Kernel]:
    with compiling(f"HOPPER_ATTN for head size {traits.head_size}"), torch.cuda.device(device):
        module = driver.load_module(nvrtc.cached_cubin(traits.program()))
        return (
            driver.Kernel(module, "attend", THREADS, SHARED_LIMIT, pdl=True),
            driver.Kernel(module, "combine", COMBINE_THREADS, pdl=True),
        )


class LatentLauncher(BaseLauncher):
    def __init__(self, spec: AttentionSpec, block_size: int, device: torch.device) -> None:
        traits = LatentTraits.of(spec, block_size)
        super().__init__(spec, traits, device)
        self.planner = LatentPlanner(spec, self.runtime)
        self._attend, self._combine = _load(traits, device)
        self._itemsize, self._uses_tma = traits.cache_bytes, traits.uses_tma
        self._cta_group_bytes = 2 * MAX_STREAM_TOKENS * RECORD_BYTES
        self._combine_ctas = COMBINE_CTAS_PER_SM * self.runtime.target.sms

    def _launch(self, call: Call) -> None:
        ctas, stream = self.planner.ctas, call.stream
        listed_keys = 0, 0, 0
        if (indices := call.inputs.key_indices) is not None:
            if indices.stride(1) != 1:
                indices = indices.contiguous()
            # An empty tensor's address is null, which would mean all keys.
            address = indices.data_ptr() or call.q[0]
            listed_keys = address, indices.stride(0), indices.shape[1]
        keys = _sources(call.k, self._itemsize, self._uses_tma)
        values = keys if self._spec.latent else _sources(call.v, self._itemsize, self._uses_tma)
        params = LATENT_PARAMS.pack(
            call.params, ctas, self.planner.stream_tokens, call.scratch,
            *listed_keys, *keys, *values,
        )  # fmt: skip
        self._attend.launch(ctas, 1, stream, params)
        if call.work.cta_groups or call.work.num_combines:
            self._combine.launch(self._combine_ctas, 1, stream, params)


@lru_cache(4096)
def _sources(view: View, itemsize: int, uses_tma: bool) -> tuple[bytes, bytes]:
    """A cache's keys or values as `cp.async` reads them, and as TMA does, a band at a time."""
    if not uses_tma:
        return paged_cache(view, itemsize), b""
    address, (blocks, tokens, heads, size), _ = view
    block_bytes, token_bytes, head_bytes = byte_strides(view, itemsize)
    panels = size // PANEL_COLUMNS
    return paged_cache(view, itemsize), driver.encode_tensor_map(
        address,
        [PANEL_COLUMNS, tokens, panels, heads, blocks],
        [token_bytes, itemsize * PANEL_COLUMNS, head_bytes, block_bytes],
        [PANEL_COLUMNS, BAND_KEYS, panels, 1, 1],
        itemsize,
    )
