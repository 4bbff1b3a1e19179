"""What the author of a kernel writes."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from accel.attn.batch import Batch
from accel.attn.cache import KVCache
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.utils.tensors import Result

# Gives the output and, if the spec has `return_lse`, the log-sum-exp.
DenseKernel = Callable[[AttentionInputs], Result]


class AttentionImpl(ABC):
    """A backend's half of a plan: one step's host work, done once, and the buffers it filled."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.update(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        """Take a step's lengths. To support capture, keep every address that kernels read."""
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        """Have the cache store the new rows, which may be fewer than `num_kv_tokens`.

        `v` is `None` if latent.
        """
        cache.store(k, v, self.metadata.slot_mapping)

    @abstractmethod
    def forward(self, inputs: AttentionInputs) -> Result:
        """`inputs.q` has `num_tokens` rows. Those that no sequence owns must give zeros."""


class DeviceImpl(ABC):
    """A backend's half of a plan on the device."""

    metadata: DeviceMetadata

    @abstractmethod
    def refresh(self, batch: Batch | None) -> None:
        """Take the step in the metadata's tensors. `batch` is the same step, if the host knows.

        Spans have no tensor, so they come from `batch` alone.
        """

    @abstractmethod
    def forward(self, inputs: AttentionInputs) -> Result:
        """`inputs.q` has up to `num_tokens` rows. Those that no sequence owns must give zeros."""
