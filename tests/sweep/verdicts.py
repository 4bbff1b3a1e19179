"""What the sweep says of one architecture, and how it watches a model to know."""

import enum
import logging
import resource
from collections.abc import Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import psutil
import torch
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

import accel
from accel.errors import one_line

MAX_PARAMETERS = 20_000_000
MAX_BYTES = 2 << 30  # of new memory for one architecture
TOLERANCE = 1e-4  # of an output's largest value


class Verdict(enum.StrEnum):
    EQUAL = "equal"
    PARTLY = "equal with layers named as off accel"
    REFUSED = "refused"
    FAULT = "at fault"
    NO_ATTENTION = "without softmax attention"
    NOT_BUILT = "not built"


class NotBuilt(Exception):
    """No tiny form of the architecture runs, even without accel."""


def judge(check, name):
    """`check(name)` gives the layers on accel and those off it, or raises."""
    told = BufferingHandler(10_000)
    logging.getLogger("accel").addHandler(told)
    try:
        with limited_memory(), torch.no_grad():
            on_accel, off_accel = check(name)
    except NotBuilt as error:
        return Verdict.NOT_BUILT, str(error)[:150]
    except accel.UnsupportedError as error:
        return Verdict.REFUSED, str(error)
    except Exception as error:
        return Verdict.FAULT, one_line(error)
    finally:
        logging.getLogger("accel").removeHandler(told)
    words = " ".join(each.getMessage() for each in told.buffer)
    if untold := sorted(kind for kind in off_accel if f" {kind}" not in words):
        return Verdict.FAULT, f"silently off accel: {', '.join(untold)}"
    if off_accel:
        return Verdict.PARTLY, ", ".join(sorted(off_accel))
    return Verdict.EQUAL if on_accel else Verdict.NO_ATTENTION, ""


@contextmanager
def limited_memory():
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + MAX_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def built(make):
    """The same model each time, with weights large enough that a key seen wrongly shows."""
    torch.manual_seed(0)
    model = make().eval()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.numel():
            weight.normal_(std=weight[0].numel() ** -0.5)
    return model


def check_size(make):
    with torch.device("meta"):
        count = sum(weight.numel() for weight in make().parameters())
    if count > MAX_PARAMETERS:
        raise NotBuilt(f"{count} parameters")


def outputs(run, model):
    """The float tensors that a seeded `run(model)` gives."""
    torch.manual_seed(0)
    found = list(floats_in(run(model)))
    assert found, "no output"
    return found


def floats_in(result):
    if isinstance(result, torch.Tensor):
        if result.is_floating_point() and result.numel():
            yield result
    elif isinstance(result, Mapping):  # BridgeTower on eager gives attention weights unasked
        yield from floats_in([x for key, x in result.items() if not key.endswith("attentions")])
    elif isinstance(result, tuple | list):
        for each in result:
            yield from floats_in(each)


def agree(actual, expected):
    def is_close(a, b):
        scale = float(b.abs().where(b.abs() < 1e4, 0).max())  # not the values that mean "masked"
        return a.shape == b.shape and torch.allclose(a, b, TOLERANCE, TOLERANCE * scale)

    return len(actual) == len(expected) and all(map(is_close, actual, expected))


class OwnAttention(TorchFunctionMode):
    """Finds the layers that run torch's attention, or multiply by the result of a softmax.

    It watches what runs, so it does not share the blind spots of accel's reading of code.
    """

    def __init__(self):
        super().__init__()
        self.layers, self._stack, self._softmax = set(), [], None

    @property
    def current_layer(self):
        return self._stack[-1]

    @contextmanager
    def watching(self):
        with (
            hooks.register_module_forward_pre_hook(lambda layer, _: self._stack.append(layer)),
            hooks.register_module_forward_hook(self._leave),
            self,
        ):
            yield self.layers

    def _leave(self, *_):
        self._stack.pop()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs or {})
        if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
            self.layers.add(self._stack[-1])
        elif name == "softmax" and result.ndim > 2 and self._stack:
            is_layer = not isinstance(self._stack[-1], torch.nn.Softmax)
            self._softmax = self._stack[-1 if is_layer else -2], result.numel()
        elif name in ("matmul", "__matmul__", "bmm", "einsum") and self._softmax:
            layer, size = self._softmax
            if layer is self.current_layer and size in (x.numel() for x in floats_in(args)):
                self.layers.add(layer)
        return result
