"""The backends behind `accel.attention`: one for each spec that its arguments spell."""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import torch

from accel import settings
from accel.attn.backend import AttentionBackend, CheckedCall
from accel.attn.inputs import KEY_AXES, OPTIONAL_INPUTS, QUERY_AXES, AttentionInputs
from accel.attn.spec import AttentionSpec, AttentionType
from accel.errors import InvalidInputError
from accel.platform.detection import platform_of
from accel.utils import validate
from accel.utils.checks import check_axes, check_is_tensor
from accel.utils.tensors import wants_grad

REMEMBERED_CALLS = 1024


class DenseLayers:
    """The backends, and their checked calls, for one set of options."""

    def __init__(
        self,
        name_in_environment: str | None,  # only part of the key: the platform reads it itself
        causal: bool,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        return_lse: bool,
        name: str | None,
        chunk: int | None = None,
        sparse_block: int | None = None,
        latent: bool = False,
        value_head_size: int | None = None,
        matmul_dtype: torch.dtype | None = None,
    ) -> None:
        is_causal = validate.flag("causal", causal)
        if chunk is not None and not is_causal:
            raise InvalidInputError(f"chunk={chunk} needs causal=True")
        self._is_latent = validate.flag("latent", latent) or value_head_size is not None
        self._value_size = value_head_size
        self._spec = partial(
            AttentionSpec,
            attn_type=AttentionType.DECODER if is_causal else AttentionType.ENCODER,
            layout="dense",
            scale=scale,
            window=window,
            softcap=softcap,
            return_lse=return_lse,
            chunk=chunk,
            sparse_block=sparse_block,
            latent=self._is_latent,
            matmul_dtype=matmul_dtype,
        )
        self._name = name
        self._backends: dict[Hashable, AttentionBackend] = {}
        self._calls: dict[Hashable, CheckedCall] = {}

    def run(self, inputs: AttentionInputs) -> Any:
        signature = inputs.signature()
        call = self._calls.get(signature)
        if call is None:
            call = self.backend_for(inputs)._checked_call(inputs)
            if len(self._calls) >= REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[signature] = call
        return call(inputs)

    def backend_for(self, inputs: AttentionInputs) -> AttentionBackend:
        q, k, optional = inputs.q, inputs.k, inputs.optional()
        v = k if self._is_latent else inputs.v
        try:
            (_, _, heads, size), (_, _, kv_heads, value_size) = q.shape, v.shape
            needs_grad = wants_grad(q, k, v, *optional)
            given = tuple(tensor is not None for tensor in optional)
            key = q.device, q.dtype, heads, kv_heads, size, value_size, given
            return self._backends[key, needs_grad]
        except (AttributeError, KeyError, RuntimeError, ValueError):
            pass  # the first call of its kind, or a malformed one
        check_axes("q", q, 4, QUERY_AXES)
        check_axes("k", k, 4, KEY_AXES)
        if v is None:
            raise InvalidInputError("v must be a tensor, or None together with latent=True")
        check_axes("v", v, 4, KEY_AXES)
        for name, tensor in zip(OPTIONAL_INPUTS, optional, strict=True):
            if tensor is not None:
                check_is_tensor(name, tensor)
        spec = self._spec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            value_head_size=self._value_size if self._is_latent else value_size,
            dtype=q.dtype,
            has_mask=inputs.mask is not None,
            has_sinks=inputs.sinks is not None,
            has_key_indices=inputs.key_indices is not None,
            has_alibi=inputs.alibi_slopes is not None,
            requires_grad=needs_grad,
        )
        backend = platform_of(q.device).get_attn_backend(spec, self._name, q.device)
        self._backends[key, needs_grad] = backend
        return backend


# Typed, because True, 1 and 1.0 are equal keys but not equally valid.
_layers = lru_cache(256, typed=True)(DenseLayers)


def layers_for(*options: Any) -> DenseLayers:
    """The options are those of `DenseLayers`, from `causal` on."""
    try:
        return _layers(settings.read(settings.ATTENTION_BACKEND), *options)
    except TypeError as error:
        raise InvalidInputError(
            f"causal, scale, window and the other options take single values ({error})"
        ) from error
