"""A work list that kernels write, from an engine's own tensors."""

from typing import Any

from accel.attn.batch import Batch
from accel.attn.device_metadata import DeviceMetadata
from accel.errors import InvalidInputError
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.schedule.cascade import may_share
from accel.kernels.schedule.mixed import fixed_tokens
from accel.kernels.schedule.query_rows import has_query_rows, span_table
from accel.kernels.schedule.split_kv import SPLITS_PER_CTA
from accel.kernels.schedule.stream_k import CtaGroups
from accel.kernels.schedule.tiles import Geometry, l2_keys
from accel.kernels.schedule.worklist import WorkList
from accel.utils.tensors import to_device

MAX_DEVICE_SEQUENCES = 1 << 14  # one CTA holds them all
SHARING_TOKENS = 4  # for each sequence, on average, that scratch memory has room for


class DeviceWorkList(WorkList):
    """Its size follows the capacity's sequences and tokens, and not its `max_kv_len`.

    Given `groups`, a step of up to `decode_queries` queries a sequence, and no shared prefix, is
    divided by stream-K. With no `geometry` there is no tile kernel, and every step is. Making one
    compiles the scheduler.
    """

    def __init__(
        self,
        runtime: DeviceRuntime,
        metadata: DeviceMetadata,
        geometry: Geometry | None,
        groups: CtaGroups | None = None,
        decode_queries: int = 0,
    ) -> None:
        from accel.kernels.triton import jobs, prefixes, query_rows, scheduler
        from accel.kernels.triton.arguments import Costs
        from accel.kernels.triton.traits import SchedulerTraits
        from accel.kernels.triton.visibility import rule_of

        super().__init__(runtime)
        spec, room = metadata.spec, metadata.capacity
        shares = may_share(spec, room.sequences, room.max_kv_len)
        tiles = combines = partials = 0
        if geometry is None:
            geometry = Geometry(tile_tokens=1, tile_keys=16, ctas=1)  # it is never read
        elif shares or not groups or room.max_query_len > decode_queries:
            tiles, combines, partials = _room_for_tiles(metadata, geometry)
        sequences, rows = room.sequences if groups else None, room.tokens * has_query_rows(spec)
        scratch_at = self._lay_out(tiles, combines, partials, sequences, rows)
        traits = SchedulerTraits.holding(room.sequences)
        self._allocate(scratch_at + jobs.SCRATCH_ARRAYS * traits.width * bool(tiles))
        self.size = scratch_at  # what attention reads
        self._filled_on = runtime.current_stream()

        step = prefixes.Step(
            sequences=room.sequences,
            tokens=room.tokens,
            max_kv_len=room.max_kv_len,
            table_stride=metadata.table_stride,
            block_size=metadata.block_size,
            max_shared_queries=geometry.tile_tokens // 2 * shares,
            shares_own_keys=int(not (spec.is_causal or spec.has_mask)),
            scratch_at=scratch_at,
        )
        rule = rule_of(metadata.visibility, self.query_rows_at)
        tiling = jobs.Tiling(
            tile_tokens=geometry.tile_tokens,
            tile_keys=geometry.tile_keys,
            kv_heads=spec.num_kv_heads,
            ctas=geometry.ctas,
            l2_keys=l2_keys(spec),
            is_8_bit=int(spec.kv_dtype is not None),
            staggered_tiles=geometry.staggered_tiles,
            max_tiles=tiles,
            max_partials=partials,
            combines_at=self.combines_at,
        )
        decode = scheduler.StreamK(
            max_queries=decode_queries if groups else 0,
            tile_keys=groups.tile_keys if groups else 1,
            box_keys=groups.box_keys if groups else 1,
            groups=groups.most if groups else 1,
            sequences_at=self.sequences_at,
        )
        self._launches: list[tuple[Any, ...]] = []
        lengths = metadata.query_start_loc, metadata.kv_lens
        self._tensors, self._step, self._rule = (*lengths, self.buffer), step, rule
        if rows:
            self._describe = self._build(query_rows.describe_queries, None, 4)
        if tiles:
            rank = self._build(prefixes.rank_sequences, traits, traits.ranking_warps)
            tensors = *lengths, metadata.block_tables, self.buffer
            self._launches.append((rank, room.sequences, tensors, (step,)))
        costs = Costs(
            partial=float(geometry.partial_cost),
            decode=float(geometry.decode_cost if groups else 0),
            fixed_tokens=fixed_tokens(spec),
        )
        others = step, rule, tiling, decode, costs
        divide = self._build(scheduler.schedule, traits, traits.warps)
        self._launches.append((divide, 1, self._tensors, others))

    def _build(self, kernel: Any, traits: Any, warps: int) -> Any:
        from accel.kernels.triton import launcher

        build = launcher.KernelBuild(kernel, traits, warps)
        return launcher.build([build], self._runtime, "the device's scheduler").launch

    def refresh(self, batch: Batch | None = None) -> None:
        """Only the spans are taken from `batch`. A graph may hold a refresh that has none."""
        spans = batch.spans if batch and batch.spans and any(batch.spans) else ()
        if self._runtime.is_capturing():
            if spans:
                raise InvalidInputError(
                    "a graph cannot hold spans, which are host values; "
                    "call plan.refresh(batch) before each replay, and capture plan.run alone"
                )
            stream = self._runtime.current_stream()
            self.use_on(stream)
        else:
            stream = self._begin_fill()
        if self.query_rows_at:
            table = to_device(span_table(spans), self._runtime.device) if spans else self.buffer
            arguments = len(spans), self._step, self._rule
            self._describe(self._step.sequences, stream, (*self._tensors, table), arguments)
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
