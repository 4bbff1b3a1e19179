"""Counts what one attention layer asks of an Ascend device. It runs anywhere, on the stand-in.

python benchmarks/ascend_counts.py
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel_npu import standin

SEQUENCES, KEYS, PREFILL, TOP_K = 8, 2048, 256, 256
PLAIN = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}
LATENT = {"num_heads": 16, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512}
LAYERS: dict[str, dict[str, Any]] = {
    "heads of 128": PLAIN,
    "heads of 256": {"num_heads": 16, "num_kv_heads": 4, "head_size": 256},
    "two-sided window": PLAIN | {"attn_type": "encoder", "window": 512},
    "chunks": PLAIN | {"chunk": 1024},
    "int8 cache": PLAIN | {"kv_dtype": torch.int8},
    "latent": LATENT | {"latent": True},
    "latent top-k": LATENT | {"latent": True, "has_key_indices": True},
}
Step = Callable[[], Any]


class TorchOperators(TorchDispatchMode):
    """Counts those that compute, and the bytes that they read out of the cache."""

    def __init__(self, stores: list[torch.Tensor]) -> None:
        super().__init__()
        self.launched = self.gathered = 0
        self._cache = {store.untyped_storage().data_ptr() for store in stores}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not func.is_view and "empty" not in func.__name__:
            self.launched += 1
            if args and self._is_cache(args[0]) and not self._is_cache(result):
                self.gathered += result.nbytes
        return result

    def _is_cache(self, x: Any) -> bool:
        return torch.is_tensor(x) and x.untyped_storage().data_ptr() in self._cache


class Layer:
    """One step of a layer over a random cache, and its right result."""

    def __init__(self, fields: dict[str, Any], sequences: int, queries: int) -> None:
        usual: dict[str, Any] = {"attn_type": "decoder", "layout": "paged", "dtype": torch.bfloat16}
        spec = accel.AttentionSpec(**usual | fields, block_size=128)
        platform, width, rows = accel.get_platform(), KEYS // 128, sequences * queries
        self.backend = platform.get_attn_backend(spec)
        self.tables = torch.randperm(sequences * width).view(sequences, width).int()
        self.lengths: dict[str, Any] = {
            "query_lens": [queries] * sequences,
            "kv_lens": [KEYS] * sequences,
        }
        self.batch = accel.Batch(**self.lengths, block_tables=self.tables)
        self.capacity = accel.Capacity(
            sequences=sequences, tokens=rows, max_query_len=queries, max_kv_len=KEYS
        )
        self.cache = self.backend.new_cache(sequences * width)
        self.stores = [store for store in (self.cache.key, self.cache.value) if store is not None]
        for store in self.stores:
            store.copy_(torch.randn(store.shape) * (1 if store.is_floating_point() else 1.5))
        self.q = torch.randn(rows, spec.num_heads, spec.head_size).bfloat16()
        new = [torch.randn(rows, *store.shape[2:]).bfloat16() for store in self.stores]
        self.inputs = self.q, new[0], new[1] if len(new) > 1 else None
        self.given = {}
        if fields.get("has_key_indices"):
            self.given["key_indices"] = torch.rand(rows, KEYS).topk(TOP_K).indices.int()
        reference = platform.get_attn_backend(spec, "REFERENCE").plan(self.batch)
        self.expected = reference.run(*self.inputs, copy.deepcopy(self.cache), **self.given)

    def run(self, plan: accel.Plan) -> Any:
        return plan.run(*self.inputs, self.cache, **self.given)

    def row(self, name: str, plan: accel.Plan, step: Step, result: Step) -> str:
        step()
        torch.testing.assert_close(result(), self.expected, atol=2e-2, rtol=2e-2)
        with standin.watch() as usage, TorchOperators(self.stores) as torchs:
            step()
        waits = usage.host_reads + sum(call.name == "synchronize" for call in usage.calls)
        counts = len(usage.operators), torchs.launched, f"{torchs.gathered / 2**20:.1f}", waits
        return f"| {name} | `{plan.backend_name}` | {' | '.join(map(str, counts))} |"


def one_layer(name: str, layer: Layer) -> str:
    plan = layer.backend.plan(layer.batch)
    return layer.row(name, plan, lambda: layer.run(plan), lambda: layer.run(plan))


def graph_update(layer: Layer) -> str:
    plan = layer.backend.plan(layer.batch, layer.capacity)
    npu = vars(torch)["npu"]
    with npu.graph(graph := npu.NPUGraph()):
        out = layer.run(plan)
    name = "`plan.update` for a graph of one layer"
    return layer.row(name, plan, lambda: plan.update(layer.batch), lambda: graph.replay() or out)


def device_refresh(layer: Layer) -> str:
    layer.run(layer.backend.plan(layer.batch))  # writes the new keys
    plan = layer.backend.plan_on_device(
        layer.capacity,
        query_start_loc=torch.arange(SEQUENCES + 1).int(),
        kv_lens=torch.full((SEQUENCES,), KEYS).int(),
        block_tables=layer.tables,
    )
    hint = accel.Batch(**layer.lengths)
    return layer.row(
        "`plan.refresh` given the lengths",
        plan,
        lambda: plan.refresh(hint),
        lambda: plan.run(layer.q, None, None, layer.cache),
    )


def main() -> None:
    os.environ.update(ACCEL_SIMULATE="npu", ACCEL_PLATFORM="npu")
    torch.manual_seed(0)
    print("| Step | Backend | Vendor's operators | torch's operators | MiB gathered | Host waits |")
    print("| --- | --- | --- | --- | --- | --- |")
    for phase, sizes in (("Decode", (SEQUENCES, 1)), ("Prefill", (1, PREFILL))):
        for name, fields in LAYERS.items():
            print(one_layer(f"{phase}, {name}", Layer(fields, *sizes)))
    print(graph_update(Layer(PLAIN, SEQUENCES, 1)))
    print(device_refresh(Layer(PLAIN, SEQUENCES, 1)))


if __name__ == "__main__":
    main()
