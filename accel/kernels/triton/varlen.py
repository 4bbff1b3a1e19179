"""Packed and paged plans, whose programs read their work from a list on the device."""

import torch

from accel.attn.batch import Batch
from accel.attn.cache import KVCache
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DeviceImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.kernels.schedule.device import DeviceWorkList
from accel.kernels.schedule.tiles import Geometry
from accel.kernels.schedule.worklist import HostWorkList, WorkList
from accel.kernels.triton.arguments import is_strided, outputs_for, readable
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import phase_of
from accel.kernels.triton.traits import NO_MASK
from accel.utils.index import cdiv
from accel.utils.tensors import Result

COMBINE_PROGRAMS_PER_SM = 16


class _ListedAttention:
    """The launches that follow a work list, whoever wrote it."""

    _work: WorkList
    _block_table: torch.Tensor

    def _build(
        self, builder: KernelBuilder, metadata: AttentionMetadata | DeviceMetadata
    ) -> Geometry:
        """Builds every kernel now, so that a failure comes before anything is written."""
        traits, sizes, visibility = builder.traits, metadata.descriptor, metadata.visibility
        self._builder, self._vector = builder, traits.vector
        self._phase = phase_of(traits, sizes.sequences, metadata.num_tokens, sizes.max_query_len)
        builder.attention(self._phase)
        self._combine = builder.combine()
        tiling = builder.tilings[self._phase]
        self._programs_per_tile = traits.kv_heads * tiling.group_parts
        self._most_combine_programs = COMBINE_PROGRAMS_PER_SM * builder.target.sms
        self._partial_floats = traits.heads * traits.partial_size
        self._fixed = visibility.window_left, visibility.window_right, *builder.score_terms
        return Geometry(tiling.tokens, tiling.tile.keys, tiling.ctas)

    def forward(self, inputs: AttentionInputs) -> Result:
        builder, work, vector, k, v = self._builder, self._work, self._vector, inputs.k, inputs.v
        q, q_strides = readable(inputs.q, vector)
        if builder.traits.block_size:  # a cache is never copied
            k_strides, v_strides, strided = k.stride(), v.stride(), is_strided(k, v, vector)
        else:
            (k, k_strides), (v, v_strides), strided = (
                readable(k, vector),
                readable(v, vector),
                False,
            )
        attend, rows = builder.attention(self._phase, NO_MASK, strided), q.shape[0]
        scratch = work.max_partials * self._partial_floats
        out, lse, tensors, flags = outputs_for(builder.spec, inputs, scratch)
        stream = builder.runtime.current_stream()
        work.use_on(stream)
        attend(
            work.max_tiles * self._programs_per_tile,
            stream,
            (q, k, v, *tensors, work.buffer, self._block_table),
            (
                q_strides,
                k_strides,
                v_strides,
                *flags,
                k.shape[0],
                rows,
                work.combines_at,
                *self._fixed,
            ),
        )
        if scratch:
            programs = min(work.max_combines * builder.traits.heads, self._most_combine_programs)
            self._combine(
                programs, stream, (*tensors, work.buffer), (*flags, rows, work.combines_at)
            )
        return out, lse


class TritonImpl(_ListedAttention, AttentionImpl):
    _work: HostWorkList

    def __init__(self, builder: KernelBuilder, metadata: AttentionMetadata) -> None:
        self.metadata, geometry = metadata, self._build(builder, metadata)
        if builder.traits.block_size:
            builder.write()
        self._work = HostWorkList(builder.runtime, metadata, geometry)
        self._block_table = self._work.buffer[self._work.block_table_at :]

    def update(self, metadata: AttentionMetadata) -> None:
        self._work.update(metadata)
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._work.slot_mapping, self._write)

    def _write(self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        builder, vector, keys, values = self._builder, self._vector, cache.key, cache.value
        if strided := is_strided(keys, values, vector):
            builder.attention(self._phase, NO_MASK, True)  # it may fail to build
        k, k_strides = readable(k, vector)
        v, v_strides = readable(v, vector)
        stream = builder.runtime.current_stream()
        self._work.use_on(stream)
        builder.write(strided)(
            k.shape[0] * cdiv(builder.traits.kv_heads, builder.traits.written_heads),
            stream,
            (k, v, keys, values, slots),
            (k_strides, v_strides, keys.stride(), values.stride(), cache.num_blocks),
        )


class TritonDeviceImpl(_ListedAttention, DeviceImpl):
    _work: DeviceWorkList

    def __init__(self, builder: KernelBuilder, metadata: DeviceMetadata) -> None:
        self.metadata, self._block_table = metadata, metadata.block_tables
        self._work = DeviceWorkList(builder.runtime, metadata, self._build(builder, metadata))

    def refresh(self, batch: Batch | None) -> None:
        self._work.refresh(batch)
