"""What one attention layer asks of a Gaudi card, counted on the stand-in.

Run it with `ACCEL_SIMULATE=hpu`. A fused kernel or a compiled graph is one launch; a view is none.
"""

import dataclasses
import importlib
import inspect
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel

aten = torch.ops.aten
GATHERS = aten.index_select, aten.index, aten.gather
WAITS = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
LLAMA: dict[str, Any] = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}
LATENT = {"num_heads": 16, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512}
DECODE, PREFILL = ([1] * 64, [2000] * 64), ([250] * 4, [250] * 4)
CASES: dict[str, tuple[dict[str, Any], tuple[list[int], list[int]]]] = {
    "decode, 1 x 2,000 keys": (LLAMA, ([1], [2000])),
    "decode, 64 x 2,000 keys": (LLAMA, DECODE),
    "decode, 64 x 2,000, sinks": (LLAMA | {"has_sinks": True}, DECODE),
    "decode, 64 x 2,000, fp8 cache": (LLAMA | {"kv_dtype": torch.float8_e4m3fn}, DECODE),
    "decode, 64 x 2,000, latent": (LATENT | {"latent": True}, DECODE),
    "prefill, 4 x 250 tokens": (LLAMA, PREFILL),
    "prefill, 4 x 250, sinks": (LLAMA | {"has_sinks": True}, PREFILL),
}


@dataclasses.dataclass
class Counts:
    launches: int = 0
    gathered_bytes: int = 0
    float32_bytes: int = 0  # made by casts, outside the vendor's kernels
    waits: int = 0


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self._last_launch = Counts(), None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or `torch.compile` would stand aside while it counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, counts, launch = func(*args, **(kwargs or {})), self.counts, _launch_in_progress()
        if launch is not None:
            counts.launches += launch is not self._last_launch
            self._last_launch = launch  # type: ignore[assignment]
            if launch.f_code.co_name == "apply":  # the stand-in's own arithmetic
                return result
        elif not func.is_view and func.overloadpacket is not aten._unsafe_view:
            counts.launches += 1
        if func.overloadpacket in GATHERS:
            counts.gathered_bytes += result.nbytes
        elif func.overloadpacket is aten._to_copy and result.dtype is torch.float32:
            counts.float32_bytes += result.nbytes
        else:
            counts.waits += any(tag in func.tags for tag in WAITS)
        return result


def _launch_in_progress() -> FrameType | None:
    """The stand-in's call of a kernel or of a graph, if this operator is a part of one."""
    frame = inspect.currentframe()
    while frame is not None:
        is_stand_in = frame.f_globals.get("__name__", "").startswith("accel_hpu.standin")
        if is_stand_in and frame.f_code.co_name in ("apply", "launch_graph"):
            break
        frame = frame.f_back
    return frame


def count_layer(
    backend: accel.AttentionBackend, query_lens: list[int], kv_lens: list[int]
) -> Counts:
    """Of a layer after the first, with its cache write. Its result is checked against REFERENCE."""
    spec, width = backend.spec, -(-max(kv_lens) // backend.block_size)
    tables = torch.arange(len(kv_lens) * width).view(-1, width)
    batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables)
    plan, cache = backend.plan(batch), backend.new_cache(tables.numel())
    for store in (cache.key, cache.value):
        if store is not None:
            store.copy_(torch.randn(store.shape, dtype=spec.dtype))
    q, k, v = (
        torch.randn(plan.num_tokens, heads, spec.head_size, dtype=spec.dtype)
        for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
    )
    inputs = q, k, None if cache.value is None else v, cache
    sinks = torch.randn(spec.num_heads) if spec.has_sinks else None
    metrics = importlib.import_module("habana_frameworks.torch.hpu.metrics")
    with metrics.metric_localcontext("graph_compilation"):  # here, tensors deny being on the host
        plan.run(*inputs, sinks=sinks)
        with Counter() as counter:
            out = plan.run(*inputs, sinks=sinks)

    # The last sequence alone, as float64 over all of them would take minutes.
    last = accel.Batch(query_lens=query_lens[-1:], kv_lens=kv_lens[-1:], block_tables=tables[-1:])
    rows = slice(sum(query_lens[:-1]), sum(query_lens))
    same_blocks = dataclasses.replace(spec, block_size=backend.block_size)
    reference = accel.get_platform("cpu").get_attn_backend(same_blocks, "REFERENCE").plan(last)
    expected = reference.run(q[rows], None, None, cache, sinks=sinks)
    torch.testing.assert_close(out[rows], expected, atol=2e-2, rtol=2e-2)
    return counter.counts


def main() -> None:
    known = {field.name for field in dataclasses.fields(accel.AttentionSpec)}
    print(f"{'layer':32}launches  MiB gathered  MiB cast to float32  host waits")
    for name, (fields, lengths) in CASES.items():
        if fields.keys() <= known:  # so that it can count an earlier release too
            spec = accel.AttentionSpec(
                attn_type="decoder", layout="paged", dtype=torch.bfloat16, **fields
            )
            found = count_layer(
                accel.get_platform("hpu").get_attn_backend(spec, "HPU_ATTN"), *lengths
            )
            sizes = f"{found.gathered_bytes / 2**20:14.1f}{found.float32_bytes / 2**20:21.1f}"
            print(f"{name:32}{found.launches:8}{sizes}{found.waits:12}")


if __name__ == "__main__":
    main()
