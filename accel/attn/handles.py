"""Numbers in tensors, by which a compiled graph finds a plan.

A server makes a plan at every step, and a new tensor is slow to make. So a plan takes the handle
of one that is gone.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch


class _Claim(weakref.ref[Any]):
    __slots__ = ("handle",)
    handle: tuple[int, torch.Tensor]


_numbers = itertools.count()
_claims: dict[int, _Claim] = {}
_free: list[tuple[int, torch.Tensor]] = []


def handle_for(owner: object) -> torch.Tensor:
    try:
        number, tensor = _free.pop()
    except IndexError:
        number = next(_numbers)
        with torch.inference_mode(False):  # or a graph would be compiled again for the other kind
            tensor = torch.from_numpy(np.array(number))
    claim = _claims[number] = _Claim(owner, _release)
    claim.handle = number, tensor
    return tensor


def owner_of(handle: torch.Tensor) -> Any:
    return _claims[int(handle)]()


def _release(claim: _Claim) -> None:
    _free.append(claim.handle)
