"""The flags that spell an `AttentionSpec`."""

import argparse

from accel.attn.spec import AttentionSpec, parse_dtype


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
    layer.add_argument("--mask", action="store_true", help="it takes a mask")
    layer.add_argument("--sinks", action="store_true", help="it takes sinks")
    layer.add_argument("--lse", action="store_true", help="it returns the log-sum-exp")
    layer.add_argument("--grad", action="store_true", help="it needs gradients")


def spec_of(args: argparse.Namespace) -> AttentionSpec:
    return AttentionSpec(
        attn_type=args.type,
        layout=args.layout,
        num_heads=args.heads,
        num_kv_heads=args.kv_heads,
        head_size=args.head_size,
        value_head_size=args.value_head_size,
        dtype=parse_dtype(args.dtype),
        scale=args.scale,
        window=args.window,
        softcap=args.softcap,
        block_size=args.block_size,
        has_mask=args.mask,
        has_sinks=args.sinks,
        return_lse=args.lse,
        requires_grad=args.grad,
    )


def names(text: str) -> list[str]:
    """A comma-separated list, in lower case."""
    return [name for part in text.split(",") if (name := part.strip().lower())]
