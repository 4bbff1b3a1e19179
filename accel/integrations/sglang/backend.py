"""The class that SGLang asks of an attention backend."""

import logging
from functools import cache, lru_cache, partial
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention import base_attn_backend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.cuda_graph_config import (
    Backend,
    Phase,
    check_cuda_graph_backend,
)
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode

from accel.attn.backend import AttentionBackend
from accel.attn.batch import Capacity
from accel.errors import UnsupportedError
from accel.integrations.sglang.pool import Pool
from accel.integrations.sglang.step import Step
from accel.integrations.sglang.support import check_arguments, check_batch, layer_spec, refuse
from accel.platform.detection import platform_of

KEPT_EAGER_STEPS = 128
SHORTEST_TABLE = 4096  # in tokens; shorter contexts share one capacity
logger = logging.getLogger("accel")


class AccelAttnBackend(base_attn_backend.AttentionBackend):
    """Tables are filled outside a graph, and plans are refreshed inside it."""

    def __init__(self, runner: Any) -> None:
        _check_runner(runner)
        # Other parts of SGLang read these three.
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool
        self._pool = pool = Pool(runner)
        self._draft_tokens = runner.decode_num_tokens_per_req()
        self._init_trees(runner)
        self._spec_of = partial(
            layer_spec,
            dtype=runner.dtype,
            block_size=pool.block_size,
            chunk=runner.attention_chunk_size,
            kv_dtype=pool.kv_dtype,
        )
        self._backend_for = cache(
            partial(platform_of(pool.device).get_attn_backend, device=pool.device)
        )
        self._backends: dict[tuple[RadixAttention, bool, bool], AttentionBackend] = {}
        layers = (x for x in runner.model.modules() if isinstance(x, RadixAttention))
        backends = dict.fromkeys(
            self._backend_of(layer, False, tree)
            for layer in layers
            for tree in (False, self._has_trees)
        )
        self._plans_on_host = [x.name for x in backends if not x.supports_capture]
        self.needs_cpu_seq_lens = bool(self._plans_on_host)
        self._graph_steps: dict[tuple[Capacity, bool], Step] = {}
        self._eager_step = lru_cache(KEPT_EAGER_STEPS)(partial(Step, pool))
        self.forward_metadata: Any = None
        for backend in backends:
            logger.info("accel serves SGLang's attention with %r", backend)

    def _init_trees(self, runner: Any) -> None:
        """EAGLE lays out its masks as the backend asks. N-gram drafts branch at any breadth."""
        algorithm, drafts = runner.spec_algorithm, self._draft_tokens
        self._has_trees = algorithm.is_ngram() or (
            _is_eagle(algorithm) and get_spec().speculative_eagle_topk > 1
        )
        self._verify_mask, mode = None, default_tree_mask_mode()
        if _is_eagle(algorithm):
            count, mode = runner.req_to_token_pool.size, TreeMaskMode.QLEN_ONLY
            cells = torch.zeros(count * drafts**2, dtype=torch.bool, device=self._pool.device)
            self._verify_mask = VerifyMask(cells, mode, count, is_read=self._has_trees)
        self._has_square_masks = mode == TreeMaskMode.QLEN_ONLY

    def _backend_of(
        self, layer: RadixAttention, has_sinks: bool, has_tree: bool
    ) -> AttentionBackend:
        key = layer, has_sinks, has_tree
        if (backend := self._backends.get(key)) is None:
            spec = self._spec_of(layer, has_sinks=has_sinks, has_tree=has_tree)
            backend = self._backends[key] = self._backend_for(spec)
        return backend

    # Once a step

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_idle() or not forward_batch.batch_size:
            return
        queries = self._queries(forward_batch)
        capacity = self._rounded_up(forward_batch, queries)
        self._fill(
            self._eager_step(capacity, self._has_tree(forward_batch)), forward_batch, queries
        )
        self.init_forward_metadata_in_graph(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        count, queries = forward_batch.batch_size, self._queries(forward_batch)
        if queries is None:
            raise UnsupportedError("accel's SGLang backend cannot run prefill in a full graph")
        capacity = Capacity(
            sequences=count,
            tokens=count * queries,
            max_query_len=queries,
            max_kv_len=self._pool.max_kv_len,
        )
        key = capacity, self._has_tree(forward_batch)
        if key not in self._graph_steps:
            self._graph_steps[key] = Step(self._pool, *key)
        self._fill(self._graph_steps[key], forward_batch, queries)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self.forward_metadata.refresh(forward_batch, bool(self._plans_on_host))

    def _fill(self, step: Step, batch: Any, queries: int | None) -> None:
        self.forward_metadata = step
        step.fill(batch, queries)
        step.fill_tree(getattr(batch.spec_info, "custom_mask", None), self._has_square_masks)

    def _has_tree(self, batch: Any) -> bool:
        return self._has_trees and batch.forward_mode.is_target_verify()

    def _queries(self, batch: Any) -> int | None:
        """Each sequence's count of queries, if they all have the same by the batch's mode."""
        check_batch(batch)
        mode = batch.forward_mode
        if mode.is_decode_or_idle():
            return 1
        if mode.is_target_verify():
            given = 0 if batch.spec_info is None else batch.spec_info.num_tokens_per_req
            return given if given > 0 else self._draft_tokens
        if mode.name not in ("EXTEND", "MIXED"):
            refuse({f"the forward mode {mode.name}": True})
        return None

    def _rounded_up(self, batch: Any, queries: int | None) -> Capacity:
        """Few capacities serve all eager steps, and none is much larger than its batch."""
        count, longest = _power_of_two(batch.batch_size), self._pool.max_kv_len
        tokens = _power_of_two(len(batch.out_cache_loc)) if queries is None else count * queries
        is_exact = batch.encoder_lens is None and not batch.forward_mode.is_target_verify()
        if is_exact and batch.seq_lens_cpu is not None:
            longest = min(
                longest, _power_of_two(max(int(batch.seq_lens_cpu.max()), SHORTEST_TABLE))
            )
        return Capacity(
            sequences=count, tokens=tokens, max_query_len=queries or tokens, max_kv_len=longest
        )

    # Graphs and speculation

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if self._plans_on_host:
            raise UnsupportedError(
                f"accel's {self._plans_on_host[0]} plans on the host, which a graph cannot hold; "
                "pass --disable-cuda-graph"
            )

    def init_cpu_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        refuse({"--enable-torch-compile on the CPU": True})

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    @property
    def verify_mask(self) -> VerifyMask | None:
        return self._verify_mask

    def update_verify_buffers_to_fill_after_draft(
        self, spec_info: Any, cuda_graph_bs: int | None
    ) -> None:
        """The step may have been filled while the drafts were still being made."""
        if self.forward_metadata is not None:
            self.forward_metadata.fill_tree(spec_info.custom_mask, self._has_square_masks)

    # Once a layer

    @torch.compiler.disable
    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        if others:
            check_arguments(others)
        step = self.forward_metadata
        backend = self._backend_of(layer, sinks is not None, step.tree is not None)
        spec, (cache, table) = backend.spec, self._pool.cache_of(layer)
        # Without `save_kv_cache` a decoder's keys are stored already. An encoder's would be lost.
        if k is not None and v is not None and (save_kv_cache or _is_encoder(layer)):
            # Not `write`, which refuses the slot that all of SGLang's padding shares.
            cache.store(k.to(spec.dtype), v.to(spec.dtype), step.slots(forward_batch, table))
        q = q.reshape(-1, spec.num_heads, spec.head_size)
        mask = step.tree[: len(q)] if spec.has_mask else None
        out = step.plan(backend, table).run(q, None, None, cache, mask=mask, sinks=sinks).flatten(1)
        return out if layer.out_dtype is None else out.to(layer.out_dtype)

    forward_decode = forward_mixed = forward_extend


def _check_runner(runner: Any) -> None:
    if runner.is_draft_worker:
        raise UnsupportedError(
            "SGLang runs draft models only on its own backends; "
            "name one with --speculative-draft-attention-backend, such as fa3 or triton"
        )
    algorithm, parallel = runner.spec_algorithm, get_parallel()
    is_known = algorithm.is_none() or algorithm.is_ngram() or _is_eagle(algorithm)
    refuse(
        {
            "latent attention (MLA)": runner.use_mla_backend,
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "diffusion language models": get_exec().dllm.dllm_algorithm is not None,
            "prefill in a full graph": check_cuda_graph_backend(Phase.PREFILL, Backend.FULL),
            f"speculation by {algorithm.name}": not is_known,
        }
    )


def _is_eagle(algorithm: Any) -> bool:
    """A standalone draft model goes through EAGLE's worker too."""
    return algorithm.is_eagle() or algorithm.is_standalone()


def _is_encoder(layer: RadixAttention) -> bool:
    return layer.attn_type.value == "encoder_only"


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
