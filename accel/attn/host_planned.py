"""`plan_on_device` for a backend whose kernels are planned on the host."""

import logging
from functools import cache
from typing import Any

import numpy as np

from accel.attn.batch import Batch
from accel.attn.capabilities import Feature
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DeviceImpl
from accel.attn.inputs import AttentionInputs, check_tree_width
from accel.attn.results import empty_result
from accel.utils.index import cdiv
from accel.utils.tensors import Result

logger = logging.getLogger("accel")


class HostPlanned(DeviceImpl):
    """Makes an ordinary step at each refresh, from the caller's batch or else from the tensors."""

    def __init__(self, backend: Any, metadata: DeviceMetadata) -> None:
        self.metadata, self._backend = metadata, backend
        self._is_host = backend.machine.platform == "cpu"
        self._impl: AttentionImpl | None = None
        self._fewest_blocks: int | None = None

    def refresh(self, batch: Batch | None) -> None:
        backend = self._backend
        # On a device, a capacity keeps the addresses that a graph holds, or refuses the capture.
        # A backend with buckets pads to those instead, as they are what it compiled.
        capacity = None if self._is_host or backend.buckets else self.metadata.capacity
        step = backend.build_metadata(self._completed(batch) or self._read(batch), capacity)
        backend._require(step.descriptor)
        if self._impl is None or capacity is None:
            self._impl = backend.build_varlen(step)
            return
        if self._fewest_blocks is not None:  # a replay will not pass through `forward`
            step.check_blocks(self._fewest_blocks)
        self._impl.update(step)

    def forward(self, inputs: AttentionInputs) -> Result:
        assert self._impl is not None and inputs.cache is not None
        step, rows, blocks = self._impl.metadata, len(inputs.q), inputs.cache.num_blocks
        step.check_blocks(blocks)
        check_tree_width(inputs.mask, step.max_query_len)
        self._fewest_blocks = min(blocks, self._fewest_blocks or blocks)
        if rows == step.num_tokens:
            return self._impl.forward(inputs)
        if rows < step.num_tokens:
            out, lse = self._impl.forward(inputs.padded(step.num_tokens))
            return out[:rows], None if lse is None else lse[:rows]
        out, lse = empty_result(step.spec, inputs.q, inputs.sinks)
        if owned := step.num_tokens:
            out[:owned], own_lse = self._impl.forward(inputs.rows(slice(owned)))
            if lse is not None and own_lse is not None:
                lse[:owned] = own_lse
        return out, lse

    def _completed(self, hint: Batch | None) -> Batch | None:
        """The caller's batch with the plan's tables, if the backend can do with that."""
        if hint is None or self._is_host:
            return None
        tables: Any = hint.block_tables
        if tables is None:
            tables = self.metadata.block_tables[: len(hint.query_lens)]
        is_on_host = hint.block_tables is not None and isinstance(tables.ids, np.ndarray)
        needs_device = hint.device_kv_lens is not None or not is_on_host
        if needs_device and not self._backend.capabilities.supports(Feature.DEVICE_VALUES):
            return None
        return Batch(
            query_lens=hint.query_lens,
            kv_lens=np.where(hint.query_lens, hint.kv_lens or (), 0).astype(np.int64),
            block_tables=tables,
            new_kv_lens=[0] * len(hint.query_lens),
            device_kv_lens=hint.device_kv_lens,
            spans=hint.spans,
        )

    def _read(self, hint: Batch | None) -> Batch:
        """The step in the tensors. A sequence with more keys than the capacity allows has none."""
        metadata, room = self.metadata, self.metadata.capacity
        if not self._is_host:
            _announce_wait(self._backend.name)
        starts = metadata.query_start_loc.cpu().numpy().clip(0, room.tokens)
        queries, keys = np.diff(np.maximum.accumulate(starts)), metadata.kv_lens.cpu().numpy()
        keys = np.where((queries > 0) & (keys > 0) & (keys <= room.max_kv_len), keys, 0)
        width = cdiv(int(keys.max()), metadata.block_size)
        tables = metadata.block_tables[:, :width].cpu().numpy()
        kept = np.flatnonzero(queries)
        queries, keys, tables = queries[kept], keys[kept], tables[kept]
        spans = None
        if hint is not None and hint.spans:
            given = dict(enumerate(hint.spans))
            spans = [()] * bool(starts[0]) + [given.get(i, ()) for i in kept.tolist()]
        if starts[0]:  # the rows before the first sequence, as one with no keys
            queries, keys = np.append(starts[0], queries), np.append(0, keys)
            tables = np.pad(tables, ((1, 0), (0, 0)))
        return Batch(
            query_lens=queries,
            kv_lens=keys,
            block_tables=tables,
            new_kv_lens=[0] * len(keys),
            spans=spans,
        )


@cache
def _announce_wait(name: str) -> None:
    logger.warning(
        "accel waits for the device at each plan.refresh(), as %s plans on the host; "
        "to avoid that, pass refresh() a Batch with the step's lengths and block tables",
        name,
    )
