"""The autoregressive worker: continuous batching over the paged cache."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import accel
from accel.attn.spec import KV_DTYPES, checked_dtype
from accel.runtime.models.decoder import Decoder
from accel.runtime.models.fusing import operators_for, plain_linear
from accel.runtime.models.layers import Plans, on_device, padded_rows, refusing_on_failure
from accel.runtime.models.loading import load_decoder
from accel.runtime.models.whisper import Whisper
from accel.runtime.request import Request, Sampling
from accel.runtime.sampling import sample
from accel.runtime.scheduler import Scheduler
from accel.runtime.worker import MAX_NUM_SEQS, Model, Priority, Worker, checked_ids
from accel.utils import validate

HOST_MEMORY_SHARE = 0.1  # a host's memory has other users
Chunk = tuple[Request, int]  # a request, and how many of its tokens this step computes
GREEDY = Sampling(1.0, 1, 1.0)  # the same token as argmax, through the sampling operators


class _InFlight(NamedTuple):
    """A step that was launched, and whose tokens the host has not read."""

    rows: dict[Request, int]  # where each request's token is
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
        kv_dtype: `torch.float8_e4m3fn` or `torch.int8`, for a cache of 8 bits.
    """

    # Hooks for a platform's worker; docs/runtime.md lists them all.
    device_memory_share = HOST_MEMORY_SHARE
    non_blocking_copies = False  # whether an event can wait for a copy to the host
    linear = staticmethod(plain_linear)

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
        kv_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(platform, device, token_budget, op_priority)
        self.max_sequences = validate.integer("max_sequences", max_sequences, most=MAX_NUM_SEQS)
        if memory_share is not None and num_blocks is not None:
            raise accel.InvalidInputError("give memory_share or num_blocks, not both")
        share = self._default_memory_share if memory_share is None else memory_share
        if not 0 < validate.real("memory_share", share) <= 1:
            raise accel.InvalidInputError(f"memory_share must be above 0 and up to 1, got {share}")
        if num_blocks is not None:
            num_blocks = validate.integer("num_blocks", num_blocks)
        if kv_dtype is not None:
            checked_dtype("kv_dtype", kv_dtype, KV_DTYPES)

        loaded = load_decoder(model, dtype, self.platform, self.device)
        kind = Whisper if loaded.config.model_type == "whisper" else Decoder
        with refusing_on_failure(type(loaded).__name__):
            self._model = kind(loaded, self.platform, operators_for(self._op_priority, self.linear))
        del loaded
        if kv_dtype is not None:
            self._model.layers.quantize(kv_dtype)
        self.encoder_len: int = self._model.encoder_len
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
        self._model.allocate(self._sized_backend, self._num_blocks, self.max_sequences)
        self._scheduler = Scheduler(
            num_blocks=self._num_blocks,
            block_size=self._block_size,
            max_num_seqs=self.max_sequences,
            token_budget=self.token_budget,
            max_len=self.max_model_len,
            caches_prefixes=kind is Decoder,  # Whisper's keys depend on the audio too
        )
        self._static = self.get_static_shapes(list(self._model.layers.backends.values()))
        self._in_flight: _InFlight | None = None
        self._unreported: dict[Request, int] = {}  # the first token that `step` has not returned
        self._needs_recovery = False

    @property
    def _default_memory_share(self) -> float:
        return HOST_MEMORY_SHARE if self.device.type == "cpu" else self.device_memory_share

    def _size_cache(self, share: float, num_blocks: int | None) -> int:
        """The number of blocks. Lowers `max_sequences` to fit the cross-attention cache."""
        self.platform.empty_cache()
        free = self.platform.get_free_memory(self.device)
        block_bytes, slot_bytes = self._model.cache_bytes(self._block_size)
        per_slot = -(-self.max_model_len // self._block_size)
        room = int(free * (share if num_blocks is None else self._default_memory_share))
        if slot_bytes:
            self.max_sequences = min(
                self.max_sequences, max(room // (slot_bytes + per_slot * block_bytes), 1)
            )
        fitting = min(
            (room - self.max_sequences * slot_bytes) // block_bytes, self.max_sequences * per_slot
        )
        blocks = fitting if num_blocks is None else num_blocks
        if blocks < 1 or blocks * block_bytes > free:
            raise accel.InvalidInputError(
                f"the cache does not fit: {free >> 20} MiB are free, and a block takes "
                f"{block_bytes >> 10} KiB; change memory_share or num_blocks"
            )
        return blocks

    def _sized_backend(self, spec: accel.AttentionSpec) -> accel.AttentionBackend:
        return self.get_attn_backend(dataclasses.replace(spec, block_size=self._block_size))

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
        with self._transaction():
            self._scheduler.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """Frees the request's blocks at once. A finished request stays as it is."""
        if getattr(request, "finish_reason", None) is not None:
            return
        if not isinstance(request, Request) or request not in self._scheduler.requests:
            raise accel.InvalidInputError(f"{request!r} is not one of this worker's requests")
        with self._transaction():
            self._unreported.pop(request, None)
            self._finish(request, "cancelled")

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.requests or self._unreported)

    def stream(self) -> Iterator[tuple[Request, int]]:
        """Each token as it comes, until all is done. Submit and cancel meanwhile as you like."""
        while self.is_busy:
            for request, token in self.step():
                if request.finish_reason != "cancelled":
                    yield request, token

    def run(self) -> None:
        """Step until every request is finished."""
        while self.is_busy:
            self.step()

    @torch.inference_mode()
    def step(self) -> list[tuple[Request, int]]:
        """Launch a step, and give the tokens of the one before, so the device never waits.

        After any exception, Ctrl-C included, the next call goes on with every request.
        """
        with self._transaction():
            previous, self._in_flight = self._in_flight, self._launch(self._scheduler.next_step())
            if previous:
                self._collect(previous)
            for request, row in self._in_flight.rows.items() if self._in_flight else ():
                request._ids.append(~row)
        unreported = self._unreported
        produced = [(r, token) for r, first in unreported.items() for token in r.tokens[first:]]
        try:
            self._unreported = {}
            return produced
        except KeyboardInterrupt:
            self._unreported = unreported
            raise

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Ctrl-C can stop a block at any line, so the next block rebuilds what it left."""
        if self._needs_recovery:
            self._recover()
        self._needs_recovery = True
        yield
        self._needs_recovery = False

    def _recover(self) -> None:
        """Keeps each request's prompt and `tokens`, and has the rest recomputed."""
        self._in_flight = None
        self._scheduler.reset()
        for request in list(self._scheduler.requests):
            request._roll_back()
            self._finish_if_done(request)

    def _launch(self, chunks: list[Chunk]) -> _InFlight | None:
        rows: dict[Request, int] = {}
        passes: list[torch.Tensor] = []
        for group in self._model.split(chunks, self._scheduler.tables) if chunks else ():
            requests, first = [request for request, _ in group], sum(map(len, passes))
            # A chunk that ends inside its prompt gives no token.
            rows |= {r: row for row, r in enumerate(requests, first) if r._cached == len(r._ids)}
            samplings = [r._next_sampling() if r in rows else None for r in requests]
            passes.append(self._sample(self._forward(group), requests, samplings))
        if not rows:
            return None
        if self._static:  # joining them on the device would compile
            tokens = on_host = torch.tensor([token for each in passes for token in each.tolist()])
        else:
            tokens = passes[0] if len(passes) == 1 else torch.cat(passes)
            on_host = tokens.to("cpu", non_blocking=self.non_blocking_copies)
        return _InFlight(rows, tokens, on_host, self.platform.record_device_event(self.device))

    def _forward(self, group: list[Chunk]) -> torch.Tensor:
        """The logits of each chunk's last token. With static shapes, rows of padding follow."""
        plans = self._model.plan(self._model.batches(group, self._scheduler.tables))
        if not self._static:
            return self._model.run(self._input_ids(group), plans, group)
        latest = self._in_flight.on_host.tolist() if self._in_flight else []
        ids = [i if i >= 0 else latest[~i] for i in _scheduled_ids(group)]
        return self._forward_padded(ids, plans, [request for request, _ in group])

    def _forward_padded(
        self, ids: list[int], plans: Plans, requests: list[Request]
    ) -> torch.Tensor:
        assert self._static
        padded = on_device(ids + [0] * (padded_rows(len(ids), plans) - len(ids)), self.device)
        rows = self._static.last_token_indices(next(iter(plans.values())))
        logits = self._model.logits(padded, plans, rows, requests)
        self._static.flush()
        return logits

    def _input_ids(self, group: list[Chunk]) -> torch.Tensor:
        """Takes the last step's tokens from the device, since the host has not read them yet."""
        listed = _scheduled_ids(group)
        if self._in_flight is None or min(listed) >= 0:
            return on_device(listed, self.device)
        latest = self._in_flight.on_device
        if listed == [~row for row in range(len(latest))]:  # the same requests go on
            return latest
        ids = on_device(listed, self.device)
        return torch.where(ids < 0, latest[(~ids).clamp(min=0)], ids)

    def _sample(
        self, logits: torch.Tensor, requests: list[Request], samplings: list[Sampling | None]
    ) -> torch.Tensor:
        padding = len(logits) - len(requests)
        logits = self._model.constrain(logits, requests + requests[:1] * padding)
        if not self._static:
            return sample(logits, samplings)
        filler = GREEDY if any(samplings) else None  # all rows are drawn or none: two shapes
        tokens = sample(logits, [each or filler for each in samplings] + [filler] * padding)
        self._static.flush()
        return tokens

    def _collect(self, step: _InFlight) -> None:
        step.done.synchronize()
        tokens = step.on_host.tolist()
        for request, row in step.rows.items():
            if request.finish_reason:  # it finished after this step was launched
                continue
            request._ids[-1] = tokens[row]
            if len(request._ids) > request._first_output:
                self._unreported.setdefault(request, len(request.tokens))
                request.tokens.append(tokens[row])
                self._finish_if_done(request)

    def _finish_if_done(self, request: Request) -> None:
        if request.finish_reason:
            self._scheduler.remove(request)
        elif request.tokens and request.tokens[-1] in request._stop_tokens:
            self._finish(request, "stop")
        elif len(request._ids) == request._max_len:
            self._finish(request, "length")

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = request.finish_reason or reason
        self._scheduler.remove(request)

    def warm_up(self) -> None:
        """Run every kind of attention that the model has, so that nothing compiles later."""
        if self.is_busy:
            raise accel.InvalidInputError("warm_up must come before any request, or after all")
        if self._static:
            self._warm_up_buckets()
        else:
            self._model.warm_up()
        try:
            for temperature in (0, 1):
                for arguments in self._model.sample_requests(self.max_model_len):
                    self.submit(**arguments, temperature=temperature, stop_tokens=())
                self.run()
        finally:  # the user must never see these requests or their cached blocks
            self._scheduler.requests.clear()
            self._unreported.clear()
            self._recover()

    @torch.inference_mode()
    def _warm_up_buckets(self) -> None:
        """Runs the whole model, and sampling, on each bucket."""
        assert self._static
        dummy = [Request([0], 0, 1, (), None, None)]
        for listed in self._static.warm_up_plans():
            plans = dict(zip(self._model.layers.backends, listed, strict=True))
            logits = self._forward_padded([0] * listed[0].num_tokens, plans, dummy)
            for sampling in (None, GREEDY):
                self._sample(logits, dummy, [sampling])


def _scheduled_ids(group: list[Chunk]) -> list[int]:
    return [i for r, count in group for i in r._ids[r._cached - count : r._cached]]


def _sampling(temperature: float, top_k: int | None, top_p: float) -> Sampling | None:
    if validate.real("temperature", temperature) < 0:
        raise accel.InvalidInputError(f"temperature must be 0 or more, got {temperature}")
    if not 0 < validate.real("top_p", top_p) <= 1:
        raise accel.InvalidInputError(f"top_p must be above 0 and up to 1, got {top_p}")
    top_k = None if top_k is None else validate.integer("top_k", top_k)
    return Sampling(temperature, top_k, top_p) if temperature else None
