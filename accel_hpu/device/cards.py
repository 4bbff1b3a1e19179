"""The Gaudi cards, as the kernel's driver lists them. Nothing of the vendor's is imported."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accel import PlatformError

ROOT = Path("/")
PCI_VENDOR = "0x1da3"
NAMES = {"0x1000": "GAUDI", "0x1020": "GAUDI2", "0x1060": "GAUDI3"}  # by PCI device
VISIBLE_MODULES = "HABANA_VISIBLE_MODULES"
MAX_MODULES = 8


@dataclass(frozen=True)
class Card:
    """`module` is its slot in the server, which older drivers do not tell."""

    name: str
    pci_address: str
    module: int | None


def scan() -> list[Card]:
    """Laptop NPUs share the class, and a container lists the cards whose nodes it lacks."""
    cards = []
    for entry in sorted(ROOT.glob("sys/class/accel/accel[0-9]*")):
        device = entry / "device"
        if _text(device / "vendor") == PCI_VENDOR and (ROOT / "dev/accel" / entry.name).exists():
            module = _text(device / "module_id")
            name = NAMES.get(_text(device / "device")) or _text(device / "device_type").upper()
            cards.append(
                Card(
                    name=name or f"GAUDI (PCI device {_text(device / 'device')})",
                    pci_address=_text(device / "pci_addr") or device.resolve().name,
                    module=int(module) if module.isdecimal() else None,
                )
            )
    return sorted(cards, key=lambda card: card.module or 0)


def are_hidden() -> bool:
    return VISIBLE_MODULES in os.environ and not os.environ[VISIBLE_MODULES].strip()


def listed_modules() -> list[int] | None:
    """Read as strictly as the bridge will read it."""
    text = os.environ.get(VISIBLE_MODULES)
    if text is None:
        return None
    words = [word.strip() for word in text.split(",")]
    modules = [int(word) for word in words if re.fullmatch("[0-9]{1,9}", word)]
    if not len(words) == len(set(modules)) <= MAX_MODULES:
        raise PlatformError(
            f"{VISIBLE_MODULES} is {text!r}; it takes up to {MAX_MODULES} different module ids, "
            "such as 0,1"
        )
    return modules


def visible(cards: Sequence[Card]) -> list[Card]:
    """The cards in the order of their device indices."""
    modules = listed_modules()
    if modules is None:
        return list(cards)
    if all(card.module is None for card in cards) and len(modules) <= len(cards):
        # Which card is which is unknown, but one server's cards are alike.
        return [Card(cards[0].name, "", module) for module in modules]
    by_module = {card.module: card for card in cards}
    for module in modules:
        if module not in by_module:
            raise PlatformError(
                f"{VISIBLE_MODULES} names module {module}, but this machine has "
                + ", ".join(
                    "an unnumbered card" if c.module is None else str(c.module) for c in cards
                )
            )
    return [by_module[module] for module in modules]


def why_none() -> str:
    if are_hidden():
        return f"{VISIBLE_MODULES} is empty, which hides every card; unset it or list module ids"
    if any(_text(path) == PCI_VENDOR for path in ROOT.glob("sys/bus/pci/devices/*/vendor")):
        return (
            "a Gaudi card is on the PCI bus but not in /dev/accel; load the habanalabs driver, "
            "or give the container the card with HABANA_VISIBLE_DEVICES"
        )
    return f"no Gaudi card (PCI vendor {PCI_VENDOR}) was found"


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip().lower()
    except OSError:
        return ""
