"""The parameters of Hopper's tile kernel. An outer axis counts blocks if paged, else the batch."""

from accel_cuda.jit import abi
from accel_cuda.kernels import params

# A kernel reads the last two if its blocks are small, and else the first two.
KV_SOURCES: dict[str, str | abi.Struct] = {
    "k_map": "TensorMap",
    "v_map": "TensorMap",
    "k_cache": params.PAGED_CACHE,
    "v_cache": params.PAGED_CACHE,
}

# A stride is 0 where the mask broadcasts. With no mask, all are zeros.
BLOCK_MASK = abi.Struct(
    "BlockMask",
    data="const u8*",
    batch_stride="i64",
    head_stride="i64",
    query_stride="i64",
    key_stride="i64",
)

# The scales of a dense call's 8-bit keys and values, by batch times KV heads.
QUANTIZED = abi.Struct(
    "Quantized", statistics="HeadStatistics*", key_scales="float*", kv_tiles="int"
)

# The outer axis of `k` and `v` is the batch.
QUANTIZE_PARAMS = abi.Struct(
    "QuantizeParams",
    QUANTIZED,
    k=params.PAGED_CACHE,
    v=params.PAGED_CACHE,
    kv_heads="int",
    keys="int",
    parts="PartStatistics*",
    int8_keys="u8*",
    values="u8*",
)

TILE_PARAMS = abi.Struct(
    "TileParams",
    params.PARAMS,
    v="const u16*",
    v_outer_stride="i64",
    v_token_stride="i64",
    v_head_stride="i64",
    v_outer_size="int",
    saved_states="float4*",  # of the staggered jobs
    counter_set="int",
    is_bypassed="int",  # see `leave_idle_launch`
    block_mask=BLOCK_MASK,
    q_map="TensorMap",
    out_map="TensorMap",
    **KV_SOURCES,
    quantized=QUANTIZED,
)

COMBINE_PARAMS = abi.Struct("CombineParams", params.PARAMS, is_bypassed="int")

_STRUCTS = BLOCK_MASK, QUANTIZED, QUANTIZE_PARAMS, TILE_PARAMS, COMBINE_PARAMS
HEADERS = params.HEADERS | {"generated/sm90_params.cuh": abi.header(*_STRUCTS)}
