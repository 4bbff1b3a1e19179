import pytest
import torch

import accel
from accel import dense
from accel.platform import detection
from accel_hpu import standin
from accel_hpu.backends.attention import HpuPlan
from accel_hpu.standin import operator
from tests.support import make_spec


def forget_platforms():
    standin.uninstall()
    for module in (detection, dense):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def spy_on_kernel(backend, kernel=None):
    """The arguments of each call to FusedSDPA, as they are made."""
    calls, kernel = [], kernel or backend._kernel.fused_sdpa

    def spy(*args):
        calls.append(args)
        return kernel(*args)

    backend._kernel.fused_sdpa = spy
    return calls


def spy_on_operator():
    """The same for the stand-in's `sdpa_recomp_fwd`, which gives the log-sum-exp."""
    if not operator.listeners:
        pytest.skip("watches the stand-in")
    calls = []
    operator.listeners.append(lambda *args: calls.append(args))
    return calls


def stand_in_compiler(backend):
    if not operator.listeners:
        pytest.skip("watches the stand-in")
    return backend._bridge.fused_sdpa.__self__._compiler


def part_of(batch, group):
    fields = ("query_lens", "kv_lens", "new_kv_lens", "block_tables", "spans")
    given = {name: getattr(batch, name) for name in fields if getattr(batch, name) is not None}
    return accel.Batch(**{name: [values[i] for i in group] for name, values in given.items()})


class UnpaddedPlan(HpuPlan):
    """Its indices stop at the real rows, as the common suite expects without a capacity."""

    @property
    def positions(self):
        return self._real(super().positions, self.metadata.total_queries, filler=0)

    @property
    def slots(self):
        return self._real(super().slots, self.metadata.total_new_keys, filler=-1)

    def _real(self, index, rows, filler):
        if self.metadata.capacity is not None or torch.compiler.is_compiling():
            return index
        assert (index[rows:] == filler).all()
        return index[:rows]


def conformance_maker(platform, **settings):
    """The common suite's `make`. What HPU_ATTN refuses, the automatic choice must serve."""

    def make(layout, attn_type="decoder", **fields):
        heads = {"num_heads": 8, "num_kv_heads": 2, "head_size": 16}
        if attn_type != "decoder":
            heads = {"num_heads": 4, "num_kv_heads": 4, "head_size": 16}
        spec = make_spec(layout, attn_type, **heads | {"dtype": torch.bfloat16} | fields)
        backend = platform.get_attn_backend(spec)
        is_declined = spec.dtype is torch.float16 or spec.has_key_indices or spec.sparse_block
        assert backend.name == ("TORCH_SDPA" if is_declined else "HPU_ATTN")
        if layout != "dense" and backend.name == "HPU_ATTN":
            backend = backend.with_settings(**settings)
            backend.plan_class = UnpaddedPlan
        return backend

    return make
