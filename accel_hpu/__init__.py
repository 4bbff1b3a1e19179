"""Intel Gaudi. Every process that looks for a platform imports this module, so it stays light."""

PLATFORM_CLASS = "accel_hpu.platform.HpuPlatform"
BACKEND_NAMES = ("HPU_ATTN",)
VARIABLES = (
    "ACCEL_MERGED_PREFILL",
    *(f"ACCEL_HPU_MAX_{name}" for name in ("PROMPTS", "TOKENS", "MODEL_LEN", "SEQUENCES")),
)
COMMANDS = {"buckets": "accel_hpu.cli"}
HAS_STAND_IN = True
VISIBLE_DEVICES = "HABANA_VISIBLE_MODULES"


def detect() -> str | None:
    from accel.plugin import settings
    from accel_hpu.device import bridge, cards

    if cards.are_hidden():
        return None
    if settings.simulated()[0] == "hpu":
        return "accel_hpu.standin.StandInPlatform"
    # Asked for by name, a bridge that is there gets the chance to say what is wrong with it.
    is_named = (settings.read(settings.PLATFORM) or "").lower() == "hpu"
    return PLATFORM_CLASS if cards.scan() or (is_named and bridge.is_installed()) else None


def why_hidden() -> str:
    from accel.plugin import settings
    from accel_hpu.device import cards

    is_hidden = cards.are_hidden() and (settings.simulated()[0] == "hpu" or cards.scan())
    return cards.why_none() if is_hidden else ""


def why_absent() -> str:
    from accel_hpu.device import bridge, cards

    return "; ".join(filter(None, (cards.why_none(), bridge.installation_fault())))
