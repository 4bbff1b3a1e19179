"""The parameters of Hopper's two kernels. An outer axis counts blocks if paged, else the batch."""

from accel_cuda.jit import abi
from accel_cuda.kernels import params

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
    k_map="TensorMap",
    v_map="TensorMap",
)

DECODE_PARAMS = abi.Struct(
    "DecodeParams",
    params.PARAMS,
    cta_partials="void*",  # [kv_heads, 2 * cta_groups] of DecodePartial
    counter_set="int",
    k_map="TensorMap",
    v_map="TensorMap",
)

HEADERS = params.HEADERS | {"generated/sm90_params.cuh": abi.header(TILE_PARAMS, DECODE_PARAMS)}
