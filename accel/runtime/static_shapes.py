"""What a worker needs to know of a device that compiles each shape."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

import accel


class StaticShapes(ABC):
    """With one of these, a worker pads its inputs on the host, so the model sees only buckets."""

    @property
    @abstractmethod
    def max_prompts(self) -> int:
        """The most sequences in a prefill pass."""

    @abstractmethod
    def last_token_indices(self, plan: accel.Plan) -> torch.Tensor:
        """The row of each sequence's last token, padded to a length that the bucket fixes."""

    @abstractmethod
    def flush(self) -> None:
        """Ends the current graph, so that a lazy device does not join it to the next pass."""

    @abstractmethod
    def warm_up_plans(self) -> Iterator[Sequence[accel.Plan]]:
        """For paged layers: passes that reach every bucket, with one plan for each backend."""

    @abstractmethod
    def warm_up_lengths(self, max_len: int) -> Iterator[Sequence[int]]:
        """For packed layers: the sequences' lengths in passes that reach every bucket."""
