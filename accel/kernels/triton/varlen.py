"""Packed and paged plans, whose programs read their work from a list on the device."""

import torch

from accel.attn.cache import KVCache
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.kernels.schedule.tiles import Geometry
from accel.kernels.schedule.worklist import HostWorkList
from accel.kernels.triton.arguments import is_strided, outputs_for, readable
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import phase_of
from accel.kernels.triton.traits import NO_MASK
from accel.utils.index import cdiv
from accel.utils.tensors import Result


class TritonImpl(AttentionImpl):
    def __init__(self, builder: KernelBuilder, metadata: AttentionMetadata) -> None:
        traits, sizes = builder.traits, metadata.descriptor
        self.metadata, self._builder, self._vector = metadata, builder, traits.vector
        self._phase = phase_of(traits, sizes.sequences, metadata.num_tokens, sizes.max_query_len)
        # All are built now, so that a failure comes before anything is written.
        builder.attention(self._phase)
        self._combine = builder.combine()
        if traits.block_size:
            builder.write()

        tiling, visibility = builder.tilings[self._phase], metadata.visibility
        geometry = Geometry(tiling.tokens, tiling.tile.keys, tiling.ctas)
        work = self._work = HostWorkList(builder.runtime, metadata, geometry)
        self._programs = work.max_tiles * traits.kv_heads * tiling.group_parts
        self._combine_programs = work.max_combines * traits.heads
        self._programs_per_row = cdiv(traits.kv_heads, traits.written_heads)
        self._scratch = work.max_partials * traits.heads * traits.partial_size
        window = visibility.window_left, visibility.window_right
        self._fixed = work.combines_at, work.block_table_at, *window, *builder.score_terms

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
            k.shape[0] * self._programs_per_row,
            stream,
            (k, v, keys, values, slots),
            (k_strides, v_strides, keys.stride(), values.stride(), cache.num_blocks),
        )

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
        attend = builder.attention(self._phase, NO_MASK, strided)
        out, lse, tensors, flags = outputs_for(builder.spec, inputs, self._scratch)
        stream = builder.runtime.current_stream()
        work.use_on(stream)
        attend(
            self._programs,
            stream,
            (q, k, v, *tensors, work.buffer),
            (q_strides, k_strides, v_strides, *flags, k.shape[0], *self._fixed),
        )
        if self._scratch:
            self._combine(
                self._combine_programs, stream, (*tensors, work.buffer), (*flags, work.combines_at)
            )
        return out, lse
