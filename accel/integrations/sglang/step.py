"""The tensors and plans that serve SGLang's batches of one capacity."""

from typing import Any

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch, Capacity
from accel.attn.device_plan import DevicePlan
from accel.integrations.sglang.pool import Pool, Table


class Step:
    """A graph holds its tensors' addresses, so each batch is copied into them."""

    @torch.inference_mode(False)  # they are written both inside that mode and outside
    def __init__(self, pool: Pool, capacity: Capacity, has_tree: bool) -> None:
        self._pool, self.capacity = pool, capacity
        count = capacity.sequences
        self._starts = torch.zeros(count + 1, dtype=torch.int32, device=pool.device)
        self._own_lens, encoder_lens = self._starts.new_zeros(count), self._starts.new_zeros(count)
        self._lens = {x: encoder_lens if x is Table.CROSS else self._own_lens for x in pool.tables}
        self._tables = {x: pool.new_table(x, count, capacity.max_kv_len) for x in pool.tables}
        self._plans: dict[tuple[AttentionBackend, Table], DevicePlan] = {}
        self._filled: tuple[int, int | None] | None = None
        self._hints: dict[Table, Batch] = {}
        self._window_slots: Any = None
        shape = capacity.tokens, capacity.max_query_len
        self.tree = self._starts.new_ones(shape, dtype=torch.bool) if has_tree else None

    def fill(self, batch: Any, queries: int | None) -> None:
        """`queries` is each sequence's count, if the batch's mode fixes it."""
        count, starts = batch.batch_size, self._starts
        if self._filled != (count, queries):
            self._filled = count, queries
            for lens in self._lens.values():
                lens[count:].zero_()
            if queries is not None:
                starts.copy_(torch.arange(len(starts), device=starts.device).clamp(max=count))
                starts *= queries
        if queries is None:
            torch.cumsum(batch.extend_seq_lens, 0, dtype=torch.int32, out=starts[1 : count + 1])
            starts[count + 1 :] = starts[count]
        self._own_lens[:count] = batch.seq_lens
        if queries and batch.forward_mode.is_target_verify():  # its lengths leave out the drafts
            self._own_lens[:count] += queries
        if Table.CROSS in self._lens:
            self._lens[Table.CROSS][:count] = (
                0 if batch.encoder_lens is None else batch.encoder_lens
            )
        for table, out in self._tables.items():
            self._pool.fill_table(table, out, batch, self._lens[table][:count])

    def fill_tree(self, masks: torch.Tensor | None, is_square: bool) -> None:
        """`masks` is flat: each sequence's drafts by its drafts, or else by all its keys."""
        if (tree := self.tree) is None:
            return
        if masks is None or not len(masks):  # at capture, and on an idle rank
            tree.fill_(True)
        elif is_square:
            count = min(tree.numel(), len(masks))
            tree.view(-1)[:count] = masks[:count]
        else:
            drafts = tree.shape[1]
            row_ends = self._own_lens.repeat_interleave(drafts).cumsum(0)
            cells = row_ends[:, None] + torch.arange(-drafts, 0, device=tree.device)
            tree.copy_(masks[cells.clamp(0, len(masks) - 1)])  # padding has no mask

    def refresh(self, batch: Any, plans_on_host: bool) -> None:
        """Only launches, unless `plans_on_host`."""
        if Table.WINDOW in self._tables:
            self._window_slots = self._pool.window_slots(batch.out_cache_loc)
        self._hints = _host_batches(batch) if plans_on_host else {}
        for (_, table), plan in self._plans.items():
            plan.refresh(self._hints.get(table))

    def plan(self, backend: AttentionBackend, table: Table) -> DevicePlan:
        """Made on first use, which for a graph is in the runs that SGLang does before capture."""
        if (plan := self._plans.get((backend, table))) is None:
            plan = self._plans[backend, table] = backend.plan_on_device(
                self.capacity,
                query_start_loc=self._starts,
                kv_lens=self._lens[table],
                block_tables=self._tables[table],
            )
            plan.refresh(self._hints.get(table))
        return plan

    def slots(self, batch: Any, table: Table) -> torch.Tensor:
        if table is Table.WINDOW:
            return self._window_slots
        return batch.encoder_out_cache_loc if table is Table.CROSS else batch.out_cache_loc


def _host_batches(batch: Any) -> dict[Table, Batch]:
    """The lengths that the host knows exactly. While it verifies drafts, it knows only bounds."""
    mode = batch.forward_mode
    queries = [1] * batch.batch_size if mode.is_decode_or_idle() else batch.extend_seq_lens_cpu
    if mode.is_target_verify() or queries is None:
        return {}
    own = batch.seq_lens_cpu
    lens = {Table.FULL: own, Table.WINDOW: own, Table.CROSS: batch.encoder_lens_cpu}
    return {
        table: Batch(query_lens=queries, kv_lens=keys)
        for table, keys in lens.items()
        if keys is not None and len(keys) == len(queries)
    }
