"""`ASCEND_ATB`: the four attention operators of the NNAL package, one for each kind of step."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from accel.attn.kernel import Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.step import Step
from accel.attn.tensors import Result, upload

from accel.attn.cache import KVCache
from accel.attn.spec import AttentionSpec, AttentionType, Layout
from accel.attn.tables import Ints
from accel_npu import masks
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.pages import BLOCK_SIZE, Pages, as_blocks
from accel_npu.backends.ragged import Call, RaggedLaunch, Rows
from accel_npu.backends.segments import Segments
from accel_npu.backends.writes import own_rows, reshape_and_cache
from accel_npu.machine import ATB, ATB_CHIPS
from accel_npu.masks import Operator
from accel_npu.vendor import torch_npu

MAX_SEQUENCES = 1024  # in one call: the lowest limit that the vendor states for any operator
MAX_FRESH_TOKENS = 2048  # in a sequence for `_npu_flash_attention`, whose mask is their square
MAX_MASK_ELEMENTS = 2**26


class AtbBackend(AscendBackend):
    name = "ASCEND_ATB"
    limits = Limits(
        packages=(ATB,),
        chips=ATB_CHIPS,
        layouts=(Layout.PACKED, Layout.PAGED),
        attn_types=(AttentionType.DECODER, AttentionType.ENCODER_DECODER),
        dtypes=HALF_DTYPES,
        head_sizes=(64, 128),
        block_size_multiple=BLOCK_SIZE,
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        lacks=(
            Feature.WINDOW,
            Feature.SOFTCAP,
            Feature.SINKS,
            Feature.LSE,
            Feature.OTHER_VALUE_SIZE,
            Feature.NONPOSITIVE_SCALE,
            Feature.DEVICE_VALUES,
            Feature.ODD_CACHE,
        ),
    )

    def _prepare(self, step: Step) -> Launch:
        return AtbLaunch(step)


class AtbLaunch(Launch):
    """A fresh prefill reads the rows that it is given; any other step reads blocks."""

    def update(self, step: Step) -> None:
        super().update(step)
        self._slots = step.slots.int()
        self._written: tuple[torch.Tensor, torch.Tensor] | None = None
        is_fresh = (
            step.spec.is_causal
            and step.max_kv_len <= MAX_FRESH_TOKENS
            and np.array_equal(step.query_lens, step.kv_lens)
            and np.array_equal(step.new_kv_lens, step.kv_lens)
        )
        self._fresh = _FreshLaunch(step) if is_fresh else None
        is_packed = step.spec.layout is Layout.PACKED
        self._blocks = None if is_fresh and is_packed else _BlockLaunch(step)

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        k, v = own_rows(k, cache), own_rows(v, cache)
        reshape_and_cache(cache, k, v, self._slots[: len(k)])
        if self._fresh:
            self._written = k, v

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        written, self._written = self._written, None
        if self._blocks and not written:
            return self._blocks.attend(q, k, v, sinks, out)
        assert self._fresh
        return self._fresh.attend(q, *(written or (k, v)), sinks, out)


class _FreshLaunch(RaggedLaunch):
    def _calls(self) -> Iterator[tuple[Segments, Call]]:
        step = self.step
        for group in Segments.of(step).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
            longest = int(group.kv_lens.max())
            positions = torch.arange(longest, device=step.device)
            mask = masks.causal(Operator.ATB_FLASH, step.spec.dtype, positions, longest)
            options = {"mask": mask, "seq_len": _on_host(group.query_lens)}
            yield group, partial(self._attend, options, self._key_rows(group))

    def _attend(
        self,
        options: dict[str, Any],
        key_rows: Rows,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> Result:
        key, value = k[key_rows].contiguous(), v[key_rows].contiguous()
        return _call("_npu_flash_attention", self.step.spec, q, key=key, value=value, **options)


class _BlockLaunch(RaggedLaunch):
    def __init__(self, step: Step) -> None:
        self._pages = Pages(step)
        super().__init__(step)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        if self.step.spec.layout is Layout.PACKED:
            k, v = k.index_select(0, self._sources), v.index_select(0, self._sources)
        return super().attend(q, as_blocks(k), as_blocks(v), sinks, out)

    @cached_property
    def _sources(self) -> torch.Tensor:
        return upload(self._pages.sources, self.step.device)

    def _calls(self) -> Iterator[tuple[Segments, Call]]:
        step, segments, most_tokens = self.step, self._pages.segments(), MAX_TOKENS
        if not step.spec.is_causal or step.max_query_len == 1:
            # Without a mask, each query is a decode of its own.
            segments, prepare = segments.cut(1, is_causal=False), self._decode
        elif not ((segments.kv_lens - segments.query_lens) % BLOCK_SIZE).any():
            prepare = self._prefill  # the vendor tests it only on prefixes of whole blocks
        else:
            most_tokens = min(MAX_MASK_ELEMENTS // step.max_kv_len, MAX_TOKENS)
            segments, prepare = segments.cut(most_tokens, is_causal=True), self._mixed
        for group in segments.groups(MAX_SEQUENCES, most_tokens, counts_keys=False):
            table = upload(self._pages.table(group), step.device)
            paging = {"block_table": table, "context_lens": _on_host(group.kv_lens)}
            yield group, partial(self._attend, paging, *prepare(group))

    def _decode(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        return "_npu_paged_attention", dict

    def _prefill(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        mask = masks.template(Operator.ATB_QLENS, self.step.spec.dtype, self.step.device)
        options = {"mask": mask, "seq_len": _on_host(group.query_lens)}
        return "_npu_flash_attention_qlens", lambda: options

    def _mixed(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        step = self.step
        positions, keys = upload(group.positions, step.device), int(group.kv_lens.max())

        def options() -> dict[str, Any]:
            mask = masks.causal(Operator.ATB_SPLITFUSE, step.spec.dtype, positions, keys)
            return {"mask": mask, "seq_len": _on_host(group.query_lens)}

        # A small mask is kept for every layer. A large one only ever exists a piece at a time.
        is_small = step.total_queries * step.max_kv_len <= MAX_MASK_ELEMENTS
        return "_npu_paged_attention_splitfuse", cache(options) if is_small else options

    def _attend(
        self,
        paging: dict[str, Any],
        name: str,
        options: Callable[[], dict[str, Any]],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> Result:
        return _call(name, self.step.spec, q, key_cache=k, value_cache=v, **paging, **options())


def _call(name: str, spec: AttentionSpec, q: torch.Tensor, **options: Any) -> Result:
    """By keyword, since the operators order their arguments differently."""
    out = torch.empty_like(q)
    heads = {"num_heads": spec.num_heads, "num_kv_heads": spec.num_kv_heads}
    getattr(torch_npu(), name)(query=q, scale_value=spec.scale, out=out, **heads, **options)
    return out, None


def _on_host(lengths: Ints) -> torch.Tensor:
    return torch.from_numpy(lengths.astype(np.int32))
