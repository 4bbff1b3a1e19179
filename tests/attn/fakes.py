"""A platform with made-up backends, which compute on the CPU and can be told to fail."""

import accel
from accel.attn.backends.reference import ReferenceBackend
from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.capabilities import Capabilities, Feature
from accel.attn.impl import AttentionImpl
from accel.cpu.platform import CpuPlatform
from accel.errors import BuildError


class FailingImpl(AttentionImpl):
    def forward(self, inputs):
        raise BuildError(self.cause)


def fake_backend(name, fails=None, capture=False, lacks=(), **limits):
    """`fails` is None, "building", "launching" or "long" (it refuses over 8 keys)."""

    class Fake(SdpaBackend):
        def _build(self, keys):
            self.builds.append(keys)
            if fails == "building":
                raise BuildError(f"no compiler for {self.cause}")
            if fails == "long" and keys > 8:
                raise accel.UnsupportedError(f"{name} takes 8 keys")

        def build_dense(self, shape):
            self._build(shape.max_kv_len)
            return self._fail if fails == "launching" else self._call

        def _call(self, *inputs):
            self.calls.append(inputs)
            return self.attend_dense(*inputs)

        def _fail(self, *_):
            raise BuildError(f"no compiler for {self.cause}")

        def build_varlen(self, step):
            self._build(step.max_kv_len)
            if fails != "launching":
                return super().build_varlen(step)
            impl = FailingImpl(step)
            impl.cause = f"no compiler for {self.cause}"
            return impl

    Fake.name, Fake.supports_capture = name, capture
    Fake.capabilities = Capabilities(features=frozenset(Feature) - {*lacks}, **limits)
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
            everyone = (*backends, SdpaBackend, ReferenceBackend)
            return sorted(everyone, key=lambda backend: backend.name != first)

        def kernel_packages(self):
            return packages

    return FakePlatform()
