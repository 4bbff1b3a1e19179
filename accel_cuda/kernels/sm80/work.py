"""Divides every step by stream-K, as there is no other kernel. It calls the scheduler."""

from accel import AttentionSpec, UnsupportedError
from accel.kernels import CtaGroups, DeviceRuntime, DeviceWorkList, HostWorkList
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata, cdiv
from accel_cuda.kernels.decode import DecodeGrid, DecodeTraits
from accel_cuda.kernels.work import Planner, Work


class AmperePlanner(Planner):
    def __init__(self, spec: AttentionSpec, traits: DecodeTraits, runtime: DeviceRuntime) -> None:
        super().__init__(spec, runtime)
        self._traits, self._grid = traits, DecodeGrid(spec, traits, runtime.target.sms)

    def on_host(self, metadata: AttentionMetadata) -> Work:
        row_tiles, ctas_per_sm, groups = self._grid_for(metadata.descriptor)
        listed = HostWorkList(self._runtime, metadata, None, groups)
        used = groups.most if metadata.capacity else listed.schedule.cta_groups or 1
        work = self._listed(listed, used, ctas_per_sm, listed.block_table_address)
        work.row_tiles = row_tiles
        return work

    def on_device(self, metadata: DeviceMetadata) -> Work:
        row_tiles, ctas_per_sm, groups = self._grid_for(metadata.descriptor)
        queries = metadata.capacity.max_query_len
        listed = DeviceWorkList(self._runtime, metadata, None, groups, queries)
        work = self._listed_on_device(listed, metadata, groups.most, ctas_per_sm)
        work.row_tiles = row_tiles
        return work

    def _grid_for(self, sizes: BatchDescriptor) -> tuple[int, int, CtaGroups]:
        row_tiles = cdiv(sizes.max_query_len * self._traits.group, self._traits.decode_rows) or 1
        ctas_per_sm, groups = self._grid.choose(sizes, row_tiles)
        if groups is None:
            raise UnsupportedError(
                f"AMPERE_ATTN cannot count the keys of {sizes.sequences} sequences of up to "
                f"{sizes.max_kv_len}; give a smaller capacity"
            )
        return row_tiles, ctas_per_sm, groups
