"""What a runtime may ask of any accelerator."""

import dataclasses
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, Protocol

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
from accel.machine import DeviceCapability, Machine, Package
from accel.platform import plugins
from accel.utils import validate
from accel.version import VERSION

Device = int | str | torch.device | None
USUAL_DECODE = BatchDescriptor(sequences=256, max_query_len=1, max_kv_len=8192)
LAYER_OPERATORS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "silu_and_mul")
logger = logging.getLogger("accel")


class DeviceEvent(Protocol):
    def query(self) -> bool:
        """Whether the work queued before the event is done."""

    def synchronize(self) -> None:
        """Wait until it is."""


class OmniPlatform(ABC):
    """One vendor's devices. `device` is an index or a torch device; `None` is the current one.

    Attributes:
        op_providers: the module of each provider of layer operators; see `accel.ops.providers`.
        bench_class: the dotted path of the `Bench` that times calls and lists their peers.
    """

    name: ClassVar[str]
    dist_backend: ClassVar[str]
    op_providers: ClassVar[Mapping[str, str]] = {}
    bench_class: ClassVar[str] = "accel.bench.portable.Bench"
    _why_hidden: Callable[[], str] | None = None  # set by detection

    def __repr__(self) -> str:
        return f"<{self.name} platform>"

    def is_cpu(self) -> bool:
        return self.name == "cpu"

    def is_cuda(self) -> bool:
        return self.name == "cuda"

    def is_npu(self) -> bool:
        return self.name == "npu"

    def is_hpu(self) -> bool:
        return self.name == "hpu"

    # Devices

    @abstractmethod
    def get_torch_device(self, device: Device = None) -> torch.device:
        """Where tensors go."""

    @abstractmethod
    def set_device(self, device: Device) -> None:
        """Make a device the current one."""

    @abstractmethod
    def get_device_count(self) -> int: ...

    @abstractmethod
    def get_device_name(self, device: Device = None) -> str: ...

    def get_device_capability(self, device: Device = None) -> DeviceCapability | None:
        """The compute capability, where the vendor has such a thing."""
        self.device_index(device)
        return None

    def get_device_version(self, device: Device = None) -> str | None:
        """The version of the vendor's runtime, if there is one."""
        self.device_index(device)
        return None

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        """Whether each pair of these devices (by default, all) has a direct fast link."""
        return len(self.device_indices(devices)) <= 1

    # Memory and order

    @abstractmethod
    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        """`(free, total)`, in bytes."""

    def get_free_memory(self, device: Device = None) -> int:
        return self.get_device_memory(device)[0]

    def get_device_total_memory(self, device: Device = None) -> int:
        return self.get_device_memory(device)[1]

    @abstractmethod
    def empty_cache(self) -> None:
        """Give torch's unused memory back to the device."""

    @abstractmethod
    def synchronize(self, device: Device = None) -> None: ...

    @abstractmethod
    def record_device_event(self, device: Device = None) -> DeviceEvent:
        """An event that completes when the work queued so far has."""

    # Capabilities

    def supports_torch_inductor(self) -> bool:
        return True

    def supports_float64(self) -> bool:
        return True

    def has_flash_attn_package(self) -> bool:
        """Whether a FlashAttention package with kernels for this device is installed."""
        return False

    def has_flash_attn_4(self) -> bool:
        return False

    def supports_diffusion_dense_flash_attention(self) -> bool:
        return self.has_flash_attn_package()

    # Attention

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

    # Runtime

    def get_omni_ar_worker_cls(self) -> str:
        """The dotted path of the worker that generates token by token."""
        return "accel.runtime.ARWorker"

    def get_omni_generation_worker_cls(self) -> str:
        """The dotted path of the worker for stages of one pass."""
        return "accel.runtime.GenerationWorker"

    def get_default_stage_config_path(self) -> str:
        """The folder of the built-in pipelines, each of which has overrides per platform."""
        return str(Path(__file__).parents[1] / "runtime" / "stage_configs")

    def get_default_ir_op_priority(self) -> dict[str, list[str]]:
        """Each layer operator's providers, best first."""
        return {operator: [*self.op_providers, "native"] for operator in LAYER_OPERATORS}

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

    def current_device_index(self) -> int:
        return 0

    def device_index(self, device: Device) -> int:
        """The checked index of a `device` argument."""
        if isinstance(device, str | torch.device):
            try:
                parsed = torch.device(device)
            except RuntimeError as error:
                raise self._no_device(f"device {device!r} is not a torch device") from error
            if parsed.type != self.get_torch_device().type:
                raise self._no_device(f"device '{parsed}' is not of the {self.name} platform")
            device = parsed.index
        if device is None:
            return self.current_device_index()
        index, count = validate.integer("device", device, least=0), self.get_device_count()
        if index >= count:
            raise self._no_device(
                f"device {index} does not exist; the {self.name} platform has {count}, from 0"
            )
        return index

    def _no_device(self, message: str) -> InvalidInputError:
        reason = self._why_hidden() if self._why_hidden else ""
        return InvalidInputError(f"{message}; {reason}" if reason else message)

    def device_indices(self, devices: Iterable[int] | None) -> list[int]:
        devices = range(self.get_device_count()) if devices is None else devices
        if not isinstance(devices, Iterable) or isinstance(devices, str):
            raise InvalidInputError(f"devices must be a list of indices, got {devices!r}")
        return sorted({self.device_index(device) for device in devices})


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
