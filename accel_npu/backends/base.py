"""What every backend does differently on Ascend: its block size, and its plans' checks."""

import torch
from accel.attn.kernel import Launch

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache
from accel.attn.plan import Plan
from accel.errors import UnsupportedError
from accel_npu.backends.graph import is_capturing, refuse_capture
from accel_npu.backends.pages import BLOCK_SIZE

MAX_HEADS = 256
MAX_TOKENS = 2**20  # in one sequence, and in one call
MAX_CACHE_ELEMENTS = 2**31 - 1


class AscendPlan(Plan):
    def _launch_for(self, cache: KVCache | None) -> Launch:
        if cache is not None and not (_is_plain(cache.key) and _is_plain(cache.value)):
            cache._is_odd = True  # the core asks only for alignment
        try:
            launch = super()._launch_for(cache)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}. It reads contiguous caches of up to {MAX_CACHE_ELEMENTS} elements"
            ) from None
        if not getattr(launch, "can_be_captured", False) and is_capturing():
            refuse_capture(self.backend_name)
        return launch


class AscendBackend(AttentionBackend):
    _plan_class = AscendPlan
    _default_block_size = BLOCK_SIZE


def _is_plain(store: torch.Tensor) -> bool:
    return store.is_contiguous() and store.numel() <= MAX_CACHE_ELEMENTS
