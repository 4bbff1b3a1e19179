"""What the peers' calls share."""

from collections.abc import Iterable
from typing import Any

import torch

from accel.plugin import Problem


def int32(values: Iterable[int], device: Any = "cpu") -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def starts(problem: Problem) -> list[torch.Tensor]:
    """Of the queries and of the keys, on the device."""
    return [int32(rows, problem.device) for rows in (problem.cu_seqlens_q, problem.key_starts)]


def used_keys(problem: Problem) -> torch.Tensor:
    return int32(problem.workload.valid_keys or problem.workload.kv_lens, problem.device)


def fits_flash(problem: Problem) -> bool:
    """No window looks ahead, and a count of keys can stand for the padding mask."""
    spec = problem.spec
    return problem.mask is None if spec.is_causal else spec.window is None
