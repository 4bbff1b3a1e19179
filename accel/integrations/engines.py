"""The releases of a serving engine that an integration is written for."""

import importlib
import logging
from dataclasses import dataclass
from types import ModuleType

from accel.errors import UnsupportedError, one_line

logger = logging.getLogger("accel")


@dataclass(frozen=True, kw_only=True)
class Engine:
    title: str
    package: str
    oldest: str
    newest: str

    def load(self, module: str) -> ModuleType:
        """Imports a module that builds on the engine's classes, once the user has chosen accel."""
        from accel.attn.capabilities import release  # which an entry point has no need to load

        found = release(self._version())
        if found and found < release(self.oldest):
            raise UnsupportedError(f"{self._mismatch()}; upgrade {self.title}")
        if not found or found > release(self.newest):
            logger.warning("%s; compare its results with another backend's", self._mismatch())
        try:
            return importlib.import_module(module)
        except ImportError as error:
            raise UnsupportedError(f"{self._mismatch()}: {one_line(error)}") from error

    def warn_not_offered(self, error: ImportError) -> None:
        """For an entry point, where raising would stop an engine that has no use for accel."""
        logger.warning("%s, so it offers no backend (%s)", self._mismatch(), one_line(error))

    def _version(self) -> str:
        try:
            return str(getattr(importlib.import_module(self.package), "__version__", "unknown"))
        except ImportError as error:
            raise UnsupportedError(f"{self.title} cannot be imported: {one_line(error)}") from error

    def _mismatch(self) -> str:
        releases = self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"
        return f"accel is written for {self.title} {releases}, and this is {self._version()}"
