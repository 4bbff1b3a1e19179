"""Running a variable-length kernel on just the rows that it has an answer for."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from accel.attn.kernel import Launch
from accel.attn.step import Step, blind_rows
from accel.attn.tensors import Result, aligned, upload

from accel.attn.cache import KVCache, apart_from
from accel.attn.merge import add_sinks
from accel.attn.results import without_keys
from accel.attn.spec import Layout
from accel.attn.tables import Ints, offsets, ranges
from accel_cuda.adapter.sequences import Sequences

if TYPE_CHECKING:
    from accel_cuda.adapter.varlen import VarlenBackend

# Takes q, k, v and `out`, which it may ignore. Gives an lse if the spec has sinks or return_lse.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], Result]
Rows = slice | torch.Tensor
Places = tuple[torch.Tensor, ...]  # blocks, and offsets within them


class VarlenLaunch(Launch):
    """Kernels disagree on empty sequences and on queries that see no key, so they meet neither."""

    def __init__(self, backend: "VarlenBackend", step: Step) -> None:
        self._backend = backend
        super().__init__(step)

    def update(self, step: Step) -> None:
        every = Sequences.of(step)
        blind = blind_rows(step.spec, every.query_lens, every.kv_lens)
        seeing = every.query_lens - blind
        kept = seeing > 0
        shown = every._replace(query_lens=seeing[kept], kv_lens=every.kv_lens[kept])
        self._kernel = self._backend._planned(shown) if kept.any() else None
        self.step, self._shown = step, shown
        self._query_rows = _rows(step.query_starts[:-1] + blind, seeing, step.device)
        self._is_whole = seeing.sum() == step.num_tokens
        if step.spec.layout is Layout.PACKED:
            self._key_rows = _rows(offsets(step.kv_lens)[:-1], step.kv_lens * kept, step.device)
        else:
            self._written = _written_places(step)
            self._tails = _tail_places(step) if self._backend.reads_tails else None
        vars(self).pop("_gathering", None)

    @torch.inference_mode()
    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        if self._written is None:
            return
        k, v = apart_from(cache, k, v)
        if self._tails is not None:
            cache.key[self._tails] = cache.value[self._tails] = k.new_zeros(())
        rows, places = self._written
        cache.key[places], cache.value[places] = k[rows], v[rows]

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        spec, kernel = self.step.spec, self._kernel
        if kernel is None:
            return without_keys(spec, q, sinks)
        if spec.layout is Layout.PACKED:
            k, v = aligned(k[self._key_rows]), aligned(v[self._key_rows])
        elif not self._backend._reads_in_place(k, v, self.step.block_size):
            blocks, kernel = self._gathering
            k, v = k[blocks].contiguous(), v[blocks].contiguous()
        with torch.cuda.device_of(q):
            if self._is_whole:
                return with_sinks(kernel(aligned(q), k, v, out), sinks)
            part, part_lse = kernel(aligned(q[self._query_rows]), k, v, None)
        whole, lse = without_keys(spec, q, None)
        whole[self._query_rows] = part
        if lse is not None and part_lse is not None:
            lse[self._query_rows] = part_lse
        return with_sinks((whole, lse), sinks)

    @cached_property
    def _gathering(self) -> tuple[torch.Tensor, Kernel]:
        """The blocks in use, and the kernel for a copy of just those."""
        assert self._shown.block_ids is not None
        blocks, places = np.unique(self._shown.block_ids, return_inverse=True)
        kernel = self._backend._planned(self._shown._replace(block_ids=places))
        return upload(blocks, self.step.device), kernel


def with_sinks(result: Result, sinks: torch.Tensor | None) -> Result:
    out, lse = result
    if sinks is None:
        return result
    assert lse is not None
    return add_sinks(out, lse, sinks)


def from_base_2(result: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> Result:
    """FlashInfer's kernels give the lse, if asked for it, as a logarithm to base 2."""
    if isinstance(result, torch.Tensor):
        return result, None
    return result[0], result[1] * math.log(2)


def _rows(firsts: Ints, counts: Ints, device: torch.device) -> Rows:
    """These runs of rows, as a slice if they touch."""
    firsts, counts = firsts[counts > 0], counts[counts > 0]
    first, total = int(firsts[:1].sum()), int(counts.sum())
    if not total or firsts[-1] + counts[-1] == first + total:
        return slice(first, first + total)
    return upload(ranges(firsts, counts), device)


def _written_places(step: Step) -> tuple[Rows, Places] | None:
    """The new keys that the cache keeps, and where. The host knows, which saves kernels."""
    if not step.total_new_keys:
        return None
    slots = step.host_slots
    rows = _rows(np.arange(len(slots)), (slots >= 0).astype(np.int64), step.device)
    return rows, _places(step, slots[slots >= 0])


def _tail_places(step: Step) -> Places | None:
    """The slots after each sequence's last new key, to the end of its block."""
    if not step.total_new_keys:
        return None
    lasts = step.host_slots[offsets(step.new_kv_lens)[1:][step.new_kv_lens > 0] - 1]
    firsts = lasts[lasts >= 0] + 1
    return _places(step, ranges(firsts, -firsts % step.block_size))


def _places(step: Step, slots: Ints) -> Places:
    return upload(np.array(np.divmod(slots, step.block_size)), step.device).unbind()
