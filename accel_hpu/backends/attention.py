"""`HPU_ATTN`: FusedSDPA and flat decode, on a few shapes that can be compiled in advance."""

import copy
import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import Limits
from accel.attn.portable import PortableBackend
from accel.attn.shape import Shape
from accel.attn.step import Step
from accel.attn.tensors import Result, wants_grad

from accel import files
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache, store_rows
from accel.attn.plan import Plan
from accel.attn.spec import AttentionSpec, AttentionType, Layout
from accel.errors import InvalidInputError
from accel.machine import Machine
from accel_hpu import bridge
from accel_hpu.backends.dense import attend_dense
from accel_hpu.backends.fused import can_fuse, fused_attention
from accel_hpu.backends.launch import BucketedLaunch
from accel_hpu.backends.plain import HpuSdpa
from accel_hpu.bucketing import Bucket, BucketError, Buckets, Settings, make_buckets
from accel_hpu.bucketing.settings import LIMIT_VARIABLES
from accel_hpu.passes import BucketedStep, Planner

MAX_FILE_BYTES = 4 << 20


class HpuPlan(Plan):
    _step: BucketedStep

    @property
    def last_token_indices(self) -> torch.Tensor:
        """int64, on the device: the row of each sequence's last query, then -1 to a fixed length.

        The length is `max_prompts` for a pack, and `num_tokens` for a decode.
        """
        return self._step.last_token_indices()


class HpuAttention(HpuSdpa):
    name = "HPU_ATTN"
    limits = Limits(dtypes=(torch.bfloat16, torch.float32), head_sizes=range(1, 577))
    _plan_class = HpuPlan

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._bridge = bridge.load()  # now: on first use it would break a torch.compile guard
        if spec.layout is Layout.DENSE:
            return
        with _as_invalid_input():
            settings = Settings.from_variables(os.environ)
            self._configure(dataclasses.replace(settings, block_size=self.block_size))
        # For scores that FusedSDPA cannot make. The bias carries the causality and the window.
        unfused = dataclasses.replace(
            spec,
            layout=Layout.DENSE,
            attn_type=AttentionType.ENCODER,
            window=None,
            block_size=None,
            has_mask=True,
            return_lse=True,
        )
        self._arithmetic = PortableBackend(unfused, device, machine)

    @property
    def settings(self) -> Settings:
        if self.spec.layout is Layout.DENSE:
            raise InvalidInputError("settings are for layout='packed' or 'paged', got 'dense'")
        return self._planner.settings

    def with_settings(self, **changes: Any) -> "HpuAttention":
        """A backend for the same spec with other limits, or with `merged_prefill` switched."""
        if unknown := changes.keys() - (known := ["merged_prefill", *LIMIT_VARIABLES]):
            raise InvalidInputError(f"no setting {min(unknown)!r}; there are {', '.join(known)}")
        other = copy.copy(self)
        with _as_invalid_input():
            other._configure(dataclasses.replace(self.settings, **changes))
        return other

    def split(self, batch: Batch) -> list[list[int]]:
        """Packs of prompts and batches of decodes, chosen by cost. Run them in this order."""
        step = super()._check(batch)
        return self._planner.split(step)

    @torch.inference_mode()
    def warm_up(self, cache: KVCache | None = None) -> None:
        """Compile every bucket. A cache's size is part of a shape, so give the one to be used.

        Its contents stay as they are.
        """
        spec = self.spec
        if cache is not None and spec.layout is not Layout.PAGED:
            raise InvalidInputError(f"cache needs layout='paged', got '{spec.layout}'")
        if spec.layout is Layout.DENSE:
            return super().warm_up()
        if cache is None and spec.layout is Layout.PAGED:
            cache = self.new_cache(1)
        sinks = torch.zeros(spec.num_heads, device=self.device) if spec.has_sinks else None
        for plan in chain.from_iterable(map(self._sample_plans, self.buckets)):
            q = self._zeros(len(plan.positions), spec.num_heads, spec.head_size)
            plan.run(q, *self._zero_keys(len(plan.slots)), cache, sinks=sinks)
            self._bridge.flush()
        if cache is not None and spec.is_cross:  # an encoder's keys come in sizes of their own
            most = max(bucket.keys(self.block_size) for bucket in self.buckets)
            for rows in self._planner.key_rows(min(most, cache.num_blocks * self.block_size)):
                nowhere = torch.full((rows,), -1, device=self.device).clone()  # as plan.slots does
                store_rows(cache, *self._zero_keys(rows), nowhere[:rows])
                self._bridge.flush()

    def _configure(self, settings: Settings) -> None:
        prefill, decode = make_buckets(settings, partial(files.read_text, max_bytes=MAX_FILE_BYTES))
        self._planner = Planner(settings, prefill, decode)
        self.buckets = (*prefill, *(decode if self.spec.layout is Layout.PAGED else ()))

    def _sample_plans(self, bucket: Bucket) -> Iterator[HpuPlan]:
        """Of one short sequence that writes nothing, and has no other bucket to go to."""
        queries = min(bucket.query, 2)
        key_counts = {queries}
        cached: dict[str, Any] = {}
        if self.spec.layout is Layout.PAGED:
            cached = {"new_kv_lens": [0], "block_tables": [[0, 0]]}
        elif bucket.context:  # packed keys are padded further if they outnumber the queries
            serves_none_too = self._planner.prefill.find(bucket.batch, bucket.query) == bucket
            key_counts = {queries, queries + 1} if serves_none_too else {queries + 1}
        only = Buckets([bucket], self.block_size)
        for keys in key_counts:
            batch = Batch(query_lens=[queries], kv_lens=[keys], **cached)
            yield HpuPlan(self, self._step(Planner(self.settings, only, only), batch))

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.spec.dtype, device=self.device)

    def _zero_keys(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        heads, spec = self.spec.num_kv_heads, self.spec
        return self._zeros(rows, heads, spec.head_size), self._zeros(
            rows, heads, spec.value_head_size
        )

    def _check(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> Step:
        if self.spec.layout is Layout.DENSE:
            return super()._check(batch)
        return self._step(self._planner, batch, capacity=capacity, num_kv_tokens=num_kv_tokens)

    def _step(self, planner: Planner, batch: Batch, **options: Any) -> BucketedStep:
        options.update(block_size=self.block_size, device=self.device, device_is_host=False)
        return BucketedStep(planner, self.spec, batch, **options)

    def _prepare(self, step: Step) -> Launch:
        return BucketedLaunch(step, self._attend_rows)

    def _attend_rows(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pattern: torch.Tensor | bool
    ) -> Result:
        if can_fuse(self.spec):
            return fused_attention(self._bridge.fused_sdpa, q, k, v, self.spec.scale, pattern), None
        assert isinstance(pattern, torch.Tensor)
        result: Result = self._arithmetic.run(q, k, v, pattern)
        return result

    def _bind(self, shape: Shape) -> DenseCall:
        return self._attend_dense if can_fuse(self.spec) else super()._bind(shape)

    def _attend_dense(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        if wants_grad(mask):  # the kernel would drop it
            return self._attend(q, k, v, mask, sinks)
        return attend_dense(self.spec, self._bridge.fused_sdpa, q, k, v, mask), None


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise InvalidInputError(str(error)) from None
