"""A platform with made-up backends, which compute on the CPU and can be told to fail."""

import accel
from accel.attn.kernel import Launch
from accel.attn.limits import Limits
from accel.attn.portable import PortableBackend
from accel.attn.reference import ReferenceBackend
from accel.cpu.platform import CpuPlatform
from accel.errors import BuildError


class FailingLaunch(Launch):
    def attend(self, *_):
        raise BuildError(self.cause)


def fake_backend(name, fails=None, capture=False, **limits):
    """`fails` is None, "building", "launching" or "long" (it refuses over 8 keys)."""

    class Fake(PortableBackend):
        def _build(self, keys):
            self.builds.append(keys)
            if fails == "building":
                raise BuildError(f"no compiler for {self.cause}")
            if fails == "long" and keys > 8:
                raise accel.UnsupportedError(f"{name} takes 8 keys")

        def _bind(self, shape):
            self._build(shape.max_kv_len)
            return self._fail if fails == "launching" else self._call

        def _call(self, *inputs):
            self.calls.append(inputs)
            return self._attend(*inputs)

        def _fail(self, *_):
            raise BuildError(f"no compiler for {self.cause}")

        def _prepare(self, step):
            self._build(step.max_kv_len)
            if fails != "launching":
                return super()._prepare(step)
            launch = FailingLaunch(step)
            launch.cause = f"no compiler for {self.cause}"
            return launch

    Fake.name, Fake.limits, Fake.supports_capture = name, Limits(**limits), capture
    Fake.builds, Fake.calls, Fake.cause = [], [], f"kernel {next(_SERIAL)}"
    Fake.__qualname__ = name
    return Fake


_SERIAL = iter(range(10**6))  # each backend's failure reads differently, so each is logged


def fake_platform(*backends, order=None, packages=()):
    """`order(shape)` may name the backend that goes first."""

    class FakePlatform(CpuPlatform):
        name = "fake"

        @classmethod
        def attention_order(cls, machine, spec=None, shape=None):
            first = order(shape) if order and shape else None
            everyone = (*backends, PortableBackend, ReferenceBackend)
            return sorted(everyone, key=lambda backend: backend.name != first)

        def _kernel_packages(self):
            return packages

    return FakePlatform()
