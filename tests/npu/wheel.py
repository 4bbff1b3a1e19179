"""The real torch-npu, read as a zip file. Installing it without CANN would break `import torch`."""

import ast
import contextlib
import inspect
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

VERSION = os.environ.get("TORCH_NPU_WHEEL_VERSION", "2.13.0")
# Only the Arm build keeps the ATB schemas as whole strings. No binary is ever loaded.
BUILD = "--platform=manylinux_2_28_aarch64", "--python-version=3.11", "--only-binary=:all:"
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accel-tests"
LIBRARIES = "torch_npu/lib/libtorch_npu.so", "torch_npu/lib/libop_plugin_atb.so"
SHAPE_FUNCTIONS = "torch_npu/op_plugin/meta/_meta_registrations.py"
RUNTIME = "__init__", "utils", "graphs", "streams", "memory"


def download():
    pattern = f"torch_npu-{VERSION}-*aarch64.whl"
    if not any(FOLDER.glob(pattern)):
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as part:
            pip = sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", *BUILD
            done = subprocess.run(
                [*pip, "--dest", part, f"torch-npu=={VERSION}"], capture_output=True, text=True
            )
            if done.returncode:
                pytest.fail(f"torch-npu {VERSION} (40 MB) could not be downloaded: {done.stderr}")
            (wheel,) = Path(part).glob(pattern)
            shutil.move(wheel, FOLDER / wheel.name)
    return zipfile.ZipFile(next(FOLDER.glob(pattern)))


def schemas(wheel):
    """By name, as the binaries register them."""
    pattern = rb"\0((_?npu_[\w.]+)\([ -~]+ -> [ -~]+)"
    found = (pair for library in LIBRARIES for pair in re.findall(pattern, wheel.read(library)))
    return {name.decode(): schema.decode() for schema, name in found}


def shape_functions(wheel):
    """By operator. Only definitions are run, so nothing is registered with torch."""
    names = {"torch": torch, "math": math, "os": os, "warnings": warnings}
    names |= {"torch_npu": mock.Mock(), "ErrCode": mock.Mock(), "ops_error": lambda code: ""}
    names |= {"get_soc_version": lambda: 223}  # an A2
    functions = {}
    for node in ast.parse(wheel.read(SHAPE_FUNCTIONS)).body:
        operators = []
        if isinstance(node, ast.FunctionDef):
            marks = [mark for mark in node.decorator_list if isinstance(mark, ast.Call)]
            operators = [mark.args[-1].value for mark in marks if _is_impl(mark)]
            node.decorator_list = []
        elif not isinstance(node, ast.Assign):
            continue
        with contextlib.suppress(NameError, AttributeError):  # the libraries, and newer dtypes
            exec(compile(ast.Module([node], []), SHAPE_FUNCTIONS, "exec"), names)
        functions |= {operator: names[node.name] for operator in operators}
    return functions


def runtime_signatures(wheel):
    """Of the functions and methods of `torch.npu`, by qualified name."""
    signatures = {}
    for module in RUNTIME:
        for node in ast.parse(wheel.read(f"torch_npu/npu/{module}.py")).body:
            if isinstance(node, ast.FunctionDef):
                signatures[node.name] = _signature(node)
            elif isinstance(node, ast.ClassDef):
                for method in (each for each in node.body if isinstance(each, ast.FunctionDef)):
                    name = method.name.replace("__new__", "__init__")
                    signatures[f"{node.name}.{name}"] = _signature(method)
    return signatures


def _is_impl(mark):
    return getattr(mark.func, "id", "") == "impl" and isinstance(mark.args[-1], ast.Constant)


def _signature(node):
    arguments, kind = node.args, inspect.Parameter
    required = len(arguments.args) - len(arguments.defaults)
    return inspect.Signature(
        kind(each.arg, kind.POSITIONAL_OR_KEYWORD, default=kind.empty if i < required else None)
        for i, each in enumerate(arguments.args)
    )
