"""The parameters that all attention kernels take. Strides are in elements."""

from accel_cuda.jit import abi

# What a spec fixes.
LAYER = abi.Struct(
    "Layer",
    kv_heads="int",
    window_left="int",  # a query at position p sees keys p - window_left to p + window_right
    window_right="int",
    chunk="int",
    scale="float",  # from the result of `score_mod` to a logit in base 2
    softcap_scale="float",  # from q . k to the argument of tanh
    bias_scale="float",  # from a bias on the logit to one on the result of `score_mod`
)

# What a dense shape fixes too. A plan has a batch of 1, and zeros for the rest.
DENSE_SHAPE = abi.Struct(
    "DenseShape", LAYER, batch="int", queries="int", keys="int", tile_tokens="int", num_splits="int"
)

# What a plan fixes too. A dense call has only the first three.
PROBLEM = abi.Struct(
    "Problem",
    DENSE_SHAPE,
    num_work_tiles="int",
    swizzle_heads="int",  # 0 if the work list's header gives these three
    staggered_jobs="int",
    work_list="const int*",  # its parts are counted in ints from its start
    work_list_ints="int",
    combines_at="int",
    sequences_at="int",
    query_rows_at="int",
    max_combines="int",
    max_sequences="int",
    list_is_published="int",  # it and the table may be read before the previous kernel has ended
    block_table="const int*",
    block_table_stride="int",
    prefetched_lines="int",  # of each row of a block table that lies outside the work list
)

# What a call may give, or its cache may have. A pointer is null if its tensor is absent.
OPTIONAL_INPUTS = abi.Struct(
    "OptionalInputs",
    mask="const u8*",  # [batch, keys] if dense, else a tree's [tokens, mask_width]
    mask_stride="i64",
    mask_width="int",
    alibi_slopes="const float*",
    key_scale="const float*",
    value_scale="const float*",
    key_scale_stride="int",  # 0 if the KV heads share one
    value_scale_stride="int",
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
    optional=OPTIONAL_INPUTS,
)

# The keys or the values of a cache, for `gather_rows`. Its strides are in bytes.
PAGED_CACHE = abi.Struct(
    "PagedCache",
    data="const char*",
    block_bytes="i64",
    token_bytes="i64",
    head_bytes="i64",
    blocks="int",
)

_STRUCTS = LAYER, DENSE_SHAPE, PROBLEM, OPTIONAL_INPUTS, PARAMS, PAGED_CACHE
HEADERS = {"generated/params.cuh": abi.header(*_STRUCTS)}
