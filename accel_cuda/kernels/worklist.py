"""A step's schedule on the device: one buffer of int32, sent in one copy."""

import numpy as np
import torch
from accel.attn.step import Step
from accel.attn.tensors import upload

from accel.attn.spec import Layout
from accel.attn.tables import Ints, offsets, ranges
from accel.errors import InvalidInputError
from accel_cuda.jit import driver
from accel_cuda.kernels import shares
from accel_cuda.kernels.entries import (
    ENTRY_INTS,
    KEY_END,
    MERGE_INTS,
    POSITION,
    SEQUENCE,
    Geometry,
    Schedule,
)
from accel_cuda.kernels.prefixes import find_sharing, may_share
from accel_cuda.kernels.schedule import bounds, schedule
from accel_cuda.kernels.shares import SEQUENCE_INTS, Teams, share_out

CPU = torch.device("cpu")
HEADER_INTS = 8  # entries, merges, section_heads, share, unused
UNPINNED_INTS = 1 << 14  # CUDA copies up to 64 KiB of ordinary memory without waiting
SLICE_INTS = 256  # taking one sequence's blocks apart costs as much as copying this many
_captured: set[torch.Tensor] = set()  # a graph may outlive its plan, and nothing tells us its end


class WorkList:
    """The buffer holds the header, entries, merges, sequences, new keys' slots and block ids.

    With a capacity its address and layout never change, and kernels read counts from the header.
    Given `teams`, the work is shared out for the decode kernel, which alone reads sequences.

    Attributes:
        schedule: the latest step's.
        max_entries, max_merges, max_slots, max_sequences: enough to size grids and scratch by.
        merges_at, sequences_at, slots_at, blocks_at: where those parts begin, in ints.
        size: where the last ends.
    """

    def __init__(self, step: Step, geometry: Geometry, teams: Teams | None = None) -> None:
        self._geometry, self._teams = geometry, teams
        self._is_gpu = step.device != CPU  # where Triton's interpreter runs
        self._streams: set[int] = set()
        self._is_laid_out = False
        self.update(step)

    def update(self, step: Step) -> None:
        if self._is_gpu and torch._C._cuda_isCurrentStreamCapturing():
            raise InvalidInputError(
                "a plan cannot be made or updated while a CUDA graph is captured; "
                "plan with a capacity first, and capture plan.run alone"
            )
        ids, sources = _key_sources(step)
        sharing = find_sharing(step, self._geometry)
        if self._teams and not sharing:
            planned = share_out(step, self._teams, sources)
        else:
            planned = schedule(step, self._geometry, sources, sharing)
        if not self._is_laid_out:
            self._lay_out(step, planned, len(ids))
        assert planned.entries.shape[1] <= self.max_entries and planned.slots <= self.max_slots

        stream = current_stream(step.device) if self._is_gpu else 0
        for other in self._streams:
            if other != stream:  # the copy must not overtake their runs
                torch.cuda.current_stream(step.device).wait_stream(_stream(other, step.device))
        host_ids = ids if isinstance(ids, np.ndarray) else sources[:0]
        used = self.blocks_at + len(host_ids)
        if self._is_gpu and used <= UNPINNED_INTS and is_current(step.device):
            host = self._fill(np.empty(used, np.int32), step, planned, host_ids)
            driver.copy_to_device(self.address, host, stream)
        else:
            staged = torch.empty(used, dtype=torch.int32, pin_memory=self._is_gpu)
            self._fill(staged.numpy(), step, planned, host_ids)
            self.buffer[:used].copy_(staged, non_blocking=True)
        self.schedule, self._is_laid_out = planned, True
        if step.has_device_values:
            self._add_device_values(step, ids)
        self._filled_on, self._streams = stream, {stream}

    def use_on(self, stream: int) -> None:
        """Call before launching a kernel that reads the buffer, with the current raw stream."""
        if not self._is_gpu:
            return
        if torch._C._cuda_isCurrentStreamCapturing():
            _captured.add(self.buffer)
        elif stream not in self._streams:
            self._streams.add(stream)
            current = torch.cuda.current_stream(self.buffer.device)
            current.wait_stream(_stream(self._filled_on, self.buffer.device))
            self.buffer.record_stream(current)

    def _lay_out(self, step: Step, planned: Schedule, ids: int) -> None:
        spec, room, is_paged = step.spec, step.capacity, step.spec.layout is Layout.PAGED
        entries, merges, slots = planned.entries.shape[1], len(planned.merges), planned.slots
        self.max_sequences = room.sequences if room else len(step.kv_lens)
        if room:
            ids = _block_room(step) * is_paged
            if not self._teams or may_share(spec, room.sequences, room.max_kv_len):
                entries, slots = bounds(room, spec.num_kv_heads, self._geometry)
                merges = room.tokens
        self.max_entries, self.max_merges, self.max_slots = entries, merges, slots
        self.merges_at = HEADER_INTS + entries * ENTRY_INTS
        self.slots_at = self.sequences_at = self.merges_at + merges * MERGE_INTS
        if self._teams:
            self.slots_at += (self.max_sequences + 1) * SEQUENCE_INTS
        self.blocks_at = self.slots_at + step.num_kv_tokens * is_paged
        self.size = self.blocks_at + ids
        self.buffer = torch.empty(self.size, dtype=torch.int32, device=step.device)
        self.address = self.buffer.data_ptr()

    def _fill(self, host: Ints, step: Step, planned: Schedule, ids: Ints) -> Ints:
        entries, merges, _, section, sequences, share, _ = planned
        count = entries.shape[1]
        host[:4] = count, len(merges), section, share
        if count:
            listed = host[HEADER_INTS : HEADER_INTS + count * ENTRY_INTS]
            listed.reshape(-1, ENTRY_INTS)[:] = entries[:ENTRY_INTS].T
            host[self.merges_at : self.merges_at + merges.size] = merges.ravel()
        if sequences is not None:
            end = self.sequences_at + sequences.size
            host[self.sequences_at : end] = sequences.ravel()
            if end < self.slots_at:  # those that are absent take no steps and no tokens
                host[end : self.slots_at].reshape(-1, SEQUENCE_INTS)[:] = sequences[-1]
        if self.blocks_at > self.slots_at:
            host[self.slots_at : self.blocks_at] = -1
            if step.total_new_keys and not step.has_device_values:
                host[self.slots_at : self.slots_at + step.total_new_keys] = step.host_slots
        host[self.blocks_at :] = ids
        return host

    def _add_device_values(self, step: Step, ids: Ints | torch.Tensor) -> None:
        if isinstance(ids, torch.Tensor):
            self.buffer[self.blocks_at : self.blocks_at + len(ids)] = ids
        if step.total_new_keys:
            self.buffer[self.slots_at : self.blocks_at] = step.slots.clamp(max=2**31 - 1)
        if (lens := step.device_kv_lens) is None:
            return
        if self._teams:
            rows = self.buffer[self.sequences_at : self.slots_at].view(-1, SEQUENCE_INTS)
            rows[: len(lens), shares.KEYS] = lens
            return
        sequences = self.schedule.entries[SEQUENCE]
        owners = upload(np.ascontiguousarray(sequences), step.device)
        exact = torch.nn.functional.pad(lens, (0, 1))[owners]
        assumed = upload(np.append(step.kv_lens, 0)[sequences], step.device)
        entries = self.buffer[HEADER_INTS : self.merges_at].view(-1, ENTRY_INTS)[: len(owners)]
        entries[:, POSITION] += exact - assumed
        entries[:, KEY_END] = torch.minimum(entries[:, KEY_END], exact)


