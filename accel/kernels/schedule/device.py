"""A work list that kernels write, from an engine's own tensors."""

from typing import Any

from accel.attn.device_metadata import DeviceMetadata
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.schedule.cascade import may_share
from accel.kernels.schedule.split_kv import SPLITS_PER_CTA
from accel.kernels.schedule.stream_k import CtaGroups
from accel.kernels.schedule.tiles import Geometry, l2_keys
from accel.kernels.schedule.worklist import WorkList

MAX_DEVICE_SEQUENCES = 1 << 14  # one CTA holds them all
SHARING_TOKENS = 4  # for each sequence, on average, that scratch memory has room for


class DeviceWorkList(WorkList):
    """Its size follows the capacity's sequences and tokens, and not its `max_kv_len`.

    Given `groups`, a step of up to `decode_queries` queries a sequence, and no shared prefix, is
    divided by stream-K. Making one compiles the scheduler.
    """

    def __init__(
        self,
        runtime: DeviceRuntime,
        metadata: DeviceMetadata,
        geometry: Geometry,
        groups: CtaGroups | None = None,
        decode_queries: int = 0,
    ) -> None:
        from accel.kernels.triton import prefixes, scheduler
        from accel.kernels.triton.traits import SchedulerTraits

        super().__init__(runtime)
        spec, room, visibility = metadata.spec, metadata.capacity, metadata.visibility
        shares = may_share(spec, room.sequences, room.max_kv_len)
        tiles = combines = partials = 0
        if shares or not groups or room.max_query_len > decode_queries:
            tiles, combines, partials = _room_for_tiles(metadata, geometry)
        scratch_at = self._lay_out(tiles, combines, partials, room.sequences if groups else None)
        traits = SchedulerTraits.holding(room.sequences)
        self._allocate(scratch_at + scheduler.SCRATCH_ARRAYS * traits.width * bool(tiles))
        self.size = scratch_at  # what attention reads
        self._filled_on = runtime.current_stream()

        step = prefixes.Step(
            sequences=room.sequences,
            tokens=room.tokens,
            max_kv_len=room.max_kv_len,
            table_stride=metadata.table_stride,
            block_size=metadata.block_size,
            max_shared_queries=geometry.tile_tokens // 2 * shares,
            window_left=visibility.window_left,
            window_right=visibility.window_right,
            scratch_at=scratch_at,
        )
        tiling = scheduler.Tiling(
            tile_tokens=geometry.tile_tokens,
            tile_keys=geometry.tile_keys,
            kv_heads=spec.num_kv_heads,
            ctas=geometry.ctas,
            l2_keys=l2_keys(spec),
            max_tiles=tiles,
            max_partials=partials,
            combines_at=self.combines_at,
        )
        decode = scheduler.StreamK(
            max_queries=decode_queries if groups else 0,
            tile_keys=groups.tile_keys if groups else 1,
            groups=groups.most if groups else 1,
            sequences_at=self.sequences_at,
        )
        self._traits = traits
        self._launches: list[tuple[Any, ...]] = []
        lengths = metadata.query_start_loc, metadata.kv_lens
        if tiles:
            tensors = *lengths, metadata.block_tables, self.buffer
            self._add(prefixes.rank_sequences, traits.ranking_warps, room.sequences, tensors, step)
        others = step, tiling, decode, float(geometry.partial_cost)
        self._add(scheduler.schedule, traits.warps, 1, (*lengths, self.buffer), *others)

    def _add(self, kernel: Any, warps: int, programs: int, tensors: Any, *others: Any) -> None:
        from accel.kernels.triton import launcher

        build = launcher.KernelBuild(kernel, self._traits, warps)
        launch = launcher.build([build], self._runtime, "the device's scheduler")
        self._launches.append((launch, programs, tensors, others))

    def refresh(self) -> None:
        if self._runtime.is_capturing():
            stream = self._runtime.current_stream()
            self.use_on(stream)
        else:
            stream = self._begin_fill()
        for launch, programs, tensors, others in self._launches:
            launch(programs, stream, tensors, others)


def _room_for_tiles(metadata: DeviceMetadata, geometry: Geometry) -> tuple[int, int, int]:
    """Work tiles, combines and partials. The scheduler splits or shares only what fits."""
    room, size = metadata.capacity, geometry.tile_tokens
    split = 2 * (SPLITS_PER_CTA * geometry.ctas // metadata.spec.num_kv_heads + 1)
    sharing = min(room.tokens, room.sequences * min(room.max_query_len, SHARING_TOKENS))
    tiles = room.tokens // size + room.sequences + split + (sharing // size + room.sequences // 2)
    partials = split * min(size, room.tokens) + 2 * sharing
    return tiles, min(room.tokens, partials // 2), partials
