"""CUDA's devices, learnt without starting CUDA wherever that is possible."""

import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cache

import torch

from accel import DeviceCapability
from accel_cuda.device import ask_driver, nvml
from accel_cuda.device.nvml import Card
from accel_cuda.device.visibility import DEVICE_ORDER, VISIBLE_DEVICES, visible_cards

DRIVER_SECONDS = 60


def count() -> int:
    cards = _known_cards()
    return torch.cuda.device_count() if cards is None else len(cards)


def card(index: int) -> Card:
    if (cards := _known_cards()) is not None:
        return cards[index]
    facts = torch.cuda.get_device_properties(index)
    capability = DeviceCapability(facts.major, facts.minor)
    return Card(f"GPU-{facts.uuid}", facts.name, capability, facts.total_memory)


def _known_cards() -> Sequence[Card] | None:
    """`None` if torch has to be asked."""
    if torch.cuda.is_initialized():  # CUDA has read the variables, and later edits mean nothing
        return None
    return _cards_under(os.environ.get(VISIBLE_DEVICES), os.environ.get(DEVICE_ORDER))


@cache
def _cards_under(visible: str | None, order: str | None) -> Sequence[Card] | None:
    cards = nvml.list_cards()
    if cards is None:
        return None
    chosen = visible_cards(cards, visible, order)
    if chosen is not None:
        return chosen
    parts = {part.uuid[4:]: part for card in cards for part in card.slices or (card,)}
    uuids = uuids_from_driver()
    if uuids is None or not parts.keys() >= set(uuids):
        return None
    return [parts[uuid] for uuid in uuids]


def uuids_from_driver() -> list[str] | None:
    command = [sys.executable, "-I", "-S", ask_driver.__file__]
    try:
        child = subprocess.run(command, capture_output=True, check=True, timeout=DRIVER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return child.stdout.decode().split()
