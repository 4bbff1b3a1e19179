"""Run a pipeline of real models: chat, transcribe, embed, speech-chat, or a stage config file."""

import argparse
import sys
from typing import Any

from accel.utils.report import Report, printable

SHOWN_NUMBERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pipeline", metavar="NAME_OR_FILE")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a text, or an audio file")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of the last stage's replies")
    parser.add_argument("--dtype", help="fp16, bf16 or fp32")
    parser.add_argument("--model", metavar="ID_OR_FOLDER", help="in place of the config's")


def run(args: argparse.Namespace) -> Report:
    from accel.runtime import Pipeline  # it imports transformers, which other commands never need

    is_watched = sys.stderr.isatty()
    _quieten_transformers(is_watched)
    options = {"max_tokens": args.max_tokens, "dtype": args.dtype, "model": args.model}
    results = Pipeline(args.pipeline, **options).run(args.inputs, progress=is_watched)
    for number, result in enumerate(results, 1):
        if remark := result.error or (result.is_cut and "the output stops at the limit of tokens"):
            print(f"accel: input {number}: {printable(remark)}", file=sys.stderr)
    data = {
        "outputs": [result.output for result in results],
        "errors": [result.error for result in results],
        "cut": [result.is_cut for result in results],
    }
    labels = [f"[{number}] " * (len(results) > 1) for number in range(1, len(results) + 1)]
    shown = [
        label + _shown(r.output) for label, r in zip(labels, results, strict=True) if not r.error
    ]
    return Report(data, "\n".join(shown), exit_code=int(any(data["errors"])))


def _quieten_transformers(keeps_progress: bool) -> None:
    from transformers import logging

    logging.set_verbosity_error()
    if not keeps_progress:
        logging.disable_progress_bar()


def _shown(output: Any) -> str:
    if isinstance(output, str):
        return "\n".join(map(printable, output.expandtabs().split("\n")))
    numbers = " ".join(f"{number:.4f}" for number in output[:SHOWN_NUMBERS])
    return f"{numbers} ... ({len(output)} numbers; --json gives all)"
