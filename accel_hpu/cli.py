"""Fit Gaudi buckets to a log of prompt lengths, and compare their cost with the vendor's.

The log has one length a line, or is a CSV, JSON or JSON Lines file with a column of them.
"""

import argparse
import dataclasses
import os
import shlex
from pathlib import Path

from accel import InvalidInputError
from accel.plugin import Report, files, printable, table

MAX_LOG_BYTES = 64 << 20
LIMITS = {
    "max_tokens": "the most tokens in a pass",
    "max_prompts": "the most prompts in a pass",
    "max_model_len": "the most tokens in a sequence",
    "max_sequences": "the most sequences in a decode pass",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, help="the prompt lengths, in tokens")
    parser.add_argument("-o", "--output", type=Path, help="the bucket file to write")
    parser.add_argument("--count", type=int, default=12, help="the most row lengths (default 12)")
    parser.add_argument("--column", help="the column or key that holds the lengths")
    for name, meaning in LIMITS.items():
        option, variable = "--" + name.replace("_", "-"), f"ACCEL_HPU_{name.upper()}"
        parser.add_argument(option, type=int, metavar="N", help=f"{meaning}, over {variable}")


def run(args: argparse.Namespace) -> Report:
    from accel_hpu.bucketing import BucketError, Settings, fit, format_buckets, score, strategies
    from accel_hpu.bucketing.length_log import parse_lengths
    from accel_hpu.bucketing.settings import check_size

    text = files.read_text(args.log, MAX_LOG_BYTES)
    if args.output and files.is_same_file(args.output, args.log):
        raise InvalidInputError(
            f"--output {args.output} would overwrite the log; name another file"
        )
    limits = {name: getattr(args, name) for name in LIMITS if getattr(args, name) is not None}
    try:
        settings = dataclasses.replace(Settings.from_variables(os.environ), **limits)
        lengths = parse_lengths(text, str(args.log), args.column)
        known, unseen = fit.sample_steps(lengths, settings)
        fitted = fit.fit_lengths(known, check_size("--count", args.count), settings)
        scores = score.compare(unseen, fitted, settings)
    except BucketError as error:
        raise InvalidInputError(str(error)) from None

    rows = [
        (
            name,
            each.shapes,
            f"{each.flops:.3f}",
            f"{each.tokens:.3f}",
            f"{each.passes_per_prompt:.2f}",
        )
        for name, each in scores.items()
    ]
    is_held_out = len(lengths) >= fit.LEAST_TO_HOLD_OUT
    scored = "prompts left out of" if is_held_out else "the prompts of"
    lines = [
        f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens. Modelled cost over "
        f"the unpadded ideal, on {scored} the fit:",
        "",
        table(("scheme", "shapes", "FLOPs", "tokens", "passes a prompt"), rows),
        "",
        f"Fitted row lengths: {' '.join(map(str, fitted))}",
    ]
    if chunked := sum(length > settings.max_tokens for length in lengths):
        lines.append(f"Prompts over {settings.max_tokens} tokens, counted as chunks: {chunked}")
    if args.output:
        buckets = strategies.own_prefill(settings, fitted) + strategies.own_decode(settings)
        files.write_output(args.output, format_buckets(buckets).encode())
        path = printable(shlex.quote(str(args.output)))
        lines.append(f"Wrote {len(buckets)} buckets. To use them: VLLM_BUCKETING_FROM_FILE={path}")
    else:
        lines.append("To write them as a bucket file, add --output FILE.")
    data = {
        "prompts": len(lengths),
        "tokens": sum(lengths),
        "chunked_prompts": chunked,
        "held_out": is_held_out,
        "row_lengths": fitted,
        "schemes": [{"name": name, **dataclasses.asdict(each)} for name, each in scores.items()],
        "output": args.output and str(args.output),
    }
    return Report(data, "\n".join(lines))
