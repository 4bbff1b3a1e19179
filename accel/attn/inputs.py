"""The tensors of one call, and their checks. All checks run before any kernel starts."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch

from accel.attn.batch import MAX_TOKENS
from accel.attn.cache import KVCache
from accel.attn.spec import DTYPES, AttentionSpec
from accel.errors import InvalidInputError
from accel.utils.checks import check_axes, check_is_tensor, check_tensor, check_writable
from accel.utils.tensors import Rows, is_aligned, pad_rows, shares_memory, wants_grad

QUERY_AXES = "batch, queries, heads, size"
KEY_AXES = "batch, keys, kv_heads, size"
_describe = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")


@dataclass(slots=True)
class AttentionInputs:
    """What a kernel is given. It is checked, and has at least one query and one key.

    Attributes:
        k, v: what is attended over. If paged, the cache's two stores, with the new rows in them.
        mask: has four axes if dense.
        out: contiguous, and apart from the others. A kernel may ignore it and return its own.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    out: torch.Tensor | None = None
    cache: KVCache | None = None

    def rows(self, rows: Rows) -> "AttentionInputs":
        """For just these query rows of a packed or paged call."""
        return replace(self, q=self.q[rows], out=None)

    def padded(self, rows: int) -> "AttentionInputs":
        """With query rows added, up to this many."""
        return replace(self, q=pad_rows(self.q, rows), out=None)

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
    check_tensor("v", inputs.v, (*key_rows, spec.value_head_size), KEY_AXES, dtype, device)
    if (tokens := max(batch * queries, keys)) > MAX_TOKENS:
        raise InvalidInputError(f"the call has {tokens} tokens, past the limit of {MAX_TOKENS}")
    if inputs.mask is not None:
        _check_dense_mask(spec, device, inputs.mask, (batch, spec.num_heads, queries, keys))
    check_optional(spec, device, inputs)


def check_optional(spec: AttentionSpec, device: torch.device, inputs: AttentionInputs) -> None:
    """The arguments that mean the same in every layout. `q` has been checked."""
    if (sinks := inputs.sinks) is not None:
        _check_declared(spec, "has_sinks", "sinks were")
        check_is_tensor("sinks", sinks, device)
        if sinks.dtype not in DTYPES.values():
            raise InvalidInputError(f"sinks is {sinks.dtype}; expected a float of 16 bits or more")
        check_tensor("sinks", sinks, (spec.num_heads,), "heads", sinks.dtype, device)
    if (out := inputs.out) is not None:
        shape = (*inputs.q.shape[:-1], spec.value_head_size)
        check_tensor("out", out, shape, "..., heads, value size", spec.dtype, device)
        check_writable("out", out)
    check_gradients(spec, out, inputs.q, inputs.k, inputs.v, inputs.mask, sinks)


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


def _check_declared(spec: AttentionSpec, field: str, subject: str) -> None:
    if not getattr(spec, field):
        raise InvalidInputError(f"{subject} given, but the spec does not declare {field}=True")


def _check_dense_mask(
    spec: AttentionSpec, device: torch.device, mask: torch.Tensor, full: tuple[int, ...]
) -> None:
    _check_declared(spec, "has_mask", "a mask was")
    check_is_tensor("mask", mask, device)
    if mask.dtype is not torch.bool and mask.dtype not in DTYPES.values():
        raise InvalidInputError(
            f"mask is {mask.dtype}; give a boolean one (true attends), "
            "or a float one of 16 bits or more (added)"
        )
    pairs = zip(reversed(mask.shape), reversed(full), strict=False)
    if mask.ndim > len(full) or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidInputError(
            f"mask is shaped {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {list(full)}"
        )
