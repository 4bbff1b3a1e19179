"""SGLang's KV pool as accel's caches, and its request rows as block tables."""

import enum
from typing import Any

import torch
from sglang.kernels.ops.kvcache.kv_read_table import build_kv_read_table, build_kv_read_table_packed
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

from accel.attn.cache import KVCache
from accel.integrations.sglang.support import refuse
from accel.utils.index import cdiv


class Table(enum.Enum):
    """Which of a request's block tables a layer reads."""

    FULL = enum.auto()
    WINDOW = enum.auto()  # the same tokens, in a hybrid pool's smaller part for window layers
    CROSS = enum.auto()  # the encoder's tokens, which come first in the request's row


class Pool:
    """One model runner's pool. Keys and values are never copied."""

    def __init__(self, runner: Any) -> None:
        self._pool, self._rows = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        router = self._pool.layer_router
        self.tables = [Table.FULL]
        if router.routes_to(IdSpaceKind.SLIDING_WINDOW):
            self.tables.append(Table.WINDOW)
        if runner.model_config.is_encoder_decoder:
            self.tables.append(Table.CROSS)
        # The decoder's tokens follow the encoder's, so they may start in the middle of a page.
        self.block_size = 1 if Table.CROSS in self.tables else runner.page_size
        self.kv_dtype = self._pool.dtype if self._pool.dtype is torch.float8_e4m3fn else None
        self._check(runner, [router.view(part.name) for part in router.sub_pools()])
        self.device = self._rows.device
        self.max_kv_len = self._rows.shape[1]
        slots = self._pool.size + runner.page_size  # the first page is for padding
        self._same_blocks = torch.arange(cdiv(slots, self.block_size), device=self.device)
        self._storage = {table: self._rows.new_empty(0) for table in self.tables}
        self._caches: dict[tuple[int, bool], tuple[KVCache, Table]] = {}

    def _check(self, runner: Any, views: list[Any]) -> None:
        is_hybrid = Table.WINDOW in self.tables
        refuse(
            {
                "--enable-unified-memory": runner.runner_ids.is_translating,
                f"a {type(self._pool).__name__}": is_hybrid and type(self._pool) is not SWAKVPool,
                **{f"a {type(x).__name__}": type(x) is not MHATokenToKVPool for x in views},
            }
        )
        stored = self.kv_dtype or runner.dtype
        for view in views:
            layout = view.kv_cache_layout
            refuse(
                {
                    f"a {view.dtype} cache in a {runner.dtype} model": view.dtype != stored,
                    "a cache with scales for each block": view.is_quantized_kv_cache,
                    f"the cache layout {layout!r}": layout not in ("nhd", "hnd"),
                    "an encoder's keys in pages of layout 'hnd'": layout == "hnd"
                    and self.block_size != runner.page_size,
                }
            )

    def cache_of(self, layer: Any) -> tuple[KVCache, Table]:
        """Layers that share keys have one `layer_id`, and so the scales of the first of them."""
        stored = self._pool.layer_router.read(layer.layer_id)  # waits for a load from the host
        key = layer.layer_id, layer.is_cross_attention
        if key not in self._caches:
            is_hnd = stored.view.kv_cache_layout == "hnd"
            keys, values = (x.transpose(1, 2) if is_hnd else self._blocks(x) for x in stored.kv())
            cache = KVCache(keys, values, self._scale(layer.k_scale), self._scale(layer.v_scale))
            self._caches[key] = cache, self._table_of(layer)
        return self._caches[key]

    def _table_of(self, layer: Any) -> Table:
        if layer.is_cross_attention:
            return Table.CROSS
        is_window = self._pool.layer_router.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW)
        return Table.WINDOW if is_window else Table.FULL

    def _scale(self, scale: torch.Tensor | float | None) -> torch.Tensor | None:
        """A checkpoint may bring scales to a cache of 16 bits, where they mean nothing."""
        if self.kv_dtype is None or scale is None:
            return None
        return torch.as_tensor(scale, dtype=torch.float32, device=self.device).detach()

    def _blocks(self, slots: torch.Tensor) -> torch.Tensor:
        count = len(slots) // self.block_size
        return slots[: count * self.block_size].unflatten(0, (count, self.block_size))

    def window_slots(self, slots: torch.Tensor) -> torch.Tensor:
        return self._pool.translate_loc_from_full_to_swa(slots)

    def new_table(self, table: Table, sequences: int, max_kv_len: int) -> torch.Tensor:
        """Steps run one after another, so their tables share memory."""
        width = cdiv(max_kv_len, self.block_size)
        if len(self._storage[table]) < sequences * width:
            self._storage[table] = self._rows.new_zeros(sequences * width, dtype=torch.int32)
        return self._storage[table][: sequences * width].view(sequences, width)

    def fill_table(self, table: Table, out: torch.Tensor, batch: Any, lens: torch.Tensor) -> None:
        """Writes as far as each of `lens` reaches. SGLang's kernels read them on the device."""
        blocks = self._same_blocks
        if table is Table.WINDOW:
            blocks = self._pool.full_to_swa_index_mapping
            if self.block_size > 1:
                blocks = blocks[:: self.block_size] // self.block_size
        source = {
            "req_to_token": self._rows,
            "req_pool_indices": batch.req_pool_indices[: len(lens)],
            "seq_lens": lens,
            "v2p": blocks,
            "page_size": self.block_size,
        }
        if table is Table.CROSS or batch.encoder_lens is None:
            build_kv_read_table(**source, max_pages=out.shape[1], out=out)
        else:
            starts = torch.arange(0, out.numel() + 1, out.shape[1], device=self.device)
            build_kv_read_table_packed(
                **source,
                indptr=starts,
                max_tokens=out.numel(),
                out=out.view(-1),
                kv_start_idx=batch.encoder_lens,
            )
