"""How a platform chooses among its attention backends."""

import dataclasses
import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial

import torch

from accel import settings
from accel.attn.backend import DEFAULT_BLOCK_SIZE, AttentionBackend
from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.batch import Batch
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.dispatch.auto import AutomaticBackend
from accel.attn.dispatch.names import resolve_name
from accel.attn.dispatch.select import BackendClass, Candidate, Explanation, choose, why_not
from accel.attn.dispatch.tuning import load_timings, shape_class
from accel.attn.spec import AttentionSpec, Layout
from accel.errors import AccelError, InvalidInputError, UnsupportedError
from accel.machine import Machine, Package
from accel.platform import plugins
from accel.platform.devices import Device, DeviceQueries
from accel.utils import validate
from accel.version import VERSION

USUAL_DECODE = BatchDescriptor(sequences=256, max_query_len=1, max_kv_len=8192)
logger = logging.getLogger("accel")


class AttentionChoice(DeviceQueries):
    """The part of `OmniPlatform` that hands out backends."""

    def has_flash_attn_package(self) -> bool:
        """Whether a FlashAttention package with kernels for this device is installed."""
        return False

    def has_flash_attn_4(self) -> bool:
        return False

    def supports_diffusion_dense_flash_attention(self) -> bool:
        return self.has_flash_attn_package()

    @classmethod
    @abstractmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        """All of the platform's backends, best first. It looks at its arguments alone.

        The sizes of `shape` come rounded up to powers of two.
        """

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        """The machines that `accel explain --device` can answer for without having them."""
        return {}

    @classmethod
    def described_packages(cls) -> Mapping[str, Package]:
        """The packages that `accel explain --with` can add to a described machine."""
        return {}

    def get_machine(self, device: Device = None) -> Machine:
        """The device and its software. The first call imports the kernel packages."""
        core = Package("accel", VERSION), Package("torch", str(torch.__version__))
        return Machine(
            platform=self.name,
            device_name=self.get_device_name(device),
            capability=self.get_device_capability(device),
            packages=(*core, *self.kernel_packages()),
        )

    def get_attn_backend(
        self, spec: AttentionSpec, name: str | None = None, device: Device = None
    ) -> AttentionBackend:
        """Attention for `spec`: the named backend or an error, or else the best for each call."""
        _check_spec(spec)
        machine, target = self.get_machine(device), self.get_torch_device(device)
        if named := self._named_backend(machine, spec, name):
            return named(spec, target, machine)
        order = partial(self.attention_order, machine, spec)
        offered = _with_fallback(spec, machine, order(None))
        verdict = choose(spec, machine, offered)
        _log_once(verdict)
        able = [candidate for candidate in verdict.candidates if not candidate.reasons]
        first = next(backend for backend in offered if backend.name == verdict.chosen)
        if len(able) == 1 or _is_kept_for_all_plans(first, spec):
            return first(spec, target, machine)
        return AutomaticBackend(spec, target, machine, order, load_timings(machine, spec))

    def explain(
        self,
        spec: AttentionSpec,
        batch: Batch | None = None,
        device: Device = None,
        *,
        on_device: bool = False,
    ) -> Explanation:
        """Which backend `get_attn_backend(spec)` would run, and why not each other one.

        With `on_device`, it answers for `plan_on_device`.
        """
        _check_spec(spec)
        machine, descriptor, times = self.get_machine(device), None, None
        if batch is not None:
            checker = AttentionBackend(spec, self.get_torch_device(device), machine)
            if spec.layout is Layout.PAGED:
                checker.block_size = self.get_block_size([spec])
            descriptor = _descriptor_of(checker, batch).rounded()
            times = load_timings(machine, spec).get(shape_class(descriptor))
        return self._explain_on(machine, spec, descriptor, times, on_device)

    @classmethod
    def _explain_on(
        cls,
        machine: Machine,
        spec: AttentionSpec,
        descriptor: BatchDescriptor | None = None,
        times: Mapping[str, float] | None = None,
        on_device: bool = False,
    ) -> Explanation:
        if validate.flag("on_device", on_device):
            if spec.layout is not Layout.PAGED:
                raise InvalidInputError(f"on_device needs layout='paged', got '{spec.layout}'")
            descriptor = (descriptor or USUAL_DECODE)._replace(
                has_device_values=False, has_capacity=True, is_on_device=True
            )
        order = _with_fallback(spec, machine, cls.attention_order(machine, spec, descriptor))
        first = _first_able(spec, machine, cls.attention_order(machine, spec))
        times = None if _is_kept_for_all_plans(first, spec) else times
        verdict = choose(spec, machine, order, descriptor, times)
        if (named := cls._named_backend(machine, None, None)) is None:
            return verdict
        forced = next(backend for backend in order if backend.name == named.name)
        reasons = tuple(why_not(forced, machine, spec, descriptor))
        others = (candidate for candidate in verdict.candidates if candidate.name != forced.name)
        return dataclasses.replace(
            verdict,
            chosen=None if reasons else forced.name,
            candidates=(Candidate(forced.name, reasons), *others),
            basis=settings.ATTENTION_BACKEND,
        )

    def get_block_size(self, specs: Iterable[AttentionSpec]) -> int:
        """One block size for layers that share a block table."""
        if not isinstance(specs, Iterable):
            raise InvalidInputError(f"specs must be a list of AttentionSpec, got {specs!r}")
        paged = [spec for spec in specs if _check_spec(spec).layout is Layout.PAGED]
        fixed = {spec.block_size for spec in paged if spec.block_size}
        if len(fixed) > 1:
            raise InvalidInputError(
                f"layers that share a block table need one block_size, got {sorted(fixed)}"
            )
        if fixed or not paged:
            return min(fixed, default=DEFAULT_BLOCK_SIZE)
        machine, device = self.get_machine(), self.get_torch_device()
        firsts = {spec: self._first_choice(machine, spec) for spec in paged}
        return math.lcm(*(first(s, device, machine).block_size for s, first in firsts.items()))

    def get_diffusion_attn_backend_cls(
        self, selected_backend: str | None, head_size: int, allow_trtllm_default: bool = True
    ) -> str:
        """The dotted path of the backend class for dense, bidirectional bf16 attention.

        A `head_size` of 0 or less is not yet known, and rules nothing out.
        """
        head_size = validate.integer("head_size", head_size, least=-(2**63))
        spec = AttentionSpec(
            attn_type="encoder",
            layout="dense",
            num_heads=1,
            head_size=head_size if head_size > 0 else 128,  # every backend takes 128
            dtype=torch.bfloat16,
        )
        machine = self.get_machine()
        backend = self._named_backend(machine, spec, selected_backend)
        if backend is None:
            order = self.attention_order(machine, spec)
            order = [b for b in order if allow_trtllm_default or "trtllm" not in b.name.lower()]
            backend = _first_able(spec, machine, order)
        return f"{backend.__module__}.{backend.__qualname__}"

    def validate_diffusion_attn_backend(self, selected_backend: str) -> None:
        """Raises, with the reason, if the named backend cannot serve diffusion models here."""
        if not isinstance(selected_backend, str) or not selected_backend.strip():
            raise InvalidInputError(f"give a backend's name, got {selected_backend!r}")
        self.get_diffusion_attn_backend_cls(selected_backend, 0)

    def get_vit_attn_backend(
        self, head_size: int, dtype: torch.dtype, backend: str | None = None
    ) -> str:
        """The name of the backend for a vision encoder's packed images: `backend`, if it can."""
        spec = AttentionSpec(
            attn_type="encoder", layout="packed", num_heads=1, head_size=head_size, dtype=dtype
        )
        machine = self.get_machine()
        named = self._named_backend(machine, spec, backend)
        return (named or _first_able(spec, machine, self.attention_order(machine, spec))).name

    def kernel_packages(self) -> tuple[Package, ...]:
        """The vendor's libraries that `get_machine` lists."""
        return ()

    def _first_choice(self, machine: Machine, spec: AttentionSpec) -> BackendClass:
        forced = self._named_backend(machine, None, None)
        if forced and not why_not(forced, machine, spec):
            return forced
        return _first_able(spec, machine, self.attention_order(machine, spec))

    @classmethod
    def _named_backend(
        cls, machine: Machine, spec: AttentionSpec | None, name: str | None
    ) -> BackendClass | None:
        """The backend that the argument or else the variable names, if it can serve `spec`."""
        from_variable = name is None or (isinstance(name, str) and not name.strip())
        name = settings.read(settings.ATTENTION_BACKEND) if from_variable else name
        if name is None:
            return None
        offered = {backend.name: backend for backend in cls.attention_order(machine, spec)}
        try:
            backend = offered[resolve_name(name, offered, cls.name, plugins.backend_names)]
            if spec and (reasons := why_not(backend, machine, spec)):
                able = choose(spec, machine, cls.attention_order(machine, spec)).chosen
                raise UnsupportedError(
                    f"{backend.name} cannot serve {spec}: {'; '.join(reasons)}. {able} can"
                )
        except AccelError as error:
            if not from_variable:
                raise
            raise type(error)(
                f"{error}. The name comes from {settings.ATTENTION_BACKEND}, which applies to "
                "every layer; unset it to let accel choose for each"
            ) from None
        if spec:
            backend.check_available()
        return backend


