"""The parameters that all attention kernels take. Strides are in elements."""

from accel_cuda.jit import abi

# What a dense shape or a plan fixes. It is packed once.
PROBLEM = abi.Struct(
    "Problem",
    kv_heads="int",
    batch="int",  # 1 unless dense
    window_left="int",  # a query at position p sees keys p - window_left to p + window_right
    window_right="int",
    scale="float",  # from the result of `score_mod` to a logit in base 2
    softcap_scale="float",  # from q . k to the argument of tanh
    num_work_tiles="int",
    swizzle_heads="int",  # 0 if the work list's header gives this and num_work_tiles
    # These are for dense calls.
    queries="int",
    keys="int",
    tile_tokens="int",
    num_splits="int",
    # These are for plans. The parts of the work list are counted in ints from its start.
    work_list="const int*",
    work_list_ints="int",
    combines_at="int",
    sequences_at="int",
    max_combines="int",
    max_sequences="int",
    block_table="const int*",
    block_table_stride="int",
    prefetched_lines="int",  # of each row of a block table that lies outside the work list
)

# What changes with each run.
PARAMS = abi.Struct(
    "Params",
    PROBLEM,
    q="const u16*",
    q_outer_stride="i64",
    q_token_stride="i64",
    q_head_stride="i64",
    out="u16*",
    lse="float*",  # or null
    partial_out="float*",  # [partials, heads, value_head_size]
    partial_stats="float2*",  # [partials, heads] of row_max and row_sum
    sinks="const void*",  # or null
    sinks_are_float32="int",
    num_tokens="int",  # the rows of q, unless dense
)

HEADERS = {"generated/params.cuh": abi.header(PROBLEM, PARAMS)}
