"""Reading signatures from the vendors' source.

`python -m tests.cuda.published` records them anew. A package that has no release for pip
is read where it is installed, or from a checkout on `PYTHONPATH`; nothing is imported.
"""

import ast
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.cuda.standins.signatures import PATH, RECORDED

DOWNLOADS = Path.home() / ".cache" / "accel-tests"
DOWNLOAD_SECONDS = 600
# By package: the file that defines its functions, and the release to download.
SOURCES = {
    "flashinfer": ("flashinfer/{}.py", "flashinfer-python==0.7.8"),
    "flash-attn-2": ("flash_attn/flash_attn_interface.py", "flash-attn==2.8.3.post2"),
    "flash-attn-3": ("flash_attn_interface.py", None),
    "flash-attn-4": ("flash_attn/cute/interface.py", "flash-attn-4==4.0.0b43"),
    "fa3-fwd": ("fa3_fwd_interface.py", "fa3-fwd==0.0.3"),
    "kernels": ("kernels/_internals/load.py", "kernels==0.19.3"),
    "sageattention": ("sageattention/core.py", "sageattention==1.0.6"),
    "sageattn3": ("sageattn3/api.py", None),
}


class NoSourceError(Exception):
    """Never for a failed download, which must not pass for a check."""


def signatures(package):
    """In the form of `RECORDED[package]`."""
    pattern, release = SOURCES[package]
    trees, found = {}, {}
    for name in RECORDED[package]:
        parts = name.split(".")
        path = pattern.format(parts.pop(0)) if "{}" in pattern else pattern
        if path not in trees:
            trees[path] = ast.parse(downloaded(release, path) if release else installed(path))
        node = trees[path]
        for part in parts:  # the last definition, as overloads come first
            node = [child for child in node.body if getattr(child, "name", None) == part][-1]
        found[name] = parameters(node.args)
    return found


def parameters(arguments):
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Name("") for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Name("") for default in arguments.kw_defaults]
    return ast.unparse(arguments)


def installed(path):
    for file in (Path(folder, path) for folder in sys.path):
        if file.is_file():
            return file.read_bytes()
    raise NoSourceError(f"{path} is not installed, and pip has no release of it")


def downloaded(release, path):
    folder = DOWNLOADS / release
    if not any(folder.glob("*")):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
        done = subprocess.run(
            [*pip, "--retries=2", f"--dest={folder}", release],
            env=os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"},
            capture_output=True,
            text=True,
            timeout=DOWNLOAD_SECONDS,
        )
        if done.returncode:
            raise RuntimeError(f"pip could not download {release}: {done.stderr}")
    file = next(folder.glob("*"))
    if file.suffix == ".whl":
        with zipfile.ZipFile(file) as wheel:
            return wheel.read(path)
    with tarfile.open(file) as archive:
        return archive.extractfile(f"{file.name.removesuffix('.tar.gz')}/{path}").read()


if __name__ == "__main__":
    for package in SOURCES:
        try:
            RECORDED[package] = signatures(package)
        except NoSourceError as error:
            print(f"{package} stays as it was: {error}")
    PATH.write_text(json.dumps(RECORDED, indent=1) + "\n")
