"""The flags that several commands share."""

import argparse
import os

from accel.attn.spec import AttentionSpec, with_dtypes
from accel.platform.base import OmniPlatform
from accel.utils import validate
from accel.utils.host import host_memory

MAX_JOBS = 16
JOB_BYTES = 4 << 30  # of the host's memory, and of the device's


def add_spec_arguments(parser: argparse.ArgumentParser) -> None:
    layer = parser.add_argument_group("the attention layer")
    layer.add_argument("--type", required=True, help="decoder, encoder or encoder_decoder")
    layer.add_argument("--layout", required=True, help="dense, packed or paged")
    layer.add_argument("--heads", type=int, required=True)
    layer.add_argument("--kv-heads", type=int)
    layer.add_argument("--head-size", type=int, required=True)
    layer.add_argument("--value-head-size", type=int)
    layer.add_argument("--dtype", default="bf16", help="fp16, bf16 (the default), fp32 or fp64")
    layer.add_argument("--scale", type=float)
    layer.add_argument("--window", type=int)
    layer.add_argument("--softcap", type=float)
    layer.add_argument("--block-size", type=int)
    layer.add_argument("--mask", action="store_true", help="it takes a mask; a tree's unless dense")
    layer.add_argument("--sinks", action="store_true", help="it takes sinks")
    layer.add_argument("--lse", action="store_true", help="it returns the log-sum-exp")
    layer.add_argument("--grad", action="store_true", help="it needs gradients")
    layer.add_argument("--kv-dtype", help="fp8 or int8: what the cache stores")
    layer.add_argument("--matmul-dtype", help="fp8 permits 8-bit products")
    layer.add_argument("--latent", action="store_true", help="the value is part of the key (MLA)")
    layer.add_argument("--key-indices", action="store_true", help="it takes each query's top keys")
    layer.add_argument("--spans", action="store_true", help="its batches have image spans")
    layer.add_argument("--window-in-spans", action="store_true", help="as in Gemma 4")
    layer.add_argument("--chunk", type=int, help="a query sees only its own chunk of this size")
    layer.add_argument("--alibi", action="store_true", help="it takes ALiBi slopes")
    layer.add_argument("--sparse-block", type=int, help="64 or 128: it takes a block mask")


def spec_of(args: argparse.Namespace) -> AttentionSpec:
    dtypes = {name: getattr(args, name) for name in ("dtype", "kv_dtype", "matmul_dtype")}
    return AttentionSpec(
        **with_dtypes(dtypes),
        attn_type=args.type,
        layout=args.layout,
        num_heads=args.heads,
        num_kv_heads=args.kv_heads,
        head_size=args.head_size,
        value_head_size=args.value_head_size,
        scale=args.scale,
        window=args.window,
        softcap=args.softcap,
        block_size=args.block_size,
        has_mask=args.mask,
        has_sinks=args.sinks,
        return_lse=args.lse,
        requires_grad=args.grad,
        latent=args.latent,
        has_key_indices=args.key_indices,
        has_spans=args.spans,
        window_in_spans=args.window_in_spans,
        chunk=args.chunk,
        has_alibi=args.alibi,
        sparse_block=args.sparse_block,
    )


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="processes that compile at once; 1 starts none"
    )


def jobs_of(args: argparse.Namespace, platform: OmniPlatform) -> int:
    """Several only on a GPU: other devices may admit one process, and the CPU compiles once."""
    if args.jobs is not None:
        return validate.integer("--jobs", args.jobs, most=os.cpu_count() or 1)
    if platform.get_torch_device().type != "cuda":
        return 1
    room = min(host_memory()[0], platform.get_free_memory()) // JOB_BYTES
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    return max(min(cores, room, MAX_JOBS), 1)


def names(text: str) -> list[str]:
    """A comma-separated list, in lower case."""
    return [name for part in text.split(",") if (name := part.strip().lower())]
