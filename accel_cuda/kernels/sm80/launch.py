"""Loads the kernel for one set of traits, and launches it."""

from functools import cache

import torch

from accel import AttentionSpec
from accel.plugin import compiling
from accel_cuda.kernels.decode import DecodeModule
from accel_cuda.kernels.launch import BaseLauncher, Call
from accel_cuda.kernels.sm80.traits import DECODE_PARAMS, AmpereTraits
from accel_cuda.kernels.sm80.work import AmperePlanner
from accel_cuda.kernels.strides import paged_cache


@cache
def _load(traits: AmpereTraits, device: torch.device) -> DecodeModule:
    with compiling(f"AMPERE_ATTN for head size {traits.head_size}"), torch.cuda.device(device):
        return DecodeModule(traits, traits.program(), DECODE_PARAMS, pdl=traits.architecture >= 90)


class AmpereLauncher(BaseLauncher):
    def __init__(self, spec: AttentionSpec, traits: AmpereTraits, device: torch.device) -> None:
        super().__init__(spec, traits, device)
        self.planner = AmperePlanner(spec, traits, self.runtime)
        self._module, self._itemsize = _load(traits, device), traits.cache_bytes
        self._cta_group_bytes = spec.num_kv_heads * traits.cta_scratch_bytes

    def _launch(self, call: Call) -> None:
        caches = paged_cache(call.k, self._itemsize), paged_cache(call.v, self._itemsize)
        self._module.launch(call, *caches)
