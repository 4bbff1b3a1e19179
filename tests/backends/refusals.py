"""A named backend may refuse what its limits rule out, and nothing else."""

from itertools import product

import pytest

import accel
from accel.attn.limits import HALF_DTYPES, machine_objections, objections
from accel.attn.shape import Shape
from tests.support import make_spec


def backend_or_skip(platform, spec, name, may_be_absent=False):
    """Skips the test at the first spec or call past the limits. Any other refusal fails it.

    `None` names the automatic choice, which has no limits. `may_be_absent` is for real
    accelerators, where a backend may need another chip or a package.
    """
    if name is None:
        return platform.get_attn_backend(spec)
    machine, limits = platform.get_machine(), limits_of(platform, spec, name)

    def attempt(call, shape=None):
        if not (reasons := objections(limits, machine, spec, shape)):
            return call()
        with pytest.raises(accel.UnsupportedError, match=name):
            call()
        is_absent = may_be_absent and any(machine_objections(limits, machine))
        assert is_absent or takes_a_plain_layer(platform, name), f"{name} refuses everything"
        pytest.skip(f"{name}: {'; '.join(reasons)}")

    backend = attempt(lambda: platform.get_attn_backend(spec, name))
    require = backend._require
    backend._require = lambda shape: attempt(lambda: require(shape), shape)
    return backend


def limits_of(platform, spec, name):
    order = platform.attention_order(platform.get_machine(), spec)
    return next(backend.limits for backend in order if backend.name == name)


def takes_a_plain_layer(platform, name):
    kinds = product(("dense", "packed", "paged"), ("decoder", "encoder"), HALF_DTYPES)
    specs = (make_spec(layout, kind, dtype=dtype, head_size=128) for layout, kind, dtype in kinds)
    machine, shape = platform.get_machine(), Shape(2, 128, 128)
    return any(not objections(limits_of(platform, s, name), machine, s, shape) for s in specs)
