"""The tensors of one call, and their checks. All checks run before any kernel starts."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from accel.attn.batch import MAX_TOKENS
from accel.attn.cache import KVCache
from accel.attn.spec import DTYPES, AttentionSpec, Layout
from accel.errors import InvalidInputError
from accel.utils.checks import check_axes, check_is_tensor, check_tensor, check_writable
from accel.utils.index import cdiv
from accel.utils.tensors import Rows, is_aligned, pad_rows, shares_memory, wants_grad

QUERY_AXES = "batch, queries, heads, size"
KEY_AXES = "batch, keys, kv_heads, size"
_describe = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")


@dataclass(slots=True)
class AttentionInputs:
    """What a kernel is given. It is checked, and has at least one query and one key.

    Attributes:
        k, v: what is attended over. If paged, the cache's two stores, with the new rows in them;
            a quantised cache's scales are in `cache`. If latent, `v` is a view of `k`.
        mask: has four axes if dense. Else it is a tree's, `[rows of q, width]`.
        key_indices: int32, with a row for each query. Its values may be anything.
        block_mask: boolean, with four axes.
        out: contiguous, and apart from the others. A kernel may ignore it and return its own.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    out: torch.Tensor | None = None
    cache: KVCache | None = None
    key_indices: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None
    block_mask: torch.Tensor | None = None

    def optional(self) -> list[torch.Tensor | None]:
        """In the order of `OPTIONAL_INPUTS`."""
        return [getattr(self, name) for name in OPTIONAL_INPUTS]

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "AttentionInputs":
        """With a change to each tensor of a packed or paged call that has a row for each query."""
        changed: dict[str, Any] = {
            name: change(tensor)
            for name in _PER_QUERY
            if (tensor := getattr(self, name)) is not None
        }
        return replace(self, **changed, out=None)

    def rows(self, rows: Rows) -> "AttentionInputs":
        """For just these query rows of a packed or paged call."""
        return self.map_rows(lambda tensor: tensor[rows])

    def padded(self, rows: int) -> "AttentionInputs":
        """With query rows added, up to this many."""
        return self.map_rows(lambda tensor: pad_rows(tensor, rows))

    def signature(self) -> Hashable:
        """All that the checks look at, so that a call like an earlier one need not repeat them."""
        k, v, mask, sinks, out, cache = self.k, self.v, self.mask, self.sinks, self.out, self.cache
        try:
            return (
                _describe(self.q),
                k is None or _describe(k),
                v is None or _describe(v),
                mask is None or (_describe(mask), mask.stride()),
                sinks is None or _describe(sinks),
                out is None or (_describe(out), out.stride()),
                cache is None or cache._signature,
                self.key_indices is None or _describe(self.key_indices),
                self.alibi_slopes is None or _describe(self.alibi_slopes),
                self.block_mask is None or _describe(self.block_mask),
                torch.is_grad_enabled(),
            )
        except (AttributeError, RuntimeError):  # no ordinary tensor, as the checks will say
            return object()


def direct_output(inputs: AttentionInputs, out: torch.Tensor) -> torch.Tensor | None:
    """`out` if a kernel may write straight to it, else `None`."""
    is_plain = out.is_contiguous() and is_aligned(out)
    if is_plain and not shares_memory(out, inputs.q, inputs.k, inputs.v, inputs.mask):
        return out
    return None


def check_dense(spec: AttentionSpec, device: torch.device, inputs: AttentionInputs) -> None:
    q, k, dtype = inputs.q, inputs.k, spec.dtype
    check_axes("q", q, 4, QUERY_AXES)
    check_axes("k", k, 4, KEY_AXES)
    (batch, queries, _, _), keys = q.shape, k.shape[1]
    query_rows, key_rows = (batch, queries, spec.num_heads), (batch, keys, spec.num_kv_heads)
    check_tensor("q", q, (*query_rows, spec.head_size), QUERY_AXES, dtype, device)
    check_tensor("k", k, (*key_rows, spec.head_size), KEY_AXES, dtype, device)
    if spec.latent:
        check_no_value(inputs.v)
    else:
        check_tensor("v", inputs.v, (*key_rows, spec.value_head_size), KEY_AXES, dtype, device)
    if (tokens := max(batch * queries, keys)) > MAX_TOKENS:
        raise InvalidInputError(f"the call has {tokens} tokens, past the limit of {MAX_TOKENS}")
    check_optional(spec, device, inputs)


def check_no_value(v: object) -> None:
    if v is not None:
        raise InvalidInputError("v was given, but a latent key holds its own value; pass v=None")


def check_tree_width(mask: torch.Tensor | None, max_query_len: int) -> None:
    if mask is not None and mask.shape[1] < max_query_len:
        raise InvalidInputError(
            f"mask has {mask.shape[1]} columns, but a sequence has up to {max_query_len} queries; "
            "it needs a column for each"
        )


