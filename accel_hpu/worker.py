"""The workers on Gaudi: the whole model runs on the buckets' shapes, and on no others."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch

import accel
from accel.runtime import ARWorker, GenerationWorker, StaticShapes
from accel_hpu.backends.attention import HpuAttention, HpuPlan
from accel_hpu.device import bridge


class HpuARWorker(ARWorker):
    device_memory_share = 0.7  # a card also holds the graphs

    def get_attn_backend(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        backend = super().get_attn_backend(spec)
        if not isinstance(backend, HpuAttention):
            return backend
        # Whisper's prompts are never merged, as the encoder would compile for each count of clips.
        prompts = 1 if self.encoder_len else min(backend.settings.max_prompts, self.max_sequences)
        return backend.with_settings(
            max_prompts=prompts,
            max_tokens=max(min(self.token_budget, prompts * self.max_model_len), 2),
            max_model_len=self.encoder_len if spec.is_cross else self.max_model_len,
            max_sequences=self.max_sequences,
        )

    def get_static_shapes(self, backends: Sequence[accel.AttentionBackend]) -> StaticShapes | None:
        return _static_shapes(backends)


class HpuGenerationWorker(GenerationWorker):
    def get_attn_backend(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        backend, longest = super().get_attn_backend(spec), self.max_model_len
        if not isinstance(backend, HpuAttention):
            return backend
        tokens = min(self.token_budget, backend.settings.max_prompts * longest)
        return backend.with_settings(max_tokens=max(tokens, longest, 2), max_model_len=longest)

    def get_static_shapes(self, backends: Sequence[accel.AttentionBackend]) -> StaticShapes | None:
        return _static_shapes(backends)


def _static_shapes(backends: Sequence[accel.AttentionBackend]) -> StaticShapes | None:
    """`None` if some backend has no buckets, as in float16."""
    bucketed = [backend for backend in backends if isinstance(backend, HpuAttention)]
    return _BucketShapes(bucketed) if len(bucketed) == len(backends) else None


class _BucketShapes(StaticShapes):
    def __init__(self, backends: list[HpuAttention]) -> None:
        self.backends, self.settings, self.bridge = backends, backends[0].settings, bridge.load()
        self.input_shapes = sorted({(bucket.batch, bucket.query) for bucket in backends[0].buckets})

    @property
    def max_prompts(self) -> int:
        return self.settings.max_prompts

    def last_token_indices(self, plan: accel.Plan) -> torch.Tensor:
        assert isinstance(plan, HpuPlan)
        return plan.last_token_indices

    def flush(self) -> None:
        self.bridge.flush()

    def warm_up_plans(self) -> Iterator[Sequence[accel.Plan]]:
        for shape in self.input_shapes:
            choices = [
                [bucket for bucket in backend.buckets if (bucket.batch, bucket.query) == shape]
                for backend in self.backends
            ]
            for buckets in islice(zip(*map(cycle, choices), strict=False), max(map(len, choices))):
                yield list(map(next, map(HpuAttention.warm_up_plans, self.backends, buckets)))

    def warm_up_lengths(self, max_len: int) -> Iterator[Sequence[int]]:
        for batch, query in self.input_shapes:
            row = [min(max_len, query - start) for start in range(0, query, max_len)]
            yield (row if self.settings.merged_prefill else row[:1] * batch)[: self.max_prompts]
