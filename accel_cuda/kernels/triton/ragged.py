"""Packed and paged plans, whose programs read their work from a list on the device."""

import torch
from accel.attn.kernel import Launch
from accel.attn.step import Step
from accel.attn.tensors import Result

from accel.attn.cache import KVCache, apart_from
from accel_cuda.kernels.entries import Geometry, reach
from accel_cuda.kernels.triton.arguments import readable, results_for, stream_of, suits
from accel_cuda.kernels.triton.form import NO_MASK
from accel_cuda.kernels.triton.tiles import kind_of
from accel_cuda.kernels.triton.variants import Variants
from accel_cuda.kernels.worklist import WorkList


class RaggedLaunch(Launch):
    def __init__(self, variants: Variants, step: Step) -> None:
        spec, form, shape = variants.spec, variants.form, step.shape
        self.step, self._variants, self._vector = step, variants, form.vector
        self._kind = kind_of(form, shape.sequences, step.num_tokens, shape.max_query_len)
        # All now, so that a failure comes before anything is written.
        variants.attention(self._kind)
        self._merge = variants.merge()
        if form.block_size:
            variants.write()

        tiling = variants.tilings[self._kind]
        work = self._work = WorkList(
            step, Geometry(tiling.tokens, tiling.tile.keys, tiling.workers)
        )
        self._programs = work.max_entries * form.kv_heads * tiling.group_parts
        self._merge_programs = work.max_merges * form.heads
        self._programs_per_row = -(-form.kv_heads // form.written_heads)
        self._scratch = work.max_slots * form.heads * form.partial_size
        self._fixed = work.merges_at, work.blocks_at, *reach(spec), *variants.score_terms

    def update(self, step: Step) -> None:
        self._work.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        variants, work, vector = self._variants, self._work, self._vector
        keys, values = cache.key, cache.value
        cache_strides = keys.stride(), values.stride()
        is_strided = not (
            suits(keys, cache_strides[0], vector) and suits(values, cache_strides[1], vector)
        )
        if is_strided:
            variants.attention(self._kind, NO_MASK, True)  # it may fail to build
        k, v = apart_from(cache, k, v)
        k, k_strides = readable(k, vector)
        v, v_strides = readable(v, vector)
        stream = stream_of(variants.device)
        work.use_on(stream)
        variants.write(is_strided)(
            k.shape[0] * self._programs_per_row,
            stream,
            (k, v, keys, values, work.buffer),
            (k_strides, v_strides, *cache_strides, cache.num_blocks, work.slots_at),
        )

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        variants, work, vector = self._variants, self._work, self._vector
        q, q_strides = readable(q, vector)
        if variants.form.block_size:  # a cache is never copied
            k_strides, v_strides = k.stride(), v.stride()
            is_strided = not (suits(k, k_strides, vector) and suits(v, v_strides, vector))
        else:
            k, k_strides = readable(k, vector)
            v, v_strides = readable(v, vector)
            is_strided = False
        attend = variants.attention(self._kind, NO_MASK, is_strided)
        out, lse, tensors, flags = results_for(variants.spec, q, sinks, out, self._scratch)
        stream = stream_of(variants.device)
        work.use_on(stream)
        attend(
            self._programs,
            stream,
            (q, k, v, *tensors, work.buffer),
            (q_strides, k_strides, v_strides, *flags, k.shape[0], *self._fixed),
        )
        if self._scratch:
            self._merge(
                self._merge_programs, stream, (*tensors, work.buffer), (*flags, work.merges_at)
            )
        return out, lse
