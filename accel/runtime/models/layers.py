"""The attention calls of one model. The `i`-th call of a pass is layer `i`, with its own cache."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import AttentionInterface

import accel
from accel.errors import one_line

NAME = "accel_packed"  # with no mask function, so that transformers builds no mask
UNFIT_KEYWORDS = ("position_bias", "indices", "block_indices", "head_mask")
# What the probe's largest value is stored as. Real text goes further, so both leave room: fp8 much,
# as that costs it no precision.
PROBE_PEAKS = {torch.float8_e4m3fn: 56, torch.int8: 80}
Plans = dict[accel.AttentionSpec, accel.Plan]


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


class Layers:
    """Routes the model's attention calls to accel's plans.

    Attributes:
        specs: one per call of a pass, as `discovering` saw them.
        backends, caches: by spec, and by call, once bound.
    """

    def __init__(self, model: Any, platform: accel.OmniPlatform) -> None:
        self.name, self._platform = type(model).__name__, platform
        self.specs: list[accel.AttentionSpec] = []
        self.backends: dict[accel.AttentionSpec, accel.AttentionBackend] = {}
        self.caches: list[accel.KVCache | None] = []
        self.dense_modules: set[torch.nn.Module] = set()  # they get whole batches, and no plan
        self._scales: dict[int, list[torch.Tensor]] = {}  # by call, if quantised
        self._serve: Callable[..., torch.Tensor] | None = None
        AttentionInterface.register(NAME, _attend)
        model.set_attn_implementation(NAME)
        for module in model.modules():
            module._accel_layers = self  # some models drop keywords on the way to their layers

    def refusal(self, reason: str) -> accel.UnsupportedError:
        return _refusal(self.name, reason)

    @contextmanager
    def discovering(self, layout: str, type_of: Callable[[Any, bool], str]) -> Iterator[None]:
        """Notes the spec of each call that the block makes. Their results are zeros."""

        def note(module: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> torch.Tensor:
            for keyword in ("attention_mask", *UNFIT_KEYWORDS):
                if options.get(keyword) is not None:
                    raise self.refusal(f"its attention takes a {keyword} of its own")
            is_causal = options.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            spec = accel.AttentionSpec(
                attn_type=type_of(module, bool(is_causal)),
                layout=layout,
                num_heads=q.shape[1],
                num_kv_heads=k.shape[1],
                head_size=q.shape[2],
                value_head_size=v.shape[2],
                dtype=q.dtype,
                scale=options.get("scaling"),
                window=options.get("sliding_window"),
                softcap=options.get("softcap") or None,
                has_sinks=_sinks(options) is not None,
            )
            self.specs.append(spec)
            return q.new_zeros(*q.shape[:2], v.shape[2])

        with self.serving(note), self.probing():
            yield
        if not self.specs:
            raise self.refusal("it computes attention itself")

    def probing(self) -> AbstractContextManager[None]:
        return refusing_on_failure(self.name)

    def bind(
        self,
        backend_for: Callable[[accel.AttentionSpec], accel.AttentionBackend],
        blocks_for: Callable[[accel.AttentionBackend], int] | None = None,
    ) -> None:
        self.backends = {spec: backend_for(spec) for spec in dict.fromkeys(self.specs)}
        backends = [self.backends[spec] for spec in self.specs]
        self.caches = [
            backend.new_cache(blocks_for(backend), *self._scales.get(i, ())) if blocks_for else None
            for i, backend in enumerate(backends)
        ]

    def quantize(self, kv_dtype: torch.dtype) -> None:
        """For the next `bind`. Each KV head's scales follow what the probe left in its cache."""
        self.specs = [dataclasses.replace(spec, kv_dtype=kv_dtype) for spec in self.specs]
        for i, cache in enumerate(self.caches):
            assert cache is not None
            peaks = (store.abs().amax((0, 1, 3)).float() for store in (cache.key, cache.value))
            self._scales[i] = [torch.where(x > 0, x / PROBE_PEAKS[kv_dtype], 1) for x in peaks]

    def split(self, batch: accel.Batch) -> list[list[int]]:
        return self.backends[self.specs[0]].split(batch)

    def warm_up(self) -> None:
        for backend in self.backends.values():
            backend.warm_up()

    @contextmanager
    def running(self, plans: Plans) -> Iterator[None]:
        calls = zip(self.specs, self.caches, strict=True)

        def run(module: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> torch.Tensor:
            spec, cache = next(calls)
            out: torch.Tensor = plans[spec].run(q, k, v, cache, sinks=_sinks(options))
            return out

        with self.serving(run):
            yield

    @contextmanager
    def serving(self, serve: Callable[..., torch.Tensor]) -> Iterator[None]:
        self._serve = serve
        try:
            yield
        finally:
            self._serve = None


def _refusal(model_name: str, reason: str) -> accel.UnsupportedError:
    return accel.UnsupportedError(f"{model_name} cannot be driven with packed tokens: {reason}")


@contextmanager
def refusing_on_failure(model_name: str) -> Iterator[None]:
    try:
        yield
    except (accel.UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model that resists can fail anywhere
        raise _refusal(model_name, f"a probe failed with {one_line(error)}") from error


def padded_rows(tokens: int, plans: Plans) -> int:
    """The model's input is padded like the plans, if they agree, so that it has few shapes."""
    rows, *others = {plan.num_tokens for plan in plans.values()}
    return tokens if others else rows


def _sinks(options: dict[str, Any]) -> torch.Tensor | None:
    sinks: torch.Tensor | None = options.get("s_aux")
    return options.get("sinks") if sinks is None else sinks


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    layers: Layers = module._accel_layers
    if module in layers.dense_modules:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return accel.attention(q, k, v, scale=options.get("scaling")), None
    assert layers._serve is not None
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return layers._serve(module, q, k, v, options | {"attention_mask": attention_mask})[None], None
