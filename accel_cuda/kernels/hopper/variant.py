"""What is fixed when the kernel is compiled. No length is."""

import math
from dataclasses import dataclass, fields
from importlib import resources

import torch

from accel.attn.spec import AttentionSpec, Layout
from accel_cuda.kernels.hopper.counters import COUNTER_SETS

SHARED_LIMIT = 227 << 10
CONTROL_BYTES = 1024  # of shared memory, for barriers and items
TILE_KEYS = 64
DECODE_ROWS = 16  # the most query tokens times heads in a group that the decode kernel takes
CROWDS = 1, 2  # the blocks among which it may divide a multiprocessor's warps
MAX_WORKERS = 144  # multiprocessors of a whole Hopper chip
_DERIVED = (
    *("headroom", "box_tokens", "box_keys", "kv_stages", "shared_bytes", "counters"),
    *("run_keys", "part_bytes"),
)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """Each field but the first is a constant of the source, in upper case."""

    element: str
    head: int
    value_head: int
    group: int
    dense: bool
    paged: bool
    block_size: int
    windowed: bool
    softcap: bool
    sinks: bool
    masked: bool
    warpgroups: int
    q_stages: int
    decode_warps: int
    warp_keys: int

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int, masked: bool = False) -> "Variant":
        widest = max(spec.head_size, spec.value_head_size)
        is_paged = spec.layout is Layout.PAGED
        return cls(
            element="bf16" if spec.dtype is torch.bfloat16 else "f16",
            head=spec.head_size,
            value_head=spec.value_head_size,
            group=spec.group_size,
            dense=spec.layout is Layout.DENSE,
            paged=is_paged,
            block_size=block_size if is_paged else 1,
            windowed=spec.window is not None,
            softcap=spec.softcap is not None,
            sinks=spec.has_sinks,
            masked=masked,
            # As many as the registers allow: more rows share each key, and hide each softmax.
            warpgroups=4 if widest <= 64 else 3 if widest <= 128 else 2,
            q_stages=3 if widest <= 64 else 2 if widest <= 192 else 1,
            # The decode kernel has 64 KiB in flight. With more, memory serves blocks less evenly.
            decode_warps=8 if widest <= 128 else 4,
            warp_keys=32 if widest <= 64 else 16,
        )

    @property
    def tile_tokens(self) -> int:
        return 64 * self.warpgroups // self.group

    @property
    def headroom(self) -> int:
        """Softmax weights stay below 2 to this power."""
        return 24 if self.element == "bf16" else 14

    @property
    def box_tokens(self) -> int:
        """The query tokens of one copy. Its rows are a multiple of 8, as the swizzle needs."""
        least = 8 // math.gcd(self.group, 8)
        return least * max(1, 32 // (least * self.group))

    @property
    def box_keys(self) -> int:
        """The keys of one copy."""
        if self.dense:
            return TILE_KEYS
        return math.gcd(TILE_KEYS, self.block_size if self.paged else 32, 32)

    @property
    def kv_stages(self) -> int:
        return min(4, (SHARED_LIMIT - CONTROL_BYTES - self._q_bytes) // self._stage_bytes)

    @property
    def shared_bytes(self) -> int:
        return self._q_bytes + self.kv_stages * self._stage_bytes + CONTROL_BYTES

    @property
    def decodes(self) -> bool:
        """Whether the decode kernel is built."""
        return self.paged and self.group <= DECODE_ROWS

    @property
    def run_keys(self) -> int:
        """The keys of one copy in the decode kernel."""
        return min(self.box_keys, self.warp_keys)

    @property
    def part_bytes(self) -> int:
        """At least the size of `PartRows`."""
        return DECODE_ROWS * 4 * (_padded(self.value_head) + 4)

    def decode_shared_bytes(self, crowd: int) -> int:
        """Too much for more blocks than the crowd, or an early start would heap them up."""
        warp_bytes = self._stage_bytes // TILE_KEYS * self.warp_keys + self.part_bytes
        needed = self.decode_warps // crowd * warp_bytes
        return CONTROL_BYTES + max(needed, SHARED_LIMIT // (crowd + 1))

    @property
    def counters(self) -> int:
        return max(CROWDS) * MAX_WORKERS if self.decodes else 1

    @property
    def _q_bytes(self) -> int:
        return self.q_stages * 64 * self.warpgroups * 2 * _padded(max(self.head, self.value_head))

    @property
    def _stage_bytes(self) -> int:
        return TILE_KEYS * 2 * (_padded(self.head) + _padded(self.value_head))

    def sources(self) -> tuple[str, dict[str, str]]:
        """The program, and its headers by name."""
        folder = resources.files(__package__)
        names = [field.name for field in fields(self)[1:]]
        constants = {name.upper(): int(getattr(self, name)) for name in (*names, *_DERIVED)}
        constants |= {
            "DECODE_ROWS": DECODE_ROWS,
            "COUNTER_SETS": COUNTER_SETS,
            "TILE_KEYS": TILE_KEYS,
        }
        lines = [f'#define ELEMENT "{self.element}"']
        lines += [f"constexpr int {name} = {value};" for name, value in constants.items()]
        headers = {f.name: f.read_text() for f in folder.iterdir() if f.name.endswith(".cuh")}
        headers["products.cuh"] = _products(self.element, TILE_KEYS, _padded(self.value_head))
        lines += [(folder / "kernels.cu").read_text()] + ['#include "decode.cuh"'] * self.decodes
        return "\n".join(lines), headers


def _padded(size: int) -> int:
    return -(-size // 64) * 64


def _products(element: str, keys: int, columns: int) -> str:
    """The tensor cores' instruction names every register, so its wrappers are written out here."""

    def product(name: str, width: int, adds: bool, a_in_registers: bool) -> str:
        count = width // 2
        results = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"{"+" if adds else "="}f"(d[{i}])' for i in range(count))
        if a_in_registers:  # and the other operand is transposed
            a, inputs = "const u32* a", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
            held = ", ".join(f"%{count + i}" for i in range(4))
            operands = f"{{{held}}}, %{count + 4}, {int(adds)}, 1, 1, 1"
        else:
            a, inputs = "u64 a", '"l"(a)'
            operands = f"%{count}, %{count + 1}, {int(adds)}, 1, 1, 0, 0"
        instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"
        return (
            f"DEVICE void {name}(float (&d)[{count}], {a}, u64 b) {{\n"
            f'  asm volatile("{instruction} {{{results}}}, {operands};"\n'
            f'               : {outputs} : {inputs}, "l"(b));\n}}\n'
        )

    return (
        product("set_scores", keys, adds=False, a_in_registers=False)
        + product("add_scores", keys, adds=True, a_in_registers=False)
        + product("add_outputs", columns, adds=True, a_in_registers=True)
    )
