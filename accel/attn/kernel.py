"""What a kernel family supplies. Inputs reach it checked, and with at least one query."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch

from accel.attn.cache import KVCache, store_rows
from accel.attn.step import Step
from accel.attn.tensors import Result


class DenseCall(Protocol):
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
        /,
    ) -> Result:
        """The mask has four axes. `out` is contiguous, and a kernel may return another tensor."""


class Launch(ABC):
    """A kernel family's half of a plan: the host work, done once, and the buffers it filled."""

    def __init__(self, step: Step) -> None:
        self.update(step)

    def update(self, step: Step) -> None:
        """Take a step's lengths. To support capture, keep every address that kernels read."""
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        """Store the new keys. There may be fewer rows than `step.num_kv_tokens`."""
        store_rows(cache, k, v, self.step.slots[: len(k)])

    @abstractmethod
    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        """`q` has `step.num_tokens` rows. If paged, `k` and `v` are the cache's two tensors."""
