"""A named backend may refuse what its capabilities rule out, and nothing else."""

from itertools import product

import pytest

import accel
from accel.attn.capabilities import HALF_DTYPES, Feature, machine_reasons, unsupported_reasons
from accel.attn.descriptor import BatchDescriptor
from tests.support import make_spec


def backend_or_skip(platform, spec, name, may_be_absent=False):
    """Skips the test at the first spec or call past the capabilities. Any other refusal fails it.

    `None` names the automatic choice, which has no capabilities. `may_be_absent` is for real
    accelerators, where a backend may need another chip or a package.
    """
    if name is None:
        return platform.get_attn_backend(spec)
    machine, capabilities = platform.get_machine(), capabilities_of(platform, spec, name)

    def attempt(call, descriptor=None, cache=None):
        reasons = unsupported_reasons(capabilities, machine, spec, descriptor)
        if cache is not None and (reason := backend.refuses_cache(cache)):
            assert not capabilities.supports(Feature.UNALIGNED_CACHE)
            assert not (
                cache.key.is_contiguous() and cache.value.is_contiguous() and cache.is_aligned
            )
            reasons.append(reason)
        if not reasons:
            return call()
        with pytest.raises(accel.UnsupportedError, match=name):
            call()
        is_absent = may_be_absent and any(machine_reasons(capabilities, machine))
        assert is_absent or takes_a_plain_layer(platform, name), f"{name} refuses everything"
        pytest.skip(f"{name}: {'; '.join(reasons)}")

    backend = attempt(lambda: platform.get_attn_backend(spec, name))
    require = backend._require
    backend._require = lambda *call: attempt(lambda: require(*call), *call)
    return backend


def capabilities_of(platform, spec, name):
    machine = platform.get_machine()
    order = platform.attention_order(machine, spec)
    return next(backend.capabilities_on(machine, spec) for backend in order if backend.name == name)


def takes_a_plain_layer(platform, name):
    kinds = product(("dense", "packed", "paged"), ("decoder", "encoder"), HALF_DTYPES)
    specs = (make_spec(layout, kind, dtype=dtype, head_size=128) for layout, kind, dtype in kinds)
    machine, descriptor = platform.get_machine(), BatchDescriptor(2, 128, 128)
    return any(
        not unsupported_reasons(capabilities_of(platform, s, name), machine, s, descriptor)
        for s in specs
    )
