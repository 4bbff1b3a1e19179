"""The ATB attention operators. Each reads its mask's values in its own way."""

import math
from collections.abc import Callable
from functools import partial, wraps
from itertools import accumulate
from typing import Any

import torch

from accel_npu.standin import arithmetic, device
from accel_npu.standin.operator import require, require_contiguous

Tensor = torch.Tensor
Read = Callable[[Tensor, int], Tensor]  # the keys or the values, and a sequence -> its rows


def needs_nnal(kernel: Callable[..., None]) -> Callable[..., None]:
    @wraps(kernel)
    def load_and_call(*args: Any, **kwargs: Any) -> None:
        if not device.current().has_nnal:
            raise OSError("libatb.so: cannot open shared object file")
        kernel(*args, **kwargs)

    return load_and_call


@needs_nnal
def _npu_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    _check(query, key, value, mask, num_heads, num_kv_heads, out, key_axes=3)
    rows = _rows(seq_len, len(query))
    longest = int(seq_len.max())
    require(len(key) == len(query), "there must be a key per query")
    require(mask.shape == (longest, longest), "the mask must be as wide as the longest sequence")
    added = _added(mask, bfloat16_hides_with=1)
    biases = [lambda i, n=own.stop - own.start: added[i, :n] for own in rows]
    _attend(query, key, value, rows, lambda store, i: store[rows[i]], biases, scale_value, out)


@needs_nnal
def _npu_flash_attention_qlens(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    context_lens: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    _check(query, key_cache, value_cache, mask, num_heads, num_kv_heads, out)
    rows = _rows(seq_len, len(query))
    read = _reader(key_cache, block_table, context_lens, len(rows))
    require(mask.shape == (128, 128), f"the mask must be (128, 128), got {tuple(mask.shape)}")
    prefixes = (context_lens - seq_len).tolist()
    require(
        key_cache.shape[1] == 128 and all(n >= 0 and n % 128 == 0 for n in prefixes),
        "the vendor tests only cached prefixes in whole blocks of 128",
    )
    added = _added(mask, bfloat16_hides_with=1)
    pairs = zip(prefixes, context_lens.tolist(), strict=True)
    biases = [partial(arithmetic.slide, added, prefix, keys) for prefix, keys in pairs]
    _attend(query, key_cache, value_cache, rows, read, biases, scale_value, out)


@needs_nnal
def _npu_paged_attention_splitfuse(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: Tensor,
) -> None:
    _check(query, key_cache, value_cache, mask, num_heads, num_kv_heads, out)
    rows = _rows(seq_len, len(query))
    read = _reader(key_cache, block_table, context_lens, len(rows))
    require(mask.shape == (len(query), context_lens.max()), "the mask must be (T, longest context)")
    require((context_lens >= seq_len).all(), "context_lens counts the new tokens too")
    added = _added(mask, bfloat16_hides_with=-10000)
    pairs = zip(rows, context_lens.tolist(), strict=True)
    biases = [lambda i, own=own, keys=keys: added[own][i, :keys] for own, keys in pairs]
    _attend(query, key_cache, value_cache, rows, read, biases, scale_value, out)


@needs_nnal
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    _check(query, key_cache, value_cache, None, num_heads, num_kv_heads, out)
    rows = [slice(i, i + 1) for i in range(len(query))]
    read = _reader(key_cache, block_table, context_lens, len(rows))
    _attend(query, key_cache, value_cache, rows, read, [None] * len(rows), scale_value, out)


@needs_nnal
def _npu_paged_attention_mla(
    query: Tensor,
    key_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    mla_vheadsize: int,
    out: Tensor,
) -> None:
    _check(query, key_cache, key_cache, None, num_heads, num_kv_heads, query)
    sizes = num_kv_heads, query.shape[-1], mla_vheadsize
    require(sizes == (1, 576, 512), "the vendor tests only one KV head of 576, with values of 512")
    require(out.shape == (*query.shape[:2], mla_vheadsize), "out must be (T, N, mla_vheadsize)")
    require(out.dtype is query.dtype and out.is_contiguous(), "out must be like the query")
    rows = [slice(i, i + 1) for i in range(len(query))]
    read, values = _reader(key_cache, block_table, context_lens, len(rows)), key_cache[..., :512]
    _attend(query, key_cache, values, rows, read, [None] * len(rows), scale_value, out)


KERNELS = (
    _npu_flash_attention,
    _npu_flash_attention_qlens,
    _npu_paged_attention_splitfuse,
    _npu_paged_attention,
    _npu_paged_attention_mla,
)


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    heads: int,
    kv_heads: int,
    out: Tensor,
    key_axes: int = 4,
) -> None:
    require(query.dtype in arithmetic.HALF, f"the query must be half precision, not {query.dtype}")
    same = (x is None or x.dtype is query.dtype for x in (key, value, mask, out))
    require(all(same), "keys, values, mask and out need the query's dtype")
    require(query.ndim == 3 and out.shape == query.shape, "query and out must be (T, N, D)")
    require(key.ndim == key_axes and key.shape == value.shape, f"keys must be {key_axes}-D")
    require(key.shape[-2:] == (kv_heads, query.shape[-1]), "keys must end in (Nkv, D)")
    require_contiguous(query=query, key=key, value=value, mask=mask, out=out)
    arithmetic.check_heads(query, heads, kv_heads)


def _lengths(name: str, lengths: Tensor) -> list[int]:
    is_vector = isinstance(lengths, Tensor) and lengths.ndim == 1
    require(is_vector and lengths.dtype is torch.int32, f"{name} must be a 1-D int32 tensor")
    require(len(lengths) and lengths.min() > 0, f"{name} must be positive")
    return list(lengths.tolist())


def _rows(seq_len: Tensor, total: int) -> list[slice]:
    ends = list(accumulate(_lengths("seq_len", seq_len)))
    return arithmetic.spans("the sum of seq_len", ends, total)


def _reader(cache: Tensor, table: Tensor, context_lens: Tensor, count: int) -> Read:
    lengths = _lengths("context_lens", context_lens)
    require(len(lengths) == count, "each sequence needs a context length")
    arithmetic.check_table(table, lengths, cache.shape[1])
    return lambda store, i: arithmetic.read_blocks(store, table[i], lengths[i])


def _added(mask: Tensor, bfloat16_hides_with: int) -> Tensor:
    hides_with = -math.inf if mask.dtype is torch.float16 else bfloat16_hides_with
    hidden = mask == torch.tensor(hides_with, dtype=mask.dtype)
    require((hidden | (mask == 0)).all(), f"a {mask.dtype} mask holds 0 and {hides_with}")
    return arithmetic.hiding(hidden) if hides_with == 1 else mask.float()


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: list[slice],
    read: Read,
    biases: list[Any],
    scale: float,
    out: Tensor,
) -> None:
    with torch.inference_mode():
        for i, (own, bias) in enumerate(zip(rows, biases, strict=True)):
            out[own] = arithmetic.attend(query[own], read(key, i), read(value, i), scale, bias)[0]
