"""A small runtime on accel: workers that drive unmodified transformers models, and pipelines."""

from accel.errors import UnsupportedError

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise UnsupportedError(
        f"the workers need transformers ({error}); install accel's `transformers` extra"
    ) from error

from accel.runtime.ar_worker import ARWorker
from accel.runtime.generation_worker import GenerationWorker
from accel.runtime.graphs import GraphedARWorker
from accel.runtime.pipeline import Pipeline, Result
from accel.runtime.request import Request
from accel.runtime.static_shapes import StaticShapes

__all__ = [
    "ARWorker",
    "GenerationWorker",
    "GraphedARWorker",
    "Pipeline",
    "Request",
    "Result",
    "StaticShapes",
]
