"""Packed and paged plans, whose programs read their work from a list on the device."""

import torch

from accel.attn.batch import Batch
from accel.attn.cache import KVCache
from accel.attn.capabilities import Feature
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DeviceImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.kernels.schedule.device import DeviceWorkList
from accel.kernels.schedule.split_kv import one_wave_splits, partial_cost
from accel.kernels.schedule.tiles import Geometry
from accel.kernels.schedule.worklist import HostWorkList, WorkList
from accel.kernels.triton.arguments import (
    descriptors,
    given_in,
    is_strided,
    outputs_for,
    readable,
    scales_of,
)
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import Phase, phase_of
from accel.kernels.triton.traits import NO_MASK
from accel.kernels.triton.visibility import rule_of
from accel.utils.index import cdiv
from accel.utils.tensors import Result

COMBINE_PROGRAMS_PER_SM = 16
WRITTEN_CACHES = Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.LATENT


class _ListedAttention:
    """The launches that follow a work list, whoever wrote it."""

    def _build(
        self,
        builder: KernelBuilder,
        metadata: AttentionMetadata | DeviceMetadata,
        phase: Phase | None = None,
    ) -> Geometry:
        """Builds every kernel now, so that a failure comes before anything is written."""
        spec, traits, sizes = builder.spec, builder.traits, metadata.descriptor
        self._builder, self._vector, self._kv_vector = builder, traits.vector, traits.kv_vector
        phase = phase or phase_of(traits, sizes.sequences, metadata.num_tokens, sizes.max_query_len)
        self._phase = builder.paired(phase, 1, metadata.num_tokens, is_even=False)
        self._build_attention(is_strided=False)
        self._combine = builder.combine(is_listed=True)
        self._most_combine_programs = COMBINE_PROGRAMS_PER_SM * builder.target.sms
        self._partial_floats = traits.heads * traits.partial_size
        tiling = builder.tilings[self._phase]
        self._tile_tokens = tiling.tokens
        # Key indices are split in place of keys, and the list splits nothing for a single CTA.
        ctas = 1 if spec.has_key_indices else tiling.ctas
        return Geometry(tiling.tokens, tiling.tile.keys, ctas, partial_cost(spec))

    def _build_attention(self, is_strided: bool) -> None:
        self._builder.attention(self._phase, NO_MASK, is_strided)
        if self._builder.spec.has_key_indices:
            self._builder.attention(Phase.PICKED, NO_MASK, is_strided)
            self._builder.combine(is_listed=False)

    def _follow(
        self, work: WorkList, table: torch.Tensor, metadata: AttentionMetadata | DeviceMetadata
    ) -> None:
        self._list, self._block_table = work, table
        rule = rule_of(metadata.visibility, work.query_rows_at)
        self._fixed = self._tile_tokens, work.combines_at, rule, *self._builder.score_terms

    def forward(self, inputs: AttentionInputs) -> Result:
        builder, work, vector, k, v = self._builder, self._list, self._vector, inputs.k, inputs.v
        q, q_strides = readable(inputs.q, vector)
        if builder.traits.block_size:  # a cache is never copied
            k_strides, v_strides, strided = (
                k.stride(),
                v.stride(),
                is_strided(k, v, self._kv_vector),
            )
        else:
            (k, k_strides), (v, v_strides) = readable(k, vector), readable(v, vector)
            strided = False
        rows, phase, splits = q.shape[0], self._phase, 1
        programs, partials = work.max_tiles * builder.traits.kv_heads, work.max_partials
        if (picks := inputs.key_indices) is not None:
            phase, tiling = Phase.PICKED, builder.tilings[Phase.PICKED]
            jobs, kv_tiles = rows * builder.traits.kv_heads, picks.shape[1] // tiling.tile.keys
            splits = one_wave_splits(jobs, kv_tiles, tiling.ctas)
            programs, partials = programs * self._tile_tokens * splits, rows * splits * (splits > 1)
        attend, traits = builder.attention(phase, NO_MASK, strided)
        out, lse, tensors, flags = outputs_for(
            builder.spec, inputs, partials * self._partial_floats
        )
        stream = builder.runtime.current_stream()
        work.use_on(stream)
        attend(
            programs * builder.tilings[phase].group_parts,
            stream,
            (q, k, v, *tensors, work.buffer, self._block_table),
            (
                *(q_strides, k_strides, v_strides),
                *descriptors(k, v, traits),
                given_in(inputs, inputs.mask, traits),
                *(*flags, k.shape[0], rows, splits, *self._fixed),
            ),
        )
        if splits > 1:
            builder.combine(is_listed=False)(rows * traits.heads, stream, tensors, (*flags, splits))
        if work.max_partials:  # it also clears the padding of a list from the device
            programs = min(work.max_combines * traits.heads, self._most_combine_programs)
            self._combine(
                programs, stream, (*tensors, work.buffer), (*flags, rows, work.combines_at)
            )
        return out, lse


class TritonImpl(_ListedAttention, AttentionImpl):
    def __init__(self, builder: KernelBuilder, metadata: AttentionMetadata) -> None:
        self.metadata, geometry = metadata, self._build(builder, metadata)
        if builder.traits.block_size:
            builder.write()
        work = HostWorkList(builder.runtime, metadata, geometry)
        # Together, the queries that share a prefix may fill a taller tile.
        sharing = max(prefix.tokens for prefix in work.cascade.prefixes) if work.cascade else 0
        if (
            self._phase is Phase.DECODE
            and sharing > 2 * geometry.tile_tokens
            and not metadata.capacity
        ):
            work = HostWorkList(
                builder.runtime, metadata, self._build(builder, metadata, Phase.SHORT)
            )
        self._work = work
        self._follow(work, work.buffer[work.block_table_at :], metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        self._work.update(metadata)
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._work.slot_mapping, self._write, WRITTEN_CACHES)

    def _write(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor
    ) -> None:
        builder, vector, keys = self._builder, self._vector, cache.key
        values = keys if v is None else cache.value
        if strided := is_strided(keys, values, self._kv_vector):
            self._build_attention(is_strided=True)  # it may fail
        k, k_strides = readable(k, vector)
        v, v_strides = (k, k_strides) if v is None else readable(v, vector)
        stream = builder.runtime.current_stream()
        self._work.use_on(stream)
        builder.write(strided)(
            k.shape[0] * cdiv(builder.traits.kv_heads, builder.traits.written_heads),
            stream,
            (k, v, keys, values, slots),
            (k_strides, v_strides, keys.stride(), values.stride(), scales_of(cache), len(keys)),
        )


class TritonDeviceImpl(_ListedAttention, DeviceImpl):
    def __init__(self, builder: KernelBuilder, metadata: DeviceMetadata) -> None:
        self.metadata = metadata
        self._work = DeviceWorkList(builder.runtime, metadata, self._build(builder, metadata))
        self._follow(self._work, metadata.block_tables, metadata)

    def refresh(self, batch: Batch | None) -> None:
        self._work.refresh(batch)
