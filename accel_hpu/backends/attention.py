"""`HPU_ATTN`: the vendor's fused kernel, on a few shapes that can be compiled in advance."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from accel import AttentionSpec, Batch, Capacity, InvalidInputError, KVCache, Plan
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Machine,
    Result,
    files,
    wants_grad,
)
from accel_hpu.backends.decode import decode
from accel_hpu.backends.dense import attend_dense
from accel_hpu.backends.fused import TileKernel, can_fuse
from accel_hpu.backends.impl import BucketedImpl
from accel_hpu.backends.metadata import BucketedMetadata
from accel_hpu.backends.plain import HpuSdpa
from accel_hpu.backends.planner import Planner
from accel_hpu.backends.writes import CACHE_FEATURES, Writes
from accel_hpu.bucketing import Bucket, BucketError, Buckets, Settings, make_buckets
from accel_hpu.bucketing.settings import LIMIT_VARIABLES
from accel_hpu.device import bridge
from accel_hpu.device.graphs import Compiled

MAX_FILE_BYTES = 4 << 20


class HpuPlan(Plan):
    @property
    def last_token_indices(self) -> torch.Tensor:
        """int64, on the device: the row of each sequence's last query, then -1 to a fixed length.

        The length is `max_prompts` for a pack, and `num_tokens` for a decode.
        """
        assert isinstance(self.metadata, BucketedMetadata)
        return self.metadata.last_token_indices()


class HpuAttention(HpuSdpa):
    name = "HPU_ATTN"
    capabilities = Capabilities(
        dtypes=(torch.bfloat16, torch.float32),
        head_sizes=range(1, 577),
        features=(
            Feature.WINDOW,
            Feature.TWO_SIDED_WINDOW,
            Feature.SOFTCAP,
            Feature.SINKS,
            Feature.LSE,
            Feature.MASK,
            Feature.GENERAL_MASK,
            Feature.GRADIENTS,
            Feature.LSE_GRADIENTS,
            Feature.OTHER_VALUE_SIZE,
            Feature.NONPOSITIVE_SCALE,
            Feature.DEVICE_VALUES,
            Feature.UNALIGNED_CACHE,
            Feature.FP8_CACHE,
            Feature.INT8_CACHE,
            Feature.LATENT,
            Feature.TREE_MASK,
            Feature.SPANS,
            Feature.WINDOW_IN_SPANS,
            Feature.CHUNK,
            Feature.ALIBI,
        ),
    )
    plan_class = HpuPlan
    routes_per_plan = False

    def __init__(
        self,
        spec: AttentionSpec,
        device: torch.device,
        machine: Machine,
        planner: Planner | None = None,
    ) -> None:
        super().__init__(spec, device, machine)
        self._bridge = bridge.load()  # now: on first use it would break a torch.compile guard
        self._kernel = TileKernel(spec, self._bridge.fused_sdpa)
        if spec.layout is Layout.DENSE:
            return
        if planner is None:
            with _as_invalid_input():
                settings = Settings.from_variables(os.environ)
                planner = _planner_for(dataclasses.replace(settings, block_size=self.block_size))
        self._planner = planner
        self.buckets = (*planner.prefill, *(planner.decode if spec.layout is Layout.PAGED else ()))
        self._decode = Compiled(decode, self._bridge.is_lazy)
        self._writes = Writes(machine.device_name, self._bridge.is_lazy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the settings and the buckets, whatever the variables say by then."""
        if self.spec.layout is Layout.DENSE:
            return super().__reduce__()
        return type(self), (self.spec, self.device, self.machine, self._planner)

    @property
    def settings(self) -> Settings:
        if self.spec.layout is Layout.DENSE:
            raise InvalidInputError("settings are for layout='packed' or 'paged', got 'dense'")
        return self._planner.settings

    def with_settings(self, **changes: Any) -> "HpuAttention":
        """A backend for the same spec with other limits, or with `merged_prefill` switched."""
        if unknown := changes.keys() - (known := ["merged_prefill", *LIMIT_VARIABLES]):
            raise InvalidInputError(f"no setting {min(unknown)!r}; there are {', '.join(known)}")
        with _as_invalid_input():
            planner = _planner_for(dataclasses.replace(self.settings, **changes))
        return type(self)(self.spec, self.device, self.machine, planner)

    def split(self, batch: Batch) -> list[list[int]]:
        """Packs of prompts and batches of decodes, chosen by cost. Run them in this order."""
        metadata = super().build_metadata(batch)
        return self._planner.split(metadata)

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
        for plan in chain.from_iterable(map(self.warm_up_plans, self.buckets)):
            q = self._zeros(len(plan.positions), spec.num_heads, spec.head_size)
            keys = self._zero_keys(len(plan.slots))
            for optional in self._optional_inputs():
                plan.run(q, *keys, cache, **optional)
            self._bridge.flush()
        if cache is not None and spec.is_cross:  # an encoder's keys come in sizes of their own
            most = max(bucket.keys(self.block_size) for bucket in self.buckets)
            for rows in self._planner.key_rows(min(most, cache.num_blocks * self.block_size)):
                write = self._writes.planned(np.full(rows, -1), self.device)
                nowhere = torch.full((rows,), -1, device=self.device).clone()  # as plan.slots does
                cache.store(*self._zero_keys(rows), nowhere, write, CACHE_FEATURES)
                self._bridge.flush()

    def warm_up_plans(self, bucket: Bucket) -> Iterator[HpuPlan]:
        """Plans that compile this bucket. Each has one short sequence, and writes nothing."""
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
            yield HpuPlan(self, self._bucketed(Planner(self.settings, only, only), batch))

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.spec.dtype, device=self.device)

    def _zero_keys(self, rows: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        heads, spec = self.spec.num_kv_heads, self.spec
        values = None if spec.latent else self._zeros(rows, heads, spec.value_head_size)
        return self._zeros(rows, heads, spec.head_size), values

    def _optional_inputs(self) -> list[dict[str, Any]]:
        """Keywords for `run`: those that the spec declares, and none, as a call may omit them."""
        declared = {"sinks": self.spec.has_sinks, "alibi_slopes": self.spec.has_alibi}
        per_head = torch.zeros(self.spec.num_heads, dtype=torch.float32, device=self.device)
        given = {name: per_head for name, is_declared in declared.items() if is_declared}
        return [given, {}] if given else [{}]

    def build_metadata(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> AttentionMetadata:
        if self.spec.layout is Layout.DENSE:
            return super().build_metadata(batch)
        return self._bucketed(self._planner, batch, capacity=capacity, num_kv_tokens=num_kv_tokens)

    def _bucketed(self, planner: Planner, batch: Batch, **options: Any) -> BucketedMetadata:
        options.update(block_size=self.block_size, device=self.device, device_is_host=False)
        return BucketedMetadata(planner, self.spec, batch, **options)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return BucketedImpl(metadata, self._kernel, self._decode, self._writes)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return self._attend_fused if can_fuse(self.spec) else self.attend_dense

    def _attend_fused(self, inputs: AttentionInputs) -> Result:
        # The kernel has no gradient for a bias, and none through the log-sum-exp.
        untracked = [inputs.mask, inputs.alibi_slopes, inputs.sinks]
        if self.spec.return_lse or inputs.sinks is not None:
            untracked += [inputs.q, inputs.k, inputs.v]
        if wants_grad(*untracked):
            return self.attend_dense(inputs)
        return attend_dense(self._kernel, inputs)


def _planner_for(settings: Settings) -> Planner:
    read = partial(files.read_text, max_bytes=MAX_FILE_BYTES)
    return Planner(settings, *make_buckets(settings, read))


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        raise InvalidInputError(str(error)) from None