def current_stream(device: torch.device) -> int:
    """The raw handle. Making a `torch.cuda.Stream` would take several microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_current(device: torch.device) -> bool:
    return torch._C._cuda_getDevice() == device.index


def _stream(raw: int, device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(raw, device) if raw else torch.cuda.default_stream(device)


def _block_room(step: Step) -> int:
    assert step.capacity is not None
    return step.capacity.sequences * -(-step.capacity.max_kv_len // step.block_size)


def _key_sources(step: Step) -> tuple[Ints | torch.Tensor, Ints]:
    """The block ids, less their padding if there is much, and each sequence's `KEY_SOURCE`."""
    if step.spec.layout is not Layout.PAGED:
        return step.kv_lens[:0], offsets(step.kv_lens)[:-1]
    ids, starts = step.tables.ids, step.tables.starts
    fits = step.capacity is None or len(ids) <= _block_room(step)
    if isinstance(ids, np.ndarray):
        padding = len(ids) - step.total_keys // step.block_size
        if fits and padding <= SLICE_INTS * len(starts) + UNPINNED_INTS // 2:
            return ids, starts
        view, spans = ids.data, zip(starts.tolist(), step.end_blocks.tolist(), strict=True)
        joined = b"".join([view[start : start + count] for start, count in spans])
        kept: Ints | torch.Tensor = np.frombuffer(joined, np.int32)
    elif fits:
        return ids, starts
    else:
        kept = ids[upload(ranges(starts, step.end_blocks), step.device)]
    return kept, offsets(step.end_blocks)[:-1]
