"""What a runtime may ask of any accelerator."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from accel.platform.attention import AttentionChoice
from accel.platform.devices import Device as Device
from accel.platform.devices import DeviceEvent as DeviceEvent

BUILT_IN = ("cpu", "cuda", "npu", "hpu", "rocm", "xpu", "mps")
LAYER_OPERATORS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "silu_and_mul")


class OmniPlatform(AttentionChoice):
    """One vendor's devices. `device` is an index or a torch device; `None` is the current one.

    Attributes:
        op_providers: the module of each provider of layer operators; see `accel.ops.providers`.
        bench_class: the dotted path of the `Bench` that times calls and lists their peers.
    """

    dist_backend: ClassVar[str]
    op_providers: ClassVar[Mapping[str, str]] = {}
    bench_class: ClassVar[str] = "accel.bench.portable.Bench"
    profiler_class: ClassVar[str] = "torch.profiler.profile"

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

    def is_rocm(self) -> bool:
        return self.name == "rocm"

    def is_xpu(self) -> bool:
        return self.name == "xpu"

    def is_mps(self) -> bool:
        return self.name == "mps"

    def is_musa(self) -> bool:
        return self.name == "musa"

    def is_out_of_tree(self) -> bool:
        """Whether it is a plugin's."""
        return self.name not in BUILT_IN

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

    def get_profiler_cls(self) -> str:
        """The dotted path of the class that is used like `torch.profiler.profile`."""
        return self.profiler_class

    def get_graph_wrapper_cls(self) -> type | None:
        """The class that captures and replays a graph, such as `torch.cuda.CUDAGraph`, if any."""
        names = (f"{name.upper()}Graph" for name in (self.name, self.get_torch_device().type))
        return next(filter(None, (getattr(self.device_module, x, None) for x in names)), None)