def _check_spec(spec: AttentionSpec) -> AttentionSpec:
    if not isinstance(spec, AttentionSpec):
        raise InvalidInputError(f"spec must be an accel.AttentionSpec, got {type(spec).__name__}")
    return spec


def _first_able(
    spec: AttentionSpec, machine: Machine, order: Sequence[BackendClass]
) -> BackendClass:
    order = _with_fallback(spec, machine, order)
    chosen = choose(spec, machine, order).chosen
    return next(backend for backend in order if backend.name == chosen)


def _with_fallback(
    spec: AttentionSpec, machine: Machine, order: Sequence[BackendClass]
) -> Sequence[BackendClass]:
    """A plugin's own fallback may be older than a feature. The core's then takes its place."""
    if choose(spec, machine, order).chosen:
        return order
    return [*(backend for backend in order if backend.name != SdpaBackend.name), SdpaBackend]


def _is_kept_for_all_plans(first: BackendClass, spec: AttentionSpec) -> bool:
    return not first.routes_per_plan and spec.layout is not Layout.DENSE


def _descriptor_of(backend: AttentionBackend, batch: Batch) -> BatchDescriptor:
    spec = backend.spec
    if spec.layout is not Layout.DENSE:
        return backend.build_metadata(batch).descriptor
    packed = dataclasses.replace(
        spec, layout=Layout.PACKED, has_mask=False, requires_grad=False, sparse_block=None
    )
    descriptor = (
        AttentionBackend(packed, backend.device, backend.machine).build_metadata(batch).descriptor
    )
    return descriptor._replace(mask=MaskKind.KEYS if spec.has_mask else MaskKind.NONE)


@cache
def _log_once(verdict: Explanation) -> None:
    logger.info("accel chose %s", verdict)
