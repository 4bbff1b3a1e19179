"""accel as SGLang's attention backend `accel`. See docs/sglang.md.

SGLang imports this module in each of its processes, so the rest loads only once it is chosen.
"""

from typing import Any

from accel.integrations.engines import Engine

__all__ = ["register"]

NAME = "accel"
ENGINE = Engine(title="SGLang", package="sglang", oldest="1.0", newest="1.0")


def register() -> None:
    """The entry point. It offers the backend, which runs only with `--attention-backend accel`."""
    try:
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.server_args import ATTENTION_BACKEND_CHOICES, add_attention_backend_choices
    except ImportError as error:
        ENGINE.warn_not_offered(error)
        return
    if NAME not in ATTENTION_BACKEND_CHOICES:
        add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create)


def _create(runner: Any) -> Any:
    return ENGINE.load(f"{__name__}.backend").AccelAttnBackend(runner)
