"""`FLASHINFER_ATTN`: every layout and attention type on FlashInfer's two prefill wrappers."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from accel.attn.kernel import Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.notice import compiling
from accel.attn.step import Step, blind_rows
from accel.attn.tensors import Result, aligned

from accel.attn.cache import KVCache, store_rows
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import Ints, offsets
from accel.machine import Machine
from accel_cuda.adapter import wrappers
from accel_cuda.adapter.capture import refuse_planning_in_capture
from accel_cuda.adapter.launch import Kernel, from_base_2, with_sinks
from accel_cuda.adapter.sequences import Sequences, int32, window_reach
from accel_cuda.adapter.support import CardBackend, on_cards
from accel_cuda.adapter.varlen import MAX_GRID, VarlenBackend

QUERY_TILE = 128

LIMITS = Limits(
    packages=("flashinfer",),
    dtypes=HALF_DTYPES,
    head_sizes=(64, 128, 256),
    max_heads=MAX_GRID,
    lacks=(
        Feature.TWO_SIDED_WINDOW,
        Feature.MASK,
        Feature.GRADIENTS,
        Feature.OTHER_VALUE_SIZE,
        Feature.NONPOSITIVE_SCALE,
        Feature.DEVICE_VALUES,
        Feature.ODD_CACHE,
    ),
)
TURING_LIMITS = dataclasses.replace(LIMITS, dtypes=(torch.float16,), head_sizes=(64, 128))


class FlashInferBackend(CardBackend, VarlenBackend):
    name = "FLASHINFER_ATTN"
    support = (on_cards(LIMITS, "8.0+"), on_cards(TURING_LIMITS, "7.5"))
    supports_capture = True

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._built: set[str] = set()
        # A module may build and still not launch, above all on Turing. On Hopper a trial would
        # compile both families, for minutes, where most layers need one.
        self.builds_in_first_call = machine.capability != (9, 0)

    def _kernel(self, sequences: Sequences) -> Kernel:
        is_hopper = self._machine.capability == (9, 0)
        family = "fa3" if is_hopper and _fills_tiles(sequences) else "fa2"
        kernel = _Kernel(self._needs_lse)
        with torch.inference_mode(), self._building(family):
            kernel.wrapper = wrappers.lend(self._kind(family, sequences), kernel)
            self._plan(kernel.wrapper, sequences, wrappers.scratch_bytes(self.spec))
        return kernel

    def _reads_in_place(self, k: torch.Tensor, v: torch.Tensor, block_size: int) -> bool:
        return k.stride() == v.stride()

    def _prepare(self, step: Step) -> Launch:
        if step.capacity is None:
            return super()._prepare(step)
        self._try_once(step.block_size)
        return _GraphLaunch(self, step)

    @contextmanager
    def _building(self, module: str) -> Iterator[None]:
        """FlashInfer compiles a module in the first call that needs it."""
        is_built = module in self._built
        with nullcontext() if is_built else compiling(f"FlashInfer's {module} for {self.spec}"):
            yield
        self._built.add(module)

    def _kind(self, family: str, sequences: Sequences) -> wrappers.Kind:
        lens = sequences.query_lens
        size = wrappers.index_bytes(self.spec, len(lens), int(lens.sum()))
        return wrappers.Kind(self.device, self.spec.layout is Layout.PAGED, family, size)

    def _plan(self, wrapper: wrappers.Wrapper, sequences: Sequences, scratch_bytes: int) -> None:
        spec, size = self.spec, sequences.block_size
        lengths = [_host(offsets(sequences.query_lens)), _host(offsets(sequences.block_counts))]
        paging = {}
        if sequences.block_ids is not None:
            in_last_block = np.minimum((sequences.kv_lens - 1) % size + 1, sequences.kv_lens)
            lengths += [int32(sequences.block_ids, self.device), _host(in_last_block)]
            paging = {"page_size": size}
        wrapper.plan(
            scratch_bytes,
            *lengths,
            num_qo_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim_qk=spec.head_size,
            causal=spec.is_causal,
            sm_scale=spec.scale,
            window_left=window_reach(spec),
            logits_soft_cap=spec.softcap,
            q_data_type=spec.dtype,
            **paging,
        )


class _Kernel:
    wrapper: wrappers.Wrapper

    def __init__(self, needs_lse: bool) -> None:
        self._needs_lse = needs_lse

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor | None
    ) -> Result:
        keys = ((k, v),) if self.wrapper.kind.is_paged else (k, v)
        out = q.new_empty(q.shape) if out is None else out  # its own would be zeroed first
        return from_base_2(self.wrapper.run(q, *keys, out=out, return_lse=self._needs_lse))


class _GraphLaunch(Launch):
    """Always the same number of sequences and of rows, at the same addresses.

    Padding, and queries that see no key, become sequences without keys, for which fa2 writes zeros.
    """

    def __init__(self, backend: FlashInferBackend, step: Step) -> None:
        assert step.capacity is not None
        spec, capacity = step.spec, step.capacity
        self._backend, self._kernel = backend, _Kernel(backend._needs_lse)
        self._may_split = spec.is_causal and capacity.max_query_len > 1
        self._count = capacity.sequences * (2 if self._may_split else 1) + 1
        # FlashInfer sizes its tiles for the longest query that these two numbers allow.
        tile = QUERY_TILE // 2 if capacity.tokens == self._count - 1 else QUERY_TILE
        rows = capacity.tokens * spec.num_heads + self._count * tile * spec.num_kv_heads
        self._scratch_bytes = wrappers.scratch_bytes(spec, rows)

        sizes = {"qo_indptr_buf": self._count + 1}
        if spec.layout is Layout.PAGED:
            blocks = -(-capacity.max_kv_len // step.block_size)
            sizes["paged_kv_indptr_buf"] = self._count + 1
            sizes["paged_kv_indices_buf"] = capacity.sequences * blocks
            sizes["paged_kv_last_page_len_buf"] = self._count
            self._slots = torch.full((step.num_kv_tokens,), -1, device=step.device)
        else:
            sizes["kv_indptr_buf"] = self._count + 1
        refuse_planning_in_capture(backend.name)
        with torch.inference_mode(), backend._building("fa2"):
            buffers = {
                name: torch.zeros(size, dtype=torch.int32, device=step.device)
                for name, size in sizes.items()
            }
            kind = backend._kind("fa2", self._fixed_sequences(step))
            self._kernel.wrapper = wrappers.Wrapper(kind, **buffers)
            super().__init__(step)

    def update(self, step: Step) -> None:
        self._backend._plan(self._kernel.wrapper, self._fixed_sequences(step), self._scratch_bytes)
        if step.spec.layout is Layout.PAGED:
            self._slots.copy_(step.slots)
        self.step = step

    def _fixed_sequences(self, step: Step) -> Sequences:
        real = Sequences.of(step)
        lens = np.array([real.query_lens, real.kv_lens])
        if self._may_split:
            blind = blind_rows(step.spec, real.query_lens, real.kv_lens)
            lens = lens.repeat(2, axis=1)
            lens[:, ::2] = blind, np.zeros_like(blind)
            lens[0, 1::2] -= blind
        query_lens, kv_lens = np.pad(lens, ((0, 0), (0, self._count - lens.shape[1])))
        query_lens[-1] = step.num_tokens - step.total_queries
        return real._replace(query_lens=query_lens, kv_lens=kv_lens)

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        store_rows(cache, k, v, self._slots[: len(k)])

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        if self.step.spec.layout is Layout.PACKED:
            k, v = aligned(k), aligned(v)
        elif k.stride() != v.stride():
            with self._backend._building("fa2 with unequal strides"):
                return with_sinks(self._kernel(aligned(q), k, v, out), sinks)
        return with_sinks(self._kernel(aligned(q), k, v, out), sinks)


def _fills_tiles(sequences: Sequences) -> bool:
    """fa3 is about twice as fast as fa2, but rounds each sequence up to whole tiles of queries."""
    queries, keys = sequences.query_lens, sequences.kv_lens.astype(np.float64)
    return bool(2 * queries @ keys >= (queries + -queries % QUERY_TILE) @ keys)


def _host(values: Ints) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32))
