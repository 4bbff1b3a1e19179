"""`AMPERE_ATTN`: our own decode kernel, for every card from compute capability 8.0 on."""

import dataclasses
from functools import cache, cached_property

import torch

from accel import AttentionSpec, Batch, KVCache
from accel.plugin import (
    HALF_DTYPES,
    BuildError,
    Capabilities,
    Feature,
    Layout,
    Machine,
    ReferenceBackend,
    cdiv,
    compiling,
)
from accel_cuda.backends.planned import PlannedBackend, has_device_scheduler
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.decode import decode_rows
from accel_cuda.kernels.sm80.launch import AmpereLauncher
from accel_cuda.kernels.sm80.traits import AmpereTraits

TRIAL_QUERIES, TRIAL_KEYS = (1, 3), (700, 37)  # the first sequence is split among CTAs
TRIAL_ERROR = 0.02  # relative; bf16's rounding gives about 0.003


class AmpereBackend(PlannedBackend):
    """By name it serves any paged step, but reads the keys again for each 16 rows of queries."""

    name = "AMPERE_ATTN"
    capabilities = Capabilities(
        packages=("nvrtc",),
        capabilities=("8.0+",),
        layouts=(Layout.PAGED,),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 513, 8),
        features=(
            *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS),
            *(Feature.LSE, Feature.OTHER_VALUE_SIZE, Feature.DEVICE_VALUES),
            *(Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.TREE_MASK, Feature.SPANS),
            *(Feature.WINDOW_IN_SPANS, Feature.CHUNK, Feature.ALIBI),
        ),
    )

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        queries = decode_rows(spec) // spec.group_size if spec else None
        is_quantized = bool(spec and spec.kv_dtype)
        return _adapted(cls.capabilities, has_device_scheduler(machine), is_quantized, queries)

    @cached_property
    def _step_launcher(self) -> AmpereLauncher:
        spec = dataclasses.replace(self.spec, block_size=self.block_size)
        return _tried_launcher(spec, self.device, self.machine)


@cache
def _adapted(
    usual: Capabilities, plans_on_device: bool, is_quantized: bool, queries: int | None
) -> Capabilities:
    return dataclasses.replace(
        usual,
        plans_on_device=plans_on_device,
        head_sizes=range(16, 513, 16) if is_quantized else usual.head_sizes,
        by_name_past_queries=queries,
    )


@cache
def _tried_launcher(spec: AttentionSpec, device: torch.device, machine: Machine) -> AmpereLauncher:
    backend = AmpereBackend(spec, device, machine)
    major, minor = machine.capability or (8, 0)
    traits = AmpereTraits.of(spec, backend.block_size, 10 * major + minor)
    backend._step_launcher = AmpereLauncher(spec, traits, device)
    cache_write.prepare(spec, backend.block_size, device)
    with compiling(f"AMPERE_ATTN for {spec}"):
        _run_trial(backend)
    return backend._step_launcher


@torch.inference_mode()
def _run_trial(backend: AmpereBackend) -> None:
    """Most cards have never run this kernel, so one small step must agree with `REFERENCE`."""
    spec, host, random = backend.spec, torch.device("cpu"), torch.Generator().manual_seed(0)

    def rows(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(-3, 4, shape, generator=random, device=host).to(dtype)

    # All blocks are the same two, which keeps it small.
    slots, sizes = (
        (2, backend.block_size, spec.num_kv_heads),
        (spec.head_size, spec.value_head_size),
    )
    stores = [rows((*slots, size), spec.kv_dtype or spec.dtype) for size in sizes]
    q = rows((sum(TRIAL_QUERIES), spec.num_heads, spec.head_size), spec.dtype) / 4
    tables = [[i % 3 % 2 for i in range(cdiv(keys, backend.block_size))] for keys in TRIAL_KEYS]
    batch = Batch(
        query_lens=TRIAL_QUERIES, kv_lens=TRIAL_KEYS, new_kv_lens=(0, 0), block_tables=tables
    )
    outputs = []
    for each in (backend, ReferenceBackend(spec, host, backend.machine)):
        cache = KVCache(stores[0].to(each.device), stores[1].to(each.device))
        result = each.plan(batch).run(q.to(each.device), None, None, cache)
        outputs.append((result[0] if spec.return_lse else result).to(host, torch.float32))
    found, wanted = outputs
    if not (found - wanted).norm() <= TRIAL_ERROR * wanted.norm():
        raise BuildError(f"AMPERE_ATTN gave a wrong result in its trial, for {spec}")
