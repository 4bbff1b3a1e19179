"""The bridge's device calls, with their odd forms."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from accel_hpu.standin import layers, operator
from accel_hpu.standin.compiler import Compiler
from accel_hpu.standin.fused_sdpa import FusedSDPA

# Far less than a card's, since whoever sizes a cache by it takes the host's memory.
TOTAL_MEMORY, POOL = 3 << 30, 2 << 30
MODULES, MODULE_ID = "HABANA_VISIBLE_MODULES", "HLS_MODULE_ID"
WHOLE_SERVER = [str(module) for module in range(8)]


class Event:
    """On CPU tensors, work is done as soon as it is asked for."""

    def __init__(self, enable_timing: bool = False) -> None:
        self.is_recorded = False

    def record(self, stream: None = None) -> None:
        self.is_recorded = True

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return None


class Runtime:
    """One process's view of the cards.

    Attributes:
        log: the calls that open a card, choose one, launch work or wait, in order.
    """

    def __init__(self, release: str, count: int) -> None:
        self._release, self._count = release, count
        version = tuple(map(int, release.split(".")))
        default_mode = "1" if version < (1, 21) else "0"
        self._is_lazy = os.environ.get("PT_HPU_LAZY_MODE", default_mode) != "0"
        self.compiler = Compiler()
        self.kernel = FusedSDPA(13 if version < (1, 22) else 15, self.compiler, self._open)
        self.log: list[str] = []
        operator.define()
        operator.listeners[:] = [self._note_operator]
        _take_local_rank()

    def modules(self) -> dict[str, dict[str, Any]]:
        """Parents come first. As in the bridge, there is no `empty_cache`."""
        hpu = {
            "is_available": lambda: True,
            "is_initialized": lambda: "open" in self.log,
            "device_count": lambda: self._count,
            "get_device_name": lambda device=None: self._open("GAUDI2"),
            "get_device_capability": lambda device=None: self._open(self._release),
            "get_device_properties": lambda device=None: self._open(f"(dramSize={TOTAL_MEMORY})"),
            "mem_get_info": lambda device=None: self._open((POOL, POOL)),
            "set_device": self._set_device,
            "synchronize": lambda: self._note("synchronize"),
            "Event": Event,
        }
        memory = SimpleNamespace(free=TOTAL_MEMORY, total=TOTAL_MEMORY, used=0)
        hlml = {
            "hlmlInit": lambda: None,
            "hlmlDeviceGetHandleByPCIBusID": lambda pci_addr: str.encode(pci_addr),
            "hlmlDeviceGetMemoryInfo": lambda device: memory,
        }
        bridge: dict[str, dict[str, Any]] = {
            "": {},
            ".core": {"mark_step": self._mark_step},
            ".dynamo": {},
            ".dynamo.compile_backend": {},
            ".dynamo.compile_backend.backends": {"hpu_backend": self.compiler.hpu_backend},
            ".hpu": hpu,
            ".hpu.metrics": {"metric_localcontext": self._metric},
            ".hpex": {},
            ".hpex.kernels": {
                "FusedSDPA": self.kernel,
                "apply_rotary_pos_emb": layers.Kernel("RoPE", layers.rotary, self.compiler).apply,
                "RotaryPosEmbeddingMode": layers.RotaryPosEmbeddingMode,
            },
            ".hpex.normalization": {
                "FusedRMSNorm": layers.Kernel("FusedRMSNorm", layers.rms_norm, self.compiler)
            },
            ".utils": {},
            ".utils.internal": {"is_lazy": lambda: self._is_lazy},
        }
        inner = {f"habana_frameworks.torch{name}": each for name, each in bridge.items()}
        return {"pyhlml": hlml, "habana_frameworks": {}, **inner}

    def _set_device(self, index: int) -> None:
        """Unless it is told the modules, the bridge takes them for those of a whole server."""
        if MODULES not in os.environ and self._count < len(WHOLE_SERVER):
            assert index == 0, f"without {MODULES}, only device 0 can be chosen"
        else:
            os.environ[MODULE_ID] = _modules()[index]
        self.log.append(f"set_device {index}")

    def _note_operator(self, *arguments: Any) -> None:
        self._open()
        self.compiler.note("sdpa_recomp_fwd", arguments)

    def _open(self, answer: Any = None) -> Any:
        if "open" not in self.log:
            self.log.append("open")
        return answer

    def _note(self, call: str) -> None:
        self._open()
        self.log.append(call)

    def _mark_step(self, device_str: str = "", sync: bool = False) -> None:
        if self._is_lazy:
            self._note("mark_step")

    @contextmanager
    def _metric(self, name: str) -> Iterator[Any]:
        if name != "graph_compilation":
            raise KeyError(name)
        before = len(self.compiler.shapes)
        after: int | None = None

        def stats() -> list[tuple[str, int]]:
            return [
                ("TotalNumber", (len(self.compiler.shapes) if after is None else after) - before)
            ]

        with self.compiler:
            yield SimpleNamespace(stats=stats)
        after = len(self.compiler.shapes)


def _modules() -> list[str]:
    return (
        os.environ[MODULES].replace(" ", "").split(",") if MODULES in os.environ else WHOLE_SERVER
    )


def _take_local_rank() -> None:
    """Importing the bridge does this in each process of a distributed launch."""
    rank, is_alone = int(os.environ.get("LOCAL_RANK", -1)), os.environ.get("WORLD_SIZE", "1") == "1"
    if MODULE_ID not in os.environ and not is_alone and 0 <= rank < len(_modules()):
        os.environ[MODULE_ID] = _modules()[rank]
