"""The autoregressive worker: continuous batching over the paged cache."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import accel
from accel.runtime.models.decoder import Decoder
from accel.runtime.models.fusing import operators_for, plain_linear
from accel.runtime.models.layers import on_device, refusing_on_failure
from accel.runtime.models.loading import load_decoder
from accel.runtime.models.whisper import Whisper
from accel.runtime.request import Request, Sampling
from accel.runtime.sampling import sample
from accel.runtime.scheduler import Scheduler
from accel.runtime.worker import MAX_SEATS, Model, Priority, Worker, checked_ids
from accel.utils import validate

HOST_MEMORY_SHARE = 0.1  # a host's memory has other users
Chunk = tuple[Request, int]  # and how many of its tokens are new in this step


class _InFlight(NamedTuple):
    """A step that was launched, and whose tokens the host has not read."""

    requests: list[Request]
    on_device: torch.Tensor
    on_host: torch.Tensor
    done: Any


class ARWorker(Worker):
    """Generates with a decoder-only model or Whisper. It serves one thread at a time.

    Args:
        model: a hub id, a folder, or a transformers model, which is left as it is.
        dtype: by default float32 on the CPU and bfloat16 elsewhere, or that of a given model.
        device: an index; by default the current one.
        memory_share: the cache's share of the memory that is free once the model is loaded.
        num_blocks: the cache's size, in place of `memory_share`.
        max_sequences: requests that run at once.
        token_budget: tokens in one step. Longer prompts are taken in chunks.
        max_model_len: a request's prompt and output together; by default the model's limit.
        op_priority: providers by layer operator, in place of the platform's.
    """

    _device_memory_share = HOST_MEMORY_SHARE
    _reads_later = False  # whether a copy to the host may be queued, and waited for by an event
    _linear = staticmethod(plain_linear)

    def __init__(
        self,
        model: Model,
        *,
        dtype: torch.dtype | None = None,
        platform: accel.OmniPlatform | None = None,
        device: int | None = None,
        memory_share: float | None = None,
        num_blocks: int | None = None,
        max_sequences: int = 256,
        token_budget: int = 8192,
        max_model_len: int | None = None,
        op_priority: Priority | None = None,
    ) -> None:
        super().__init__(platform, device, token_budget, op_priority)
        self._seats = validate.integer("max_sequences", max_sequences, most=MAX_SEATS)
        if memory_share is not None and num_blocks is not None:
            raise accel.InvalidInputError("give memory_share or num_blocks, not both")
        share = self._default_memory_share if memory_share is None else memory_share
        if not 0 < validate.real("memory_share", share) <= 1:
            raise accel.InvalidInputError(f"memory_share must be above 0 and up to 1, got {share}")
        if num_blocks is not None:
            num_blocks = validate.integer("num_blocks", num_blocks)

        loaded = load_decoder(model, dtype, self.platform, self.device)
        kind = Whisper if loaded.config.model_type == "whisper" else Decoder
        with refusing_on_failure(type(loaded).__name__):
            self._model = kind(
                loaded, self.platform, operators_for(self._op_priority, self._linear)
            )
        del loaded
        self.max_model_len = self._limit_length(max_model_len, self._model.max_len)
        self._block_size = self.platform.get_block_size(self._model.layers.specs)
        self._num_blocks = self._size_cache(share, num_blocks)
        self.max_model_len = min(self.max_model_len, self._num_blocks * self._block_size)
        if max_model_len is not None and self.max_model_len < max_model_len:
            logging.getLogger("accel").warning(
                "accel lowers max_model_len from %d to the %d tokens that the cache holds; "
                "raise memory_share or num_blocks",
                max_model_len,
                self.max_model_len,
            )
        self._model.allocate(self._sized_backend, self._num_blocks, self._seats)
        self._scheduler = Scheduler(
            num_blocks=self._num_blocks,
            block_size=self._block_size,
            seats=self._seats,
            token_budget=self._token_budget,
            max_len=self.max_model_len,
            reuses_prefixes=kind is Decoder,  # Whisper's keys depend on the audio too
        )
        self._in_flight: _InFlight | None = None

    @property
    def _default_memory_share(self) -> float:
        return HOST_MEMORY_SHARE if self.device.type == "cpu" else self._device_memory_share

    def _size_cache(self, share: float, num_blocks: int | None) -> int:
        """Also gives up the seats whose cross-attention cache has no room."""
        self.platform.empty_cache()
        free = self.platform.get_free_memory(self.device)
        block_bytes, seat_bytes = self._model.cache_bytes(self._block_size)
        per_seat = -(-self.max_model_len // self._block_size)
        room = int(free * (share if num_blocks is None else self._default_memory_share))
        if seat_bytes:
            self._seats = min(self._seats, max(room // (seat_bytes + per_seat * block_bytes), 1))
        fitting = min((room - self._seats * seat_bytes) // block_bytes, self._seats * per_seat)
        blocks = fitting if num_blocks is None else num_blocks
        if blocks < 1 or blocks * block_bytes > free:
            raise accel.InvalidInputError(
                f"the cache does not fit: {free >> 20} MiB are free, and a block takes "
                f"{block_bytes >> 10} KiB; change memory_share or num_blocks"
            )
        return blocks

    def _sized_backend(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        return self._backend_for(dataclasses.replace(spec, block_size=self._block_size))

    def submit(
        self,
        prompt: Sequence[int] | None = None,
        *,
        features: torch.Tensor | None = None,
        language: str | None = None,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Collection[int] | None = None,
    ) -> Request:
        """Queue a request. One that could never fit is refused, and the others go on.

        Args:
            prompt: token ids. Whisper makes its own by default.
            features, language: for Whisper: `[mel bins, frames]`, and a code such as "en".
            max_tokens: by default, all that there is room for.
            temperature: 0 is greedy.
            stop_tokens: by default the model's own.
        """
        model = self._model
        ids = None if prompt is None else checked_ids("prompt", prompt, model.vocabulary)
        ids, unseen, features = model.start(ids, features, language)
        room = self.max_model_len - len(ids) - unseen
        wanted = max(room, 1) if max_tokens is None else validate.integer("max_tokens", max_tokens)
        if wanted > room:
            raise accel.InvalidInputError(
                f"a prompt of {len(ids) + unseen} tokens and {wanted} more can never fit: the "
                f"model and the cache allow {self.max_model_len} in all"
            )
        if isinstance(stop_tokens, set | frozenset):
            stop_tokens = list(stop_tokens)
        stops = model.stop_tokens if stop_tokens is None else stop_tokens
        stops = set(checked_ids("stop_tokens", stops, model.vocabulary))
        sampling = _sampling(temperature, top_k, top_p)
        seed = None if seed is None else validate.integer("seed", seed, least=0)
        request = Request(ids, unseen, wanted, stops, sampling, features, seed)
        self._scheduler.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """Its blocks are freed at once. A finished request stays as it is."""
        if getattr(request, "finish_reason", None) is None:
            if request not in (*self._scheduler.running, *self._scheduler.waiting):
                raise accel.InvalidInputError(f"{request!r} is not one of this worker's requests")
            self._finish(request, "cancelled")

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def stream(self) -> Iterator[tuple[Request, int]]:
        """Each token as it comes, until all is done. Submit and cancel meanwhile as you like."""
        while self.is_busy:
            for request, token in self.step():
                if request.finish_reason != "cancelled":
                    yield request, token

    def run(self) -> None:
        """Until every request is finished."""
        while self.is_busy:
            self.step()

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, int]]:
        """Launch a step, and give the tokens of the one before, so the device never waits."""
        previous = self._in_flight
        try:
            launched = self._launch(self._scheduler.next_step())
            if previous:
                previous.done.synchronize()
        except BaseException:
            self._scheduler.start_over()
            raise
        self._in_flight = launched
        produced = self._collect(previous) if previous else []
        for row, request in enumerate(launched.requests if launched else ()):
            request._ids.append(~row)
        return produced

    def _launch(self, chunks: list[Chunk]) -> _InFlight | None:
        requests: list[Request] = []
        rows = []
        for group in self._model.split(chunks, self._scheduler.tables) if chunks else ():
            ends = [i for i, (r, _) in enumerate(group) if r._cached == len(r._ids)]
            logits = self._forward(group)
            if len(ends) < len(group):
                logits = logits[on_device(ends, self.device)]
            ended = [group[i][0] for i in ends]
            rows.append(self._model.constrain(logits, ended))
            requests += ended
        if not requests:
            return None
        logits = rows[0] if len(rows) == 1 else torch.cat(rows)
        tokens = sample(logits, [request._next_sampling() for request in requests])
        on_host = tokens.to("cpu", non_blocking=self._reads_later)
        return _InFlight(requests, tokens, on_host, self.platform.record_device_event(self.device))

    def _forward(self, group: list[Chunk]) -> torch.Tensor:
        """`[sequences, vocabulary]`: the logits of each chunk's last token."""
        plans = self._model.plan(self._model.batches(group, self._scheduler.tables))
        return self._model.run(self._input_ids(group), plans, group)

    def _input_ids(self, group: list[Chunk]) -> torch.Tensor:
        listed = [i for r, count in group for i in r._ids[r._cached - count : r._cached]]
        if self._in_flight is None or min(listed) >= 0:
            return on_device(listed, self.device)
        latest = self._in_flight.on_device
        if listed == [~row for row in range(len(latest))]:  # the same requests go on
            return latest
        ids = on_device(listed, self.device)
        return torch.where(ids < 0, latest[(~ids).clamp(min=0)], ids)

    def _collect(self, step: _InFlight) -> list[tuple[Request, int]]:
        produced = []
        for request, token in zip(step.requests, step.on_host.tolist(), strict=True):
            if request.finish_reason:  # it stopped while this step was already on its way
                continue
            request._ids[-1] = token
            if len(request._ids) > request._first_output:
                request.tokens.append(token)
                produced.append((request, token))
                if token in request._stop_tokens:
                    self._finish(request, "stop")
                elif len(request._ids) == request._most_ids:
                    self._finish(request, "length")
        return produced

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self._scheduler.remove(request)

    def warm_up(self) -> None:
        """Run every kind of attention that the model has, so that nothing compiles later."""
        if self.is_busy:
            raise accel.InvalidInputError("warm_up must come before any request, or after all")
        self._model.warm_up()
        for temperature in (0, 1):
            for arguments in self._model.sample_requests(self.max_model_len):
                self.submit(**arguments, temperature=temperature, stop_tokens=())
            self.run()
        self._scheduler.start_over()


def _sampling(temperature: float, top_k: int | None, top_p: float) -> Sampling | None:
    if validate.real("temperature", temperature) < 0:
        raise accel.InvalidInputError(f"temperature must be 0 or more, got {temperature}")
    if not 0 < validate.real("top_p", top_p) <= 1:
        raise accel.InvalidInputError(f"top_p must be above 0 and up to 1, got {top_p}")
    top_k = None if top_k is None else validate.integer("top_k", top_k)
    return Sampling(temperature, top_k, top_p) if temperature else None
