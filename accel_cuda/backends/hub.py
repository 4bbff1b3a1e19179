"""`FLASH_ATTN_HUB` and `FLASH_ATTN_3_HUB`: prebuilt FlashAttention from the Hugging Face Hub."""

import dataclasses
import importlib
from functools import cache
from types import ModuleType
from typing import ClassVar

from accel import UnsupportedError
from accel.plugin import Capabilities, one_line
from accel_cuda.backends import flash
from accel_cuda.backends.support import on_cards


def _downloaded(row: Capabilities) -> Capabilities:
    return dataclasses.replace(row, packages=("kernels",), by_name_only=True)


class HubBackend(flash.FlashBackend):
    """`revision` is the version of the repository's interface, which the Hub keeps stable."""

    repository: ClassVar[str]
    revision: ClassVar[int]
    flash_version: ClassVar[int]

    @classmethod
    def check_available(cls) -> None:
        cls._load()  # only the download shows whether there is a build for this machine

    @classmethod
    def _load(cls) -> tuple[int, ModuleType]:
        try:
            functions = flash.FUNCTIONS[cls.flash_version]
            return cls.flash_version, _fetch(cls.repository, cls.revision, functions)
        except Exception as error:  # the network, the Hub, or no build for this torch
            raise UnsupportedError(
                f"{cls.name} cannot load {cls.repository}: {one_line(error)}"
            ) from error


class FlashHubBackend(HubBackend):
    name = "FLASH_ATTN_HUB"
    support = (on_cards(_downloaded(flash.VERSION_2), "8.x", "9.x", "10.x", "12.x"),)
    repository, revision, flash_version = "kernels-community/flash-attn2", 4, 2


class Flash3HubBackend(HubBackend):
    name = "FLASH_ATTN_3_HUB"
    support = (on_cards(_downloaded(flash.VERSION_3), "9.x"),)
    repository, revision, flash_version = "kernels-community/flash-attn3", 2, 3


@cache
def _fetch(repository: str, revision: int, functions: tuple[str, ...]) -> ModuleType:
    library = importlib.import_module("kernels").get_kernel(repository, version=revision)
    for name in functions:
        getattr(library, name)
    return library
