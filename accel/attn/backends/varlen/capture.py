"""Refusing what a graph would record wrongly."""

from collections.abc import Callable

import torch

from accel.attn.cache import KVCache
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.errors import UnsupportedError
from accel.utils.tensors import Result


class Uncapturable(AttentionImpl):
    """Takes updates, but at new addresses: a replay would keep the lengths that it recorded."""

    def __init__(self, impl: AttentionImpl, is_capturing: Callable[[], bool], refusal: str) -> None:
        self._impl, self._is_capturing, self._refusal = impl, is_capturing, refusal
        self.metadata, self.needs_padded_rows = impl.metadata, impl.needs_padded_rows

    def update(self, metadata: AttentionMetadata) -> None:
        self._impl.update(metadata)
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._refuse_capture()
        self._impl.store(k, v, cache)

    def forward(self, inputs: AttentionInputs) -> Result:
        self._refuse_capture()
        return self._impl.forward(inputs)

    def _refuse_capture(self) -> None:
        if self._is_capturing():
            raise UnsupportedError(self._refusal)
