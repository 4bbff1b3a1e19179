"""Backend names, as people type them."""

from collections.abc import Collection

from accel.errors import InvalidInputError, UnsupportedError, did_you_mean

# Reserved, so that another platform's backend is refused as unsupported and not as a typo.
KNOWN_NAMES = (
    "TORCH_SDPA",
    "CUDNN_ATTN",
    "FLASH_ATTN",
    "FLASH_ATTN_HUB",
    "FLASH_ATTN_3_HUB",
    "FLASHINFER_ATTN",
    "TRTLLM_ATTN",
    "SAGE_ATTN",
    "SAGE_ATTN_3",
    "TRITON_ATTN",
    "HOPPER_ATTN",
    "ASCEND_FIA",
    "ASCEND_ATB",
    "ASCEND_FUSION",
    "HPU_ATTN",
    "REFERENCE",
)


def resolve_name(text: object, offered: Collection[str], platform: str) -> str:
    """Case, surrounding spaces, `-` for `_` and a final `_ATTN` do not matter."""
    choices = f"the {platform} platform has {', '.join(offered)}"
    if not isinstance(text, str):
        raise InvalidInputError(f"a backend's name must be a string, got {text!r}; {choices}")
    names = {_stem(name): name for name in (*KNOWN_NAMES, *offered)}
    name = names.get(_stem(text))
    if name is None:
        hint = did_you_mean(_stem(text), names)
        raise InvalidInputError(f"unknown attention backend {text!r}{hint}; {choices}")
    if name not in offered:
        raise UnsupportedError(f"{name} is not available here; {choices}")
    return name


def _stem(name: str) -> str:
    return name.strip().upper().replace("-", "_").removesuffix("_ATTN")
