"""The former interfaces of backends and platforms, as adapters over today's."""

from abc import abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.cache import KVCache, reshape_and_cache
from accel.attn.capabilities import Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.utils.index import Ints
from accel.utils.tensors import Result, shares_memory

DenseCall = Callable[..., Result]  # takes q, k, v, mask, sinks and out
# All that a `Limits` can stand for. Never add to it: its authors knew of no later feature.
RELEASED_FEATURES = frozenset(
    Feature[name]
    for name in (
        *("WINDOW", "TWO_SIDED_WINDOW", "SOFTCAP", "SINKS", "LSE", "MASK", "GENERAL_MASK"),
        *("GRADIENTS", "LSE_GRADIENTS", "OTHER_VALUE_SIZE", "NONPOSITIVE_SCALE"),
        *("DEVICE_VALUES", "UNALIGNED_CACHE"),
    )
)


@dataclass(frozen=True, kw_only=True)
class Limits(Capabilities):
    """Capabilities as a deny-list."""

    lacks: Collection[Feature] = ()

    def __post_init__(self) -> None:
        vars(self)["features"] = RELEASED_FEATURES.difference(self.lacks)

    def supports(self, feature: Feature) -> bool:
        return feature in self.features


class Launch(AttentionImpl):
    """An `AttentionImpl` that takes a row of tensors."""

    def __init__(self, step: AttentionMetadata) -> None:
        self.update(step)

    def update(self, step: AttentionMetadata) -> None:
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self.step.slot_mapping)

    @abstractmethod
    def attend(self, q: Any, k: Any, v: Any, sinks: Any, out: Any) -> Result: ...

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self.write(k, v, cache)

    def forward(self, inputs: AttentionInputs) -> Result:
        return self.attend(inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.out)


class _ImplAsLaunch(Launch):
    def __init__(self, impl: AttentionImpl) -> None:
        self._impl, self.step = impl, impl.metadata

    def update(self, step: AttentionMetadata) -> None:
        self._impl.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._impl.store(k, v, cache)

    def attend(self, q: Any, k: Any, v: Any, sinks: Any, out: Any) -> Result:
        cache = KVCache(k, v) if k.ndim == 4 else None
        return self._impl.forward(AttentionInputs(q, k, v, None, sinks, out, cache))


