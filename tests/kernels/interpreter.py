"""Runs a test's body in a child process, since Triton's interpreter is chosen at import."""

import dataclasses
import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

LAUNCHED = []  # kernels' names, in the child


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    np.seterr(all="ignore")
    import triton.language as tl
    from triton.runtime import interpreter

    # It patches the language anew for every device function, which is most of its time.
    for scope in (interpreter._patch_lang, tl.standard.cdiv.fn):
        scope.__globals__.setdefault("tl", tl)
        interpreter._patch_lang(scope)
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda self: self.handle.data.item()  # its own fails from numpy 2.4
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # slow
    watch_memory(interpreter)


def spans_of(value):
    """The first and last address of each tensor in a kernel's argument."""
    if isinstance(value, torch.Tensor):
        last = sum((n - 1) * s for n, s in zip(value.shape, value.stride(), strict=True))
        yield value.data_ptr(), value.data_ptr() + last * value.element_size()
    elif isinstance(value, tuple):
        for field in value:
            yield from spans_of(field)


def watch_memory(interpreter):
    """Fails what a GPU would punish: a broken promise of alignment, or a stray access."""
    from accel.kernels.triton.launcher import _parameter

    spans, run = [], interpreter.GridExecutor.__call__

    def launch(self, *args):
        LAUNCHED.append(self.fn.__name__)
        spans.clear()
        for name, value in zip(self.arg_names, args, strict=True):
            _, divisor = _parameter(name, args[-1])
            spans.extend(spans_of(value))
            if isinstance(value, torch.Tensor):
                assert value.data_ptr() % divisor == 0, name
            elif name.endswith("_strides"):
                assert not any(stride % divisor for stride in value[:3]), name
        run(self, *args)

    def guarded(access, mask_at):
        def checked(self, *args, **options):
            # The interpreter widens a comparison of scalars to integers, and 3.9 then refuses it.
            if not isinstance(mask := args[mask_at], np.ndarray):  # as a descriptor's is in 3.6
                mask = args[mask_at].data = args[mask_at].data.astype(bool)
            used = args[0].data[np.broadcast_to(mask, args[0].data.shape)]
            if used.size:
                assert any(first <= used.min() and used.max() <= last for first, last in spans)
            return access(self, *args, **options)

        return checked

    builder = interpreter.InterpreterBuilder
    interpreter.GridExecutor.__call__ = launch
    builder.create_masked_load = guarded(builder.create_masked_load, 1)
    builder.create_masked_store = guarded(builder.create_masked_store, 2)


@functools.cache
def child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter)


@pytest.fixture(autouse=True, scope="module")
def stop_child():
    yield
    child().shutdown()
    child.cache_clear()


def run_body(module, name, arguments):
    torch.manual_seed(0)
    LAUNCHED.clear()
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def interpreted(body):
    @functools.wraps(body)
    def test(**arguments):
        child().submit(run_body, body.__module__, body.__name__, arguments).result()

    return test
