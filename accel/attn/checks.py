"""Checks of a call's tensors against its spec. All of them run before any kernel starts."""

from collections.abc import Hashable
from operator import attrgetter

import torch

from accel.attn.batch import MAX_TOKENS
from accel.attn.spec import DTYPES, AttentionSpec
from accel.attn.tensors import is_aligned, shares_memory, wants_grad
from accel.errors import InvalidInputError

_form = attrgetter("shape", "dtype", "device", "layout", "requires_grad")


def form_of(
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    out: torch.Tensor | None,
) -> Hashable:
    """All that the checks look at, so a call whose form has passed before need not repeat them."""
    try:
        return (
            _form(q),
            k is None or _form(k),
            v is None or _form(v),
            mask is None or (_form(mask), mask.stride()),
            sinks is None or _form(sinks),
            out is None or (_form(out), out.stride()),
            torch.is_grad_enabled(),
        )
    except (AttributeError, RuntimeError):  # no ordinary tensor, as the checks will say
        return None


def check_is_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidInputError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise InvalidInputError(f"{name} must be an ordinary tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise InvalidInputError(f"{name} is on {value.device}; move it to {device}")


def check_tensor(
    name: str,
    value: torch.Tensor,
    shape: tuple[int, ...],
    axes: str,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    check_is_tensor(name, value, device)
    if value.shape != shape:
        raise InvalidInputError(
            f"{name} is shaped {list(value.shape)}; expected [{axes}] = {list(shape)}"
        )
    if value.dtype is not dtype:
        raise InvalidInputError(f"{name} is {value.dtype}; expected {dtype}")


def check_axes(name: str, value: torch.Tensor, count: int, axes: str) -> None:
    check_is_tensor(name, value)
    if value.ndim != count:
        raise InvalidInputError(f"{name} is shaped {list(value.shape)}; expected [{axes}]")


QUERY_AXES = "batch, queries, heads, size"
KEY_AXES = "batch, keys, kv_heads, size"


def check_dense(
    spec: AttentionSpec, device: torch.device, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[int, int, int]:
    """Gives the batch size and the query and key lengths."""
    check_axes("q", q, 4, QUERY_AXES)
    check_axes("k", k, 4, KEY_AXES)
    batch, queries, _, _ = q.shape
    keys, dtype, kv_heads = k.shape[1], spec.dtype, spec.num_kv_heads
    check_tensor(
        "q", q, (batch, queries, spec.num_heads, spec.head_size), QUERY_AXES, dtype, device
    )
    check_tensor("k", k, (batch, keys, kv_heads, spec.head_size), KEY_AXES, dtype, device)
    check_tensor("v", v, (batch, keys, kv_heads, spec.value_head_size), KEY_AXES, dtype, device)
    if (tokens := max(batch * queries, keys)) > MAX_TOKENS:
        raise InvalidInputError(f"the call has {tokens} tokens, past the limit of {MAX_TOKENS}")
    return batch, queries, keys


def checked_mask(
    spec: AttentionSpec, device: torch.device, mask: torch.Tensor, full: tuple[int, int, int, int]
) -> torch.Tensor:
    """The mask with four axes."""
    if not spec.has_mask:
        raise InvalidInputError("a mask was given, but the spec does not declare has_mask=True")
    check_is_tensor("mask", mask, device)
    if mask.dtype is not torch.bool and mask.dtype not in DTYPES.values():
        raise InvalidInputError(
            f"mask is {mask.dtype}; give a boolean one (true attends), "
            "or a float one of 16 bits or more (added)"
        )
    sizes = (1,) * (4 - mask.ndim) + tuple(mask.shape)
    if len(sizes) != 4 or any(
        size not in (1, want) for size, want in zip(sizes, full, strict=True)
    ):
        raise InvalidInputError(
            f"mask is shaped {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {list(full)}"
        )
    return mask if mask.ndim == 4 else mask.view(sizes)


def check_sinks(spec: AttentionSpec, device: torch.device, sinks: torch.Tensor) -> None:
    if not spec.has_sinks:
        raise InvalidInputError("sinks were given, but the spec does not declare has_sinks=True")
    check_is_tensor("sinks", sinks, device)
    if sinks.dtype not in DTYPES.values():
        raise InvalidInputError(f"sinks is {sinks.dtype}; expected a float of 16 bits or more")
    check_tensor("sinks", sinks, (spec.num_heads,), "heads", sinks.dtype, device)


def check_gradients(
    spec: AttentionSpec, out: torch.Tensor | None, *inputs: torch.Tensor | None
) -> None:
    if not wants_grad(out, *inputs):
        return
    if not spec.requires_grad:
        raise InvalidInputError(
            "an input requires grad, but the spec does not declare requires_grad=True; "
            "declare it (dense layout only) or call under torch.no_grad()"
        )
    if out is not None:
        raise InvalidInputError("out= cannot carry gradients; leave it out")


def check_output(spec: AttentionSpec, out: torch.Tensor, q: torch.Tensor) -> None:
    shape = (*q.shape[:-1], spec.value_head_size)
    check_tensor("out", out, shape, "..., heads, value size", spec.dtype, q.device)
    check_writable("out", out)


def direct_output(out: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor | None:
    """`out` if a kernel may write straight to it, else `None`."""
    if out.is_contiguous() and is_aligned(out) and not shares_memory(out, *inputs):
        return out
    return None


def check_writable(name: str, tensor: torch.Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and not stride for size, stride in steps):
        raise InvalidInputError(f"{name} is an expanded view; give it memory of its own")
