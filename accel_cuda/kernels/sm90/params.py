"""The parameters of Hopper's two kernels. An outer axis counts blocks if paged, else the batch."""

from accel_cuda.jit import abi
from accel_cuda.kernels import params

# A kernel reads the last two if its blocks are small, and else the first two.
_KV_SOURCES: dict[str, str | abi.Struct] = {
    "k_map": "TensorMap",
    "v_map": "TensorMap",
    "k_cache": params.PAGED_CACHE,
    "v_cache": params.PAGED_CACHE,
}

TILE_PARAMS = abi.Struct(
    "TileParams",
    params.PARAMS,
    v="const u16*",
    v_outer_stride="i64",
    v_token_stride="i64",
    v_head_stride="i64",
    v_outer_size="int",
    counter_set="int",
    key_mask="const u8*",  # [batch, keys], or null
    key_mask_stride="i64",
    q_map="TensorMap",
    **_KV_SOURCES,
)

DECODE_PARAMS = abi.Struct(
    "DecodeParams",
    params.PARAMS,
    cta_partials="void*",  # [kv_heads, 2 * cta_groups] of DecodePartial
    counter_set="int",
    **_KV_SOURCES,
)

HEADERS = params.HEADERS | {"generated/sm90_params.cuh": abi.header(TILE_PARAMS, DECODE_PARAMS)}
