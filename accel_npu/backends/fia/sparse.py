"""Top-k attention over a latent cache, on `npu_sparse_flash_attention`."""

from itertools import pairwise

import torch

from accel.plugin import AttentionInputs, AttentionMetadata, Result, Segments, to_device
from accel_npu.backends.fia.call import split_latent
from accel_npu.backends.fia.compressed import GATHER_ELEMENTS, CompressedImpl
from accel_npu.backends.pages import PAGE_SIZE
from accel_npu.device.vendor import torch_npu

ABSORBED = 2  # `attention_mode`: the value is the key's latent part


class SparseImpl(CompressedImpl):
    """The operator wants a key's two parts in two tensors, so keys are copied first: those that
    each query picked or, where that would be more, all of the sequence's."""

    def update(self, metadata: AttentionMetadata) -> None:
        self.metadata, self._slots = metadata, metadata.slot_mapping.int()
        self._lists_all_keys = False  # which only a call without `key_indices` needs
        self._segments = Segments.of(metadata).in_window(metadata, PAGE_SIZE)
        starts = metadata.tables.starts[metadata.query_sequences]
        self._table_starts = to_device(starts[:, None], metadata.device)

    def forward(self, inputs: AttentionInputs) -> Result:
        metadata, spec = self.metadata, self.metadata.spec
        if inputs.key_indices is None:
            if not self._lists_all_keys:
                super().update(metadata)
                self._lists_all_keys = True
            return super().forward(inputs)
        out = inputs.q.new_zeros(len(inputs.q), spec.num_heads, spec.value_head_size)
        if not (picks := inputs.key_indices.shape[1]) or not len(segments := self._segments):
            return out, None
        whole = segments[
            (segments.query_lens > 1) & (segments.query_lens * picks > segments.kv_lens)
        ]
        starts, ends = whole.first_rows.tolist(), (whole.first_rows + whole.query_lens).tolist()
        for i, rows in enumerate(map(slice, starts, ends)):
            out[rows] = self._over_sequence(inputs, rows, whole[i : i + 1])
        most = max(1, GATHER_ELEMENTS // (picks * spec.head_size))
        for first, end in zip([0, *ends], [*starts, metadata.total_queries], strict=True):
            for rows in (slice(*each) for each in pairwise([*range(first, end, most), end])):
                out[rows] = self._over_picks(inputs, rows)
        return out, None

    def _picks(self, inputs: AttentionInputs, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        """These queries' key indices, and which of them the other rules allow."""
        assert inputs.key_indices is not None
        keys = inputs.key_indices[rows]
        first, end = (bound[rows, None] for bound in self.metadata.key_ranges)
        return keys, (keys >= first) & (keys < end)

    def _over_sequence(
        self, inputs: AttentionInputs, rows: slice, segment: Segments
    ) -> torch.Tensor:
        keys, is_seen = self._picks(inputs, rows)
        indices = torch.where(is_seen, keys - int(segment.first_keys[0]), -1)
        slots = self.slots_of(segment).view(1, -1)
        return self._sparse(inputs, inputs.q[None, rows], slots, indices[None])[0]

    def _over_picks(self, inputs: AttentionInputs, rows: slice) -> torch.Tensor:
        """Each query is a sequence of its own."""
        size, ids = self.metadata.block_size, self.metadata.device_block_ids
        keys, is_seen = self._picks(inputs, rows)
        keys = keys * is_seen
        blocks = ids[(self._table_starts[rows] + keys // size).clamp(max=len(ids) - 1)]
        indices = torch.where(is_seen, torch.arange(keys.shape[1], device=keys.device), -1)
        slots = blocks * size + keys % size
        return self._sparse(inputs, inputs.q[rows, None], slots, indices[:, None])[:, 0]

    def _sparse(
        self, inputs: AttentionInputs, q: torch.Tensor, slots: torch.Tensor, indices: torch.Tensor
    ) -> torch.Tensor:
        """`indices` is `[batch, queries, k]`: columns of `slots`, or -1."""
        assert inputs.cache is not None
        # Valid indices must come first. They are sorted as floats, which the vector cores can do.
        indices = indices.float().sort(descending=True).values.int()
        sees_none = indices[..., :1] < 0
        indices[..., :1].clamp_(min=0)  # a row with no key has no defined result
        q, query_rope = split_latent(q)
        k, key_rope = split_latent(inputs.cache.gather(slots, q.dtype)[0])
        out, _, _ = torch_npu().npu_sparse_flash_attention(
            q,
            k,
            k,
            indices[:, :, None],
            self.metadata.spec.scale,
            query_rope=query_rope,
            key_rope=key_rope,
            sparse_mode=0,
            attention_mode=ABSORBED,
        )
        return out.masked_fill(sees_none[..., None], 0)
