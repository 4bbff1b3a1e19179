"""Which of NVML's cards CUDA will show, and in what order."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `accel --help` imports this module, and must not import torch
    from accel_cuda.device.nvml import Card

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
DEVICE_ORDER = "CUDA_DEVICE_ORDER"


def visible_cards(
    cards: Sequence[Card], visible: str | None, order: str | None
) -> list[Card] | None:
    """By the values of the two variables. `None` means that only CUDA can tell."""
    entries = map(str, range(len(cards))) if visible is None else visible.split(",")
    # By default CUDA numbers the fastest first, by a rule that it does not publish.
    kinds = {(card.name, card.capability, card.total_memory) for card in cards}
    is_order_known = order == "PCI_BUS_ID" or len(kinds) == 1
    chosen: list[Card] = []
    is_sure = True
    for entry in (entry.strip() for entry in entries):
        if entry.startswith("MIG-GPU-"):  # an old form, which names a slice by its instances
            return None
        if number := re.match(r"\+?[0-9]{1,100}", entry):
            matches = list(cards[int(number[0]) :][:1])
        else:
            matches = _with_uuid(cards, entry)
        if len(matches) != 1:  # a bad entry ends the list
            break
        if matches[0] in chosen:  # and a repeated one voids it
            return []
        chosen += matches
        is_sure &= matches[0].slices is None and (is_order_known or not number)
    if len(chosen) > 1 and any(card.uuid.startswith("MIG-") for card in chosen):
        return None  # how many slices one process may have depends on the driver
    return chosen if is_sure else None


def _with_uuid(cards: Sequence[Card], start: str) -> list[Card]:
    if not start.startswith(("GPU-", "MIG-")):
        return []
    parts = (part for card in cards for part in (card, *(card.slices or ())))
    return [part for part in parts if part.uuid.lower().startswith(start.lower())]
