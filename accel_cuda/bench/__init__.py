"""How `accel bench` times on an NVIDIA GPU. Its peers are called directly, through no adapter."""

import statistics
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import torch

from accel.plugin import Bench, Feature, Peer
from accel_cuda.bench import flash, flashinfer, pytorch

HEAD_START_CYCLES = 1_000_000  # the GPU idles this long, so that the host's time is not counted
VLLM_FEATURES = Feature.FP8_CACHE, Feature.LATENT, Feature.SINKS
FLASHINFER_KINDS = "fa2", "fa3", "decode", "xqa", "mixed", "cascade", "mla"


class CudaBench(Bench):
    repeats = 21
    rounds = 2
    is_accelerator = True
    peer_features: ClassVar[Mapping[str, Collection[Feature]]] = {
        "torch-flex": (Feature.BLOCK_MASK,),
        "vllm-fa3": VLLM_FEATURES,
        "vllm-fa3-graph": VLLM_FEATURES,
        "flashmla": (Feature.LATENT, Feature.KEY_INDICES),
        "flashinfer-fa2": (Feature.FP8_CACHE, Feature.TREE_MASK),
        "flashinfer-decode": (Feature.FP8_CACHE,),
        "flashinfer-xqa": (Feature.FP8_CACHE,),
        "flashinfer-mla": (Feature.LATENT,),
    }
    compiling_peers = ("torch-flex", "flash-attn-4", *(f"flashinfer-{x}" for x in FLASHINFER_KINDS))

    def peers(self) -> Mapping[str, Peer]:
        machine = self.platform.get_machine()
        working = {package.name for package in machine.packages if not package.fault}
        is_hopper = machine.capability == (9, 0)
        # Each peer, and the package that it needs.
        anywhere: dict[str, tuple[Peer, str]] = {
            "torch-cudnn": (pytorch.cudnn, "cudnn"),
            "torch-varlen": (pytorch.variable_length, "torch"),
            "torch-flex": (pytorch.flex, "torch"),
            "flash-attn-4": (flash.version_4, "flash-attn-4"),
            "flashinfer-fa2": (partial(flashinfer.prefill, "fa2"), "flashinfer"),
            "flashinfer-decode": (flashinfer.decode, "flashinfer"),
            "flashinfer-mixed": (flashinfer.mixed, "flashinfer"),
            "flashinfer-cascade": (flashinfer.cascade, "flashinfer"),
        }
        on_hopper: dict[str, tuple[Peer, str]] = {
            **{name: (partial(flash.dense, name), name) for name in ("flash-attn-3", "fa3-fwd")},
            "vllm-fa3": (partial(flash.vllm, 0), "vllm-flash-attn-3"),
            "vllm-fa3-graph": (partial(flash.vllm, flash.GRAPH_SPLITS), "vllm-flash-attn-3"),
            "flashmla": (flash.mla, "vllm-flash-attn-3"),  # the same builds of vLLM have it
            "flashinfer-fa3": (partial(flashinfer.prefill, "fa3"), "flashinfer"),
            "flashinfer-xqa": (flashinfer.xqa, "flashinfer"),
            "flashinfer-mla": (flashinfer.mla, "flashinfer"),
        }
        offered = anywhere | (on_hopper if is_hopper else {})
        here = {name: peer for name, (peer, package) in offered.items() if package in working}
        return {**super().peers(), **here}

    def device_us(self, call: Callable[[], Any]) -> float:
        """Each call starts with nothing of its own in the L2 cache."""
        call()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times = []
        for _ in self.turns():
            self._larger_than_l2.sum()
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
            call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return float(statistics.median(times) * 1e3)

    @cached_property
    def _larger_than_l2(self) -> torch.Tensor:
        return torch.zeros(torch.cuda.get_device_properties().L2_cache_size, device="cuda")
