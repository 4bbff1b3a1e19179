"""The flags that several commands share."""

import argparse
import os
from typing import TYPE_CHECKING, Any

from accel.attn.spec import AttentionSpec, with_dtypes
from accel.cli.terminal import quieten_transformers, waiting
from accel.errors import InvalidInputError
from accel.platform.base import OmniPlatform
from accel.utils import validate
from accel.utils.host import host_memory

if TYPE_CHECKING:
    from accel.runtime.models.kinds import Kind

REQUIRED = ("--type", "--layout", "--heads", "--head-size")
# Each flag and its field in a spec.
FIELDS = {
    "type": "attn_type",
    "heads": "num_heads",
    "kv_heads": "num_kv_heads",
    "lse": "return_lse",
    "grad": "requires_grad",
    **{name: f"has_{name}" for name in ("mask", "sinks", "key_indices", "spans", "alibi")},
    **{name: name for name in ("layout", "head_size", "value_head_size", "dtype", "scale")},
    **{name: name for name in ("window", "softcap", "block_size", "kv_dtype", "matmul_dtype")},
    **{name: name for name in ("latent", "window_in_spans", "chunk", "sparse_block")},
}
SERVING_FLAGS = ("--dtype", "--kv-dtype", "--matmul-dtype", "--block-size", "--mask", "--lse")
MAX_JOBS = 16
JOB_BYTES = 4 << 30  # of the host's memory, and of the device's


def add_spec_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="ID_OR_FOLDER", help="each kind of layer in it; no weights are loaded"
    )
    layer = parser.add_argument_group("or one attention layer", f"It needs {', '.join(REQUIRED)}.")
    layer.add_argument("--type", help="decoder, encoder or encoder_decoder")
    layer.add_argument("--layout", help="dense, packed or paged")
    layer.add_argument("--heads", type=int)
    layer.add_argument("--kv-heads", type=int)
    layer.add_argument("--head-size", type=int)
    layer.add_argument("--value-head-size", type=int)
    layer.add_argument("--dtype", help="fp16, bf16 (the default), fp32 or fp64")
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
    given = _given(args)
    if missing := [flag for flag in REQUIRED if flag not in given]:
        raise InvalidInputError(f"give --model, or else {', '.join(missing)}")
    return AttentionSpec(**_fields({"--dtype": "bf16", **given}))


def kinds_of_model(args: argparse.Namespace) -> "tuple[list[Kind], str | None]":
    """The layers of `--model`, and why its config alone was read, if it was."""
    if unfit := [flag for flag in _given(args) if flag not in SERVING_FLAGS]:
        raise InvalidInputError(
            f"{unfit[0]} comes from the model; with --model give only {', '.join(SERVING_FLAGS)}"
        )
    fields = _fields(_given(args))
    with waiting(f"reading {args.model}"):
        from accel.runtime.models.kinds import kinds_of  # it imports transformers

        quieten_transformers(keeps_progress=False)
        return kinds_of(args.model, fields)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    values = {f"--{name.replace('_', '-')}": getattr(args, name) for name in FIELDS}
    return {
        flag: value for flag, value in values.items() if value is not None and value is not False
    }


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    return with_dtypes({FIELDS[flag[2:].replace("-", "_")]: value for flag, value in given.items()})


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
