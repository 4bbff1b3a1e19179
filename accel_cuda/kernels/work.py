"""What the launches of one dense shape or one plan have in common, for any attention kernel."""

import math
from dataclasses import dataclass

from accel import AttentionSpec
from accel.kernels import DeviceRuntime, DeviceWorkList, WorkList
from accel.plugin import DeviceMetadata, Visibility
from accel_cuda.kernels.params import DENSE_SHAPE, LAYER, PROBLEM

LOG2_E = math.log2(math.e)
LINE_INTS = 32
PREFETCHED_LINES = 2048  # of an engine's block table, in all


@dataclass(slots=True, kw_only=True)
class Work:
    """For a plan with a capacity, the counts are upper bounds."""

    problem: bytes  # a packed `Problem`
    out_sizes: tuple[int, ...]  # of all axes but the first
    out_strides: tuple[int, ...]
    num_jobs: int  # of the tile kernel: work tiles times KV heads
    num_combines: int
    num_partials: int
    work_list: WorkList | None = None
    cta_groups: int = 0  # of the decode kernel, which then does any combines too
    ctas_per_sm: int = 0  # of the decode kernel
    kv_heads: int = 0
    expects_decodes: bool = True  # whether the decode kernel is likely to take the steps
    row_tiles: int = 1  # a CTA group has so many CTAs for each KV head
    may_run_both: bool = False  # whether the decode kernel may run beside the tile kernel
    tile_ctas: int = 0  # if the host knows that it will
    state_bytes: int = 0  # of scratch, for the staggered jobs


class Planner:
    """Makes the `Work` for one spec on one device. A subclass calls the scheduler at every step."""

    def __init__(self, spec: AttentionSpec, runtime: DeviceRuntime) -> None:
        self._spec, self._runtime = spec, runtime
        visibility = Visibility.of(spec)
        self._layer = LAYER.pack_named(
            kv_heads=spec.num_kv_heads,
            window_left=visibility.window_left,
            window_right=visibility.window_right,
            chunk=visibility.chunk,
            scale=(spec.softcap or spec.scale) * LOG2_E,
            softcap_scale=spec.scale / (spec.softcap or 1),
            bias_scale=1 / (spec.softcap or spec.scale),
        )
        self._not_dense = DENSE_SHAPE.pack_named(self._layer, batch=1)
        self._row_sizes = heads, size = spec.num_heads, spec.value_head_size
        self._row_strides = heads * size, size, 1

    def _listed_on_device(
        self, listed: DeviceWorkList, metadata: DeviceMetadata, cta_groups: int, ctas_per_sm: int
    ) -> Work:
        room = metadata.capacity
        row_lines = room.max_kv_len // metadata.block_size // LINE_INTS
        return self._listed(
            listed,
            cta_groups,
            ctas_per_sm,
            metadata.block_tables.data_ptr(),
            table_stride=metadata.table_stride,
            prefetched_lines=min(row_lines, PREFETCHED_LINES // room.sequences),
        )

    def _listed(
        self,
        listed: WorkList,
        cta_groups: int,
        ctas_per_sm: int,
        block_table: int,
        work_tiles: int = 0,
        swizzle: int = 0,
        staggered: int = 0,
        tile_ctas: int = 0,
        table_stride: int = 0,
        prefetched_lines: int = 0,
    ) -> Work:
        # The tile kernel lets a decode kernel beside it start only when the list is there.
        is_published = isinstance(listed, DeviceWorkList) or tile_ctas > 0
        problem = PROBLEM.pack(
            self._not_dense, work_tiles, swizzle, staggered,
            listed.address, listed.size, listed.combines_at, listed.sequences_at,
            listed.query_rows_at,
            listed.max_combines, listed.max_sequences, is_published,
            block_table, table_stride, prefetched_lines,
        )  # fmt: skip
        return Work(
            problem=problem,
            out_sizes=self._row_sizes,
            out_strides=self._row_strides,
            num_jobs=listed.max_tiles * self._spec.num_kv_heads,
            num_combines=listed.max_combines,
            num_partials=listed.max_partials,
            work_list=listed,
            cta_groups=cta_groups,
            ctas_per_sm=ctas_per_sm,
            kv_heads=self._spec.num_kv_heads,
            may_run_both=tile_ctas > 0,
            tile_ctas=tile_ctas,
        )
