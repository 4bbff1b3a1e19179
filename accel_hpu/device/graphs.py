"""A function as one graph on the card, in place of a launch for each of its operators."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from accel.plugin import one_line
from accel_hpu.device.bridge import NAMESPACE

MAX_GRAPHS = 2**20  # the buckets bound them; past torch's default of 8, calls would run eagerly
logger = logging.getLogger("accel")
_thread = threading.local()


@contextmanager
def plain_mode() -> Iterator[None]:
    """`torch.compile` keys a graph by the grad mode, and by the mode that made each input."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Compiled:
    """Compiles for each shape in eager mode. Lazy mode joins operators into graphs by itself."""

    def __init__(self, function: Callable[..., Any], is_lazy: bool) -> None:
        self._function, self._is_compiled = function, not is_lazy

    def __call__(self, *arguments: Any) -> Any:
        if self._is_compiled:
            dynamo = import_module("torch._dynamo")
            # Made once for each thread, as torch never frees a patch that has been entered.
            if not hasattr(_thread, "limits"):
                _thread.limits = dynamo.config.patch(
                    recompile_limit=MAX_GRAPHS, accumulated_recompile_limit=MAX_GRAPHS
                )
            try:
                with _thread.limits:
                    return self._graph(*arguments)
            except (ImportError, dynamo.exc.TorchDynamoException) as error:
                self._is_compiled = False
                logger.warning(
                    "accel runs %s one operator at a time, as hpu_backend cannot compile it: %s",
                    self._function.__name__,
                    one_line(error)[:200],
                )
        return self._function(*arguments)

    @cached_property
    def _graph(self) -> Callable[..., Any]:
        backend = import_module(f"{NAMESPACE}.torch.dynamo.compile_backend.backends").hpu_backend
        return torch.compile(self._function, backend=backend, dynamic=False)
