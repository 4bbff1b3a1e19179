"""Top-k attention over a latent cache, on `npu_sparse_flash_attention`."""

import torch

from accel.plugin import AttentionInputs, AttentionMetadata, Result, to_device
from accel_npu.backends.fia.call import split_latent
from accel_npu.backends.fia.compressed import GATHER_ELEMENTS, CompressedImpl
from accel_npu.device.vendor import torch_npu

ABSORBED = 2  # `attention_mode`: the value is the key's latent part


class SparseImpl(CompressedImpl):
    """The operator wants a key's two parts in two tensors, so the picked keys are copied first."""

    def update(self, metadata: AttentionMetadata) -> None:
        self.metadata, self._slots = metadata, metadata.slot_mapping.int()
        self._is_planned = False  # listing every key is for calls without `key_indices`
        self._table_starts = to_device(
            metadata.tables.starts[metadata.query_sequences][:, None], metadata.device
        )

    def forward(self, inputs: AttentionInputs) -> Result:
        metadata, indices = self.metadata, inputs.key_indices
        if indices is None:
            if not self._is_planned:
                super().update(metadata)
                self._is_planned = True
            return super().forward(inputs)
        spec, queries = metadata.spec, metadata.total_queries
        out = inputs.q.new_zeros(len(inputs.q), spec.num_heads, spec.value_head_size)
        if indices.shape[1] and metadata.max_kv_len:
            most = max(1, GATHER_ELEMENTS // (indices.shape[1] * spec.head_size))
            for first in range(0, queries, most):
                rows = slice(first, min(first + most, queries))
                out[rows] = self._picked(inputs, rows, indices[rows])
        return out, None

    def _picked(self, inputs: AttentionInputs, rows: slice, indices: torch.Tensor) -> torch.Tensor:
        """Each query is a sequence of its own, whose keys are those that it picked and may see."""
        metadata, size, ids = (
            self.metadata,
            self.metadata.block_size,
            self.metadata.device_block_ids,
        )
        assert inputs.cache is not None
        first, end = (bound[rows, None] for bound in metadata.key_ranges)
        is_seen = (indices >= first) & (indices < end)
        keys = indices * is_seen
        blocks = ids[(self._table_starts[rows] + keys // size).clamp(max=len(ids) - 1)]
        k, _ = inputs.cache.gather(blocks * size + keys % size, inputs.q.dtype)
        # Valid indices must come first. They are sorted as floats, which the vector cores can do.
        columns = torch.arange(indices.shape[1], dtype=torch.float32, device=indices.device)
        order = columns.masked_fill(~is_seen, -1).sort(descending=True).values.int()
        sees_none = order[:, :1] < 0
        order[:, :1].clamp_(min=0)  # a row with no key has no defined result
        (q, query_rope), (k, key_rope) = split_latent(inputs.q[rows, None]), split_latent(k)
        out, _, _ = torch_npu().npu_sparse_flash_attention(
            q,
            k,
            k,
            order[:, None, None],
            metadata.spec.scale,
            query_rope=query_rope,
            key_rope=key_rope,
            sparse_mode=0,
            attention_mode=ABSORBED,
        )
        return out[:, 0].masked_fill(sees_none[..., None], 0)