def apart_from(cache: KVCache, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    is_view = shares_memory(cache.key, k, v) or shares_memory(cache.value, k, v)
    return (k.clone(), v.clone()) if is_view else (k, v)


def store_rows(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    cache.store(k, v, slots, reshape_and_cache)


def blind_rows(spec: AttentionSpec, query_lens: Ints, kv_lens: Ints) -> Ints:
    return Visibility.of(spec).fully_masked_rows(query_lens, kv_lens)


def _same(hook: Any) -> Any:
    return hook


def _bind_from(build_dense: Callable[..., Any]) -> Callable[[BatchDescriptor], DenseCall]:
    def call(kernel: Callable[[AttentionInputs], Result], *tensors: Any) -> Result:
        return kernel(AttentionInputs(*tensors))

    return lambda shape: partial(call, build_dense(shape))


def _build_dense_from(bind: Callable[..., DenseCall]) -> Callable[[BatchDescriptor], Any]:
    def kernel(call: DenseCall, x: AttentionInputs) -> Result:
        return call(x.q, x.k, x.v, x.mask, x.sinks, x.out)

    return lambda descriptor: partial(kernel, bind(descriptor))


def _prepare_from(build_varlen: Callable[..., AttentionImpl]) -> Callable[..., Launch]:
    return lambda step: _ImplAsLaunch(build_varlen(step))


def _attend_from(attend: Callable[..., Result]) -> DenseCall:
    def call(
        q: Any, k: Any, v: Any, mask: Any, sinks: Any, out: Any = None, kv_lens: Any = None
    ) -> Result:
        return attend(AttentionInputs(q, k, v, mask, sinks, out), kv_lens)

    return call


def _attend_dense_from(attend: DenseCall) -> Callable[..., Result]:
    return lambda x, kv_lens=None: attend(x.q, x.k, x.v, x.mask, x.sinks, x.out, kv_lens)


def _limits_from(capabilities: Capabilities) -> Limits:
    same = {field.name: getattr(capabilities, field.name) for field in fields(Capabilities)}
    return Limits(**same, lacks=RELEASED_FEATURES.difference(capabilities.features))


@dataclass(frozen=True)
class _Hook:
    """A renamed class member, and how to pass either form off as the other."""

    former: str
    current: str
    as_former: Callable[[Any], Any] = _same
    as_current: Callable[[Any], Any] = _same

    def __get__(self, instance: object, owner: type) -> Any:
        """Under the former name, as `super()` finds it: the nearest current implementation."""
        found = (vars(base).get(self.current, _Override(self)) for base in owner.__mro__)
        member = next(each for each in found if not isinstance(each, _Override))
        is_method = hasattr(member, "__get__")
        return self.as_former(member.__get__(instance, owner) if is_method else member)


@dataclass(frozen=True)
class _Override:
    """Under the current name, in a subclass that overrides the former one."""

    hook: _Hook

    def __get__(self, instance: object, owner: type) -> Any:
        source = owner if instance is None else instance
        return self.hook.as_current(getattr(source, self.hook.former))


_LIMITS = _Hook("limits", "capabilities", _limits_from)
_HOOKS: dict[type, list[_Hook]] = {
    AttentionBackend: [
        _LIMITS,
        _Hook("_bind", "build_dense", _bind_from, _build_dense_from),
        _Hook("_prepare", "build_varlen", _prepare_from),
        _Hook("_check", "build_metadata"),
        _Hook("_plan_class", "plan_class"),
        _Hook("_default_block_size", "default_block_size"),
    ],
    SdpaBackend: [
        _Hook("_attend", "attend_dense", _attend_from, _attend_dense_from),
        _Hook("_fused", "fused_kernel"),
        _Hook("_can_fuse", "can_fuse"),
    ],
}
_PLATFORM_HOOKS = [
    _Hook("_op_providers", "op_providers"),
    _Hook("_bench_class", "bench_class"),
    _Hook("_kernel_packages", "kernel_packages"),
    _Hook("_current_index", "current_device_index"),
    _Hook("_device_index", "device_index"),
    _Hook("_device_indices", "device_indices"),
]
_ATTRIBUTES: dict[type, dict[str, str]] = {
    AttentionBackend: {"_machine": "machine"},
    AttentionMetadata: {
        "shape": "descriptor",
        "slots": "slot_mapping",
        "host_slots": "slot_mapping_cpu",
        "query_starts": "cu_seqlens_q",
    },
    BatchDescriptor: {"traits": "dispatch_key"},
}


def _adapt(cls: type) -> None:
    own = {name for base in cls.__mro__ if base not in _HOOKS for name in vars(base)}
    hooks = [hook for base, each in _HOOKS.items() if issubclass(cls, base) for hook in each]
    overridden = [hook for hook in hooks if hook.former in own]
    if overridden and _LIMITS in hooks:  # so it serves no later feature, whatever it inherits
        overridden.append(_LIMITS)
    for hook in overridden:
        if hook.current not in vars(cls):
            setattr(cls, hook.current, _Override(hook))


def _install() -> None:
    for base, hooks in _HOOKS.items():
        for hook in hooks:
            setattr(base, hook.former, hook)
    for base, names in _ATTRIBUTES.items():
        for former, current in names.items():
            setattr(base, former, property(attrgetter(current)))
    _adapt_subclasses_of(AttentionBackend)
    BatchDescriptor.has_odd_cache = False  # type: ignore[attr-defined]
    Feature.ODD_CACHE = Feature.UNALIGNED_CACHE  # type: ignore[attr-defined]


def install_on_platform(base: type) -> None:
    _HOOKS[base] = _PLATFORM_HOOKS
    for hook in _PLATFORM_HOOKS:
        setattr(base, hook.former, hook)
    _adapt_subclasses_of(base)


def _adapt_subclasses_of(base: type) -> None:
    own = vars(base).get("__init_subclass__")

    def init_subclass(cls: type, /, **options: Any) -> None:
        if own:
            own.__func__(cls, **options)
        else:
            super(base, cls).__init_subclass__(**options)  # type: ignore[arg-type]
        _adapt(cls)

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[method-assign,assignment]


_install()
