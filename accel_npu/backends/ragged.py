"""A packed or paged step as operator calls: one, unless it is past the operator's limits."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable

import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.shape import Shape
from accel.attn.step import Step
from accel.attn.tensors import Result, upload

from accel.attn.batch import Batch
from accel.attn.results import without_keys
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import Ints, offsets, ranges
from accel_npu.backends.pages import BLOCK_SIZE
from accel_npu.backends.segments import Segments

# Takes a group's contiguous queries, all the keys and values, and the sinks.
Call = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], Result]
Rows = slice | torch.Tensor


class RaggedLaunch(Launch):
    """Rows that no call covers, padding among them, keep the result of seeing no key."""

    @abstractmethod
    def _calls(self) -> Iterable[tuple[Segments, Call]]:
        """Does the host work for each group of segments."""

    def update(self, step: Step) -> None:
        super().update(step)
        self._parts = [
            (self._rows(group.first_rows, group.query_lens), call) for group, call in self._calls()
        ]

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        whole = None
        for rows, call in self._parts:
            part, part_lse = call(q[rows].contiguous(), k, v, sinks)
            if len(part) == len(q):
                return part, part_lse
            whole = whole or without_keys(self.step.spec, q, sinks)
            whole[0][rows] = part
            if part_lse is not None and whole[1] is not None:
                whole[1][rows] = part_lse
        return whole or without_keys(self.step.spec, q, sinks)

    def _key_rows(self, group: Segments) -> Rows:
        """Of packed keys."""
        return self._rows(offsets(self.step.kv_lens)[group.sequences], group.kv_lens)

    def _rows(self, firsts: Ints, counts: Ints) -> Rows:
        first, end = int(firsts[0]), int(firsts[-1] + counts[-1])
        if end - first == counts.sum():
            return slice(first, end)
        return upload(ranges(firsts, counts), self.step.device)


def as_packed(
    spec: AttentionSpec, device: torch.device, shape: Shape, prepare: Callable[[Step], Launch]
) -> DenseCall:
    """A dense batch without a mask is a packed one of equal lengths."""
    count, queries, keys = shape[:3]
    step = Step(
        dataclasses.replace(spec, layout=Layout.PACKED),
        Batch(query_lens=[queries] * count, kv_lens=[keys] * count),
        block_size=BLOCK_SIZE,
        device=device,
        device_is_host=False,
    )
    launch = prepare(step)

    def call(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        rows, lse = launch.attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sinks, None)
        axes = count, queries
        return rows.unflatten(0, axes), None if lse is None else lse.unflatten(0, axes)

    return call
