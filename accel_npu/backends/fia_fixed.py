"""FIA for a plan with a capacity: one call whose shapes and addresses never change."""

import math

import numpy as np
import torch
from accel.attn.kernel import Launch
from accel.attn.step import Step
from accel.attn.tensors import Result, upload

from accel.attn.batch import Capacity
from accel.attn.cache import KVCache
from accel.attn.spec import Layout
from accel.attn.tables import Ints, ranges
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fia_call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.graph import GraphTasks, is_capturing
from accel_npu.backends.pages import BLOCK_SIZE, Pages
from accel_npu.backends.segments import Segments
from accel_npu.backends.writes import Write
from accel_npu.vendor import torch_npu


def fits_one_call(capacity: Capacity) -> bool:
    return _entries(capacity) <= MAX_SEQUENCES and capacity.tokens <= MAX_TOKENS


class FixedFiaLaunch(Launch):
    """Rows that see no key, padding among them, go to filler sequences and are then cleared.

    Packed keys are first copied into blocks, since fillers need keys too.
    """

    can_be_captured = True

    def __init__(self, step: Step, mask: torch.Tensor | None, write: Write) -> None:
        self._mask, self._write = mask, write
        self._tasks = GraphTasks(step.device)
        self._buffers: dict[str, torch.Tensor] = {}
        self._workspaces: dict[tuple[str, bool], torch.Tensor] = {}
        super().__init__(step)

    def update(self, step: Step) -> None:
        super().update(step)
        capacity, pages = step.capacity, Pages(step)
        assert capacity is not None
        segments = pages.segments()
        query_lens, places = _with_fillers(segments, capacity)
        kv_lens = np.maximum(query_lens, 1)  # a causal call needs a key per query
        kv_lens[places] = segments.kv_lens
        width = math.ceil(max(capacity.max_kv_len, capacity.tokens) / BLOCK_SIZE)
        table = np.zeros((len(query_lens), width), np.int32)
        table[places] = pages.table(segments, width)
        is_filler = np.ones(capacity.tokens, bool)
        is_filler[ranges(segments.first_rows, segments.query_lens)] = False

        self._refill("table", upload(table, step.device))
        self._refill("is_filler", upload(is_filler[:, None], step.device))
        if step.spec.layout is Layout.PAGED:
            self._refill("slots", step.slots.int())
        else:
            slots = (step.num_kv_tokens // BLOCK_SIZE + capacity.sequences) * BLOCK_SIZE
            sources = np.pad(pages.sources, (0, slots - len(pages.sources)))
            self._refill("sources", upload(sources, step.device))
        self._lengths = Lengths(
            query_ends=query_lens.cumsum().tolist(),
            keys=kv_lens.tolist(),
            table=self._buffers["table"],
        )
        self._tasks.update()

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._write(cache, k, v, self._buffers["slots"][: len(k)])

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        spec, is_filler = self.step.spec, self._buffers["is_filler"]
        if spec.layout is Layout.PACKED:
            k, v = (x.index_select(0, self._buffers["sources"]) for x in (k, v))
        call = FiaCall(spec, self._mask, sinks)
        inputs = q.contiguous(), as_fia_cache(k), as_fia_cache(v)
        out, lse = self._capture(call, *inputs) if is_capturing() else call(*inputs, self._lengths)
        if lse is not None and spec.return_lse:
            lse = torch.where(is_filler, -math.inf if sinks is None else sinks.float(), lse)
        return out.masked_fill(is_filler[..., None], 0), lse

    def _capture(self, call: FiaCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        kind = call.name, call.needs_lse
        if kind not in self._workspaces:  # layers run in turn, so they can share one
            allocate = getattr(torch_npu(), f"_{call.name}_get_max_workspace")
            self._workspaces[kind] = allocate(q, k, v, **call.options(self._lengths))
        lse_shape = (*q.shape[:2], 1) if call.needs_lse else (0,)
        outputs = [torch.empty_like(q), q.new_empty(lse_shape, dtype=torch.float32)]

        def issue() -> None:
            options = call.options(self._lengths) | {"workspace": self._workspaces[kind]}
            getattr(torch_npu(), call.name).out(q, k, v, **options, out=outputs)

        self._tasks.capture(issue)
        return call.finish(*outputs)

    def _refill(self, name: str, values: torch.Tensor) -> None:
        """In place, since a graph keeps reading the first address."""
        if name in self._buffers:
            self._buffers[name].copy_(values)
        else:
            self._buffers[name] = values


def _entries(capacity: Capacity) -> int:
    """Each sequence may need a filler before it, and the last one after it."""
    return min(capacity.tokens, 2 * capacity.sequences + 1)


def _with_fillers(segments: Segments, capacity: Capacity) -> tuple[Ints, Ints]:
    """Query lengths that cover every row, and which of them are the segments'."""
    ends = np.append(0, segments.first_rows + segments.query_lens)
    gaps = segments.first_rows - ends[:-1]
    places = np.arange(len(segments)) + np.cumsum(gaps > 0)
    query_lens = np.zeros(_entries(capacity), np.int64)
    query_lens[places] = segments.query_lens
    query_lens[places[gaps > 0] - 1] = gaps[gaps > 0]
    # Many short fillers cost less than one long one; in decode each has one key.
    spare = query_lens[places.max(initial=-1) + 1 :]
    spare[:] = (capacity.tokens - ends[-1] + np.arange(len(spare))[::-1]) // max(len(spare), 1)
    return query_lens, places
