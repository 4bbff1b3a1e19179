"""Backend names, as people type them."""

from collections.abc import Callable, Collection, Iterable

from accel.errors import InvalidInputError, UnsupportedError, did_you_mean


def resolve_name(
    text: object, offered: Collection[str], platform: str, elsewhere: Callable[[], Iterable[str]]
) -> str:
    """Case, surrounding spaces, `-` for `_` and a final `_ATTN` do not matter.

    `elsewhere` lists other platforms' backends, which are refused as unsupported and not as typos.
    """
    choices = f"the {platform} platform has {', '.join(offered)}"
    if not isinstance(text, str):
        raise InvalidInputError(f"a backend's name must be a string, got {text!r}; {choices}")
    own = {_stem(name): name for name in offered}
    if name := own.get(_stem(text)):
        return name
    names = {_stem(name): name for name in elsewhere()} | own
    if name := names.get(_stem(text)):
        raise UnsupportedError(f"{name} is not available here; {choices}")
    hint = did_you_mean(_stem(text), names)
    raise InvalidInputError(f"unknown attention backend {text!r}{hint}; {choices}")


def _stem(name: str) -> str:
    return name.strip().upper().replace("-", "_").removesuffix("_ATTN")
