"""Numbers in tensors, by which a compiled graph finds a plan or a backend."""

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
_backends: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def plan_handle(plan: object) -> torch.Tensor:
    """A server makes a plan at every step, and a tensor is slow to make, so handles are reused."""
    try:
        number, tensor = _free.pop()
    except IndexError:
        number, tensor = _new_handle()
    claim = _claims[number] = _Claim(plan, _release)
    claim.handle = number, tensor
    return tensor


def plan_of(handle: torch.Tensor) -> Any:
    return _claims[int(handle)]()


def backend_handle(backend: object) -> torch.Tensor:
    """It is never reused, and keeps the backend alive, as a backward pass may need it later."""
    number, tensor = _new_handle()
    _backends[number] = vars(tensor)["backend"] = backend
    return tensor


def backend_of(handle: torch.Tensor) -> Any:
    return _backends[int(handle)]


def _new_handle() -> tuple[int, torch.Tensor]:
    number = next(_numbers)
    with torch.inference_mode(False):  # or a graph would be compiled again for the other kind
        return number, torch.from_numpy(np.array(number))


def _release(claim: _Claim) -> None:
    _free.append(claim.handle)