def check_optional(spec: AttentionSpec, device: torch.device, inputs: AttentionInputs) -> None:
    """All but `q`, `k`, `v` and the cache. `q` has been checked, and a dense `k`."""
    for name, optional in OPTIONAL_INPUTS.items():
        if (tensor := getattr(inputs, name)) is not None:
            if not getattr(spec, optional.declaration.partition("=")[0]):
                raise InvalidInputError(
                    f"{name} was given, but the spec does not declare {optional.declaration}"
                )
            check_is_tensor(name, tensor, device)
            optional.check(spec, tensor, inputs)
    if (out := inputs.out) is not None:
        shape = (*inputs.q.shape[:-1], spec.value_head_size)
        check_tensor("out", out, shape, "..., heads, value size", spec.dtype, device)
        check_writable("out", out)
    check_gradients(spec, out, inputs.q, inputs.k, inputs.v, *inputs.optional())


def check_gradients(spec: AttentionSpec, out: torch.Tensor | None, *tensors: Any) -> None:
    if not wants_grad(out, *tensors):
        return
    if not spec.requires_grad:
        raise InvalidInputError(
            "an input requires grad, but the spec does not declare requires_grad=True; "
            "declare it (dense layout only) or call under torch.no_grad()"
        )
    if out is not None:
        raise InvalidInputError("out= cannot carry gradients; leave it out")


def _check_mask(spec: AttentionSpec, mask: torch.Tensor, inputs: AttentionInputs) -> None:
    if spec.layout is not Layout.DENSE:
        _check_row_per_query("mask", mask, inputs.q, "tokens, width", torch.bool)
        return
    if mask.dtype is not torch.bool and mask.dtype not in DTYPES.values():
        raise InvalidInputError(
            f"mask is {mask.dtype}; give a boolean one (true attends), "
            "or a float one of 16 bits or more (added)"
        )
    _check_broadcast("mask", mask, inputs, 1, "queries, keys")


def _check_sinks(spec: AttentionSpec, sinks: torch.Tensor, inputs: AttentionInputs) -> None:
    if sinks.dtype not in DTYPES.values():
        raise InvalidInputError(f"sinks is {sinks.dtype}; expected a float of 16 bits or more")
    check_tensor("sinks", sinks, (spec.num_heads,), "heads", sinks.dtype, sinks.device)


def _check_key_indices(spec: AttentionSpec, indices: torch.Tensor, inputs: AttentionInputs) -> None:
    axes = "batch, queries, k" if spec.layout is Layout.DENSE else "tokens, k"
    _check_row_per_query("key_indices", indices, inputs.q, axes, torch.int32)


def _check_slopes(spec: AttentionSpec, slopes: torch.Tensor, inputs: AttentionInputs) -> None:
    check_tensor("alibi_slopes", slopes, (spec.num_heads,), "heads", torch.float32, slopes.device)


def _check_block_mask(spec: AttentionSpec, mask: torch.Tensor, inputs: AttentionInputs) -> None:
    if mask.dtype is not torch.bool:
        raise InvalidInputError(f"block_mask is {mask.dtype}; expected {torch.bool}")
    _check_broadcast("block_mask", mask, inputs, spec.sparse_block or 1, "query blocks, key blocks")


def _check_row_per_query(
    name: str, tensor: torch.Tensor, q: torch.Tensor, axes: str, dtype: torch.dtype
) -> None:
    check_axes(name, tensor, q.ndim - 1, axes)
    check_tensor(name, tensor, (*q.shape[:-2], tensor.shape[-1]), axes, dtype, q.device)


def _check_broadcast(
    name: str, mask: torch.Tensor, inputs: AttentionInputs, block: int, last_axes: str
) -> None:
    (batch, queries, heads, _), keys = inputs.q.shape, inputs.k.shape[1]
    full = [batch, heads, cdiv(queries, block), cdiv(keys, block)]
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > len(full) or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidInputError(
            f"{name} is shaped {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, {last_axes}] = {full}"
        )


class OptionalInput(NamedTuple):
    declaration: str  # in the spec
    check: Callable[[AttentionSpec, torch.Tensor, AttentionInputs], None]
    is_per_query: bool = False  # in a packed or paged call


# Each is a keyword of `run` and a field of `AttentionInputs`, and has a line in its `signature`.
OPTIONAL_INPUTS = {
    "mask": OptionalInput("has_mask=True", _check_mask, is_per_query=True),
    "sinks": OptionalInput("has_sinks=True", _check_sinks),
    "key_indices": OptionalInput("has_key_indices=True", _check_key_indices, is_per_query=True),
    "alibi_slopes": OptionalInput("has_alibi=True", _check_slopes),
    "block_mask": OptionalInput("sparse_block=64 or 128", _check_block_mask),
}
_PER_QUERY = ("q", *(name for name, each in OPTIONAL_INPUTS.items() if each.is_per_query))
