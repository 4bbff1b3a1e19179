"""What all backends on Ascend share: the block size, the caches that they read, and capture."""

import accel
from accel.plugin import AttentionImpl, Feature, Uncapturable
from accel_npu.backends.pages import PAGE_SIZE
from accel_npu.device.vendor import is_capturing

MAX_HEADS = 256
MAX_TOKENS = 2**20  # in one sequence, and in one call
MAX_CACHE_ELEMENTS = 2**31 - 1


class AscendBackend(accel.AttentionBackend):
    default_block_size = PAGE_SIZE

    def refuses_cache(self, cache: accel.KVCache) -> str | None:
        if self.capabilities.supports(Feature.UNALIGNED_CACHE):
            return None
        stores = cache.key, cache.value
        if all(x.is_contiguous() and x.numel() <= MAX_CACHE_ELEMENTS for x in stores):
            return super().refuses_cache(cache)
        return f"reads only contiguous caches of up to {MAX_CACHE_ELEMENTS} elements"

    def uncapturable(self, impl: AttentionImpl) -> AttentionImpl:
        return Uncapturable(impl, is_capturing, self.capture_refusal)

    @property
    def capture_refusal(self) -> str:
        return (
            f"{self.name} cannot run this call inside a graph capture; on Ascend only ASCEND_FIA "
            "can, for a capacity of up to 2047 sequences or 4096 tokens. Run it outside the graph"
        )
