"""`HOPPER_ATTN`: our own kernel for the H100 and H200, for all layouts and all kinds of steps."""

from functools import partial

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.shape import MaskKind, Shape
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel.attn.tensors import Result
from accel.machine import Machine
from accel_cuda.kernels.entries import MERGE_STEPS
from accel_cuda.kernels.hopper.launch import Kernels, Work
from accel_cuda.kernels.hopper.variant import DECODE_ROWS, Variant
from accel_cuda.kernels.schedule import section_heads
from accel_cuda.kernels.shares import MAX_STEPS, Teams
from accel_cuda.kernels.worklist import WorkList

MAX_SPLIT_WAVES = 4
HALVE_PAST = 1  # sequences times key heads for each multiprocessor


class HopperBackend(AttentionBackend):
    name = "HOPPER_ATTN"
    supports_capture = True
    limits = Limits(
        packages=("nvrtc",),
        capabilities=("9.0",),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 257, 8),
        max_group_size=128,
        block_size_multiple=8,
        lacks=(
            Feature.GENERAL_MASK,
            Feature.GRADIENTS,
            Feature.NONPOSITIVE_SCALE,
            Feature.ODD_CACHE,
        ),
    )

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._compiled: dict[bool, Kernels] = {}

    def _kernels(self, masked: bool = False) -> Kernels:
        if masked not in self._compiled:
            variant = Variant.of(self.spec, self.block_size, masked)
            self._compiled[masked] = Kernels(self.spec, variant, self.device)
        return self._compiled[masked]

    def _bind(self, shape: Shape) -> DenseCall:
        kernels, spec = self._kernels(shape.mask is not MaskKind.NONE), self.spec
        batch, queries, keys = shape[:3]
        tile_tokens, tile_keys, workers = kernels.geometry
        pairs, tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens)
        span = min(keys, (spec.window or keys) * (1 if spec.is_causal else 2) + tile_tokens)
        rows = min(queries, tile_tokens) * spec.group_size
        pieces = _dense_pieces(pairs * tiles, -(-span // tile_keys), rows, workers)
        # Only where tiles differ in cost is it worth starting the long ones of several heads first.
        is_uneven = spec.is_causal and span == keys
        section = section_heads(spec, pairs, keys) if is_uneven else 1
        merges = batch * queries * (pieces > 1)
        sizes = batch, queries, keys, pieces
        work = Work(pairs * tiles * pieces, tiles * pieces, section, merges, merges * pieces, sizes)
        return partial(kernels.attend, work)

    def _prepare(self, step: Step) -> Launch:
        return _HopperLaunch(step, self._kernels())


def _dense_pieces(items: int, steps: int, rows: int, workers: int) -> int:
    """Into how many ranges to cut the keys, when there are too few items to fill the chip."""

    def cost(pieces: int) -> float:
        per_item = -(-steps // pieces) + 0.5 + (pieces > 1) * rows / 64
        return -(-items * pieces // workers) * per_item + (pieces > 1) * MERGE_STEPS

    filling = (min(waves * workers // items, steps) for waves in range(1, MAX_SPLIT_WAVES + 1))
    return min([1, *filter(None, filling)], key=cost)


def _decode_teams(step: Step, kernels: Kernels) -> tuple[int, Teams | None]:
    """The warps in a block of the decode kernel, and its teams, if it serves this plan."""
    variant, heads, workers = kernels.variant, step.spec.num_kv_heads, kernels.geometry.workers
    sequences, queries, keys = step.shape[:3]
    if not variant.paged or not 0 < queries * variant.group <= DECODE_ROWS:
        return 0, None
    # Where a block has several sequences, two of half the size hide the ends of each other's.
    blocks = 2 if sequences * heads > HALVE_PAST * workers else 1
    warps = variant.decode_warps // blocks
    step_keys = warps * variant.warp_keys
    if sequences * (keys // step_keys + 1) > MAX_STEPS:
        return 0, None
    return warps, Teams(step_keys, blocks * workers // heads or 1)


class _HopperLaunch(Launch):
    def __init__(self, step: Step, kernels: Kernels) -> None:
        self.step, self._kernels = step, kernels
        spec, room = step.spec, step.capacity
        warps, teams = _decode_teams(step, kernels)
        self._listed = listed = WorkList(step, kernels.geometry, teams)
        entries, merges, planned = listed.max_entries, listed.max_merges, listed.schedule
        self._work = Work(
            entries * spec.num_kv_heads,
            0 if room else entries,
            0 if room else planned.section_heads,
            merges,
            listed.max_slots,
            (1, 0, merges, listed.size),
            listed,
            teams.most if room and teams else planned.teams,
            warps,
        )

    def update(self, step: Step) -> None:
        self._listed.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._kernels.write(self._listed, k, v, cache)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        return self._kernels.attend(self._work, q, k, v, None, sinks, out)
