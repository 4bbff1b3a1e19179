"""Reads the CUDA sources under csrc for NVRTC."""

from functools import cache
from importlib import resources


@cache
def read_sources(folder: str) -> dict[str, str]:
    """The files of one folder, by the name under which they are included."""
    files = (resources.files(__package__) / "csrc" / folder).iterdir()
    texts = {f"{folder}/{file.name}": file for file in files if file.name.endswith((".cu", ".cuh"))}
    return {name: texts[name].read_text() for name in sorted(texts)}
