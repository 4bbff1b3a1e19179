"""Run a pipeline of real models: chat, transcribe, embed, speech-chat, or a stage config file."""

import argparse
import sys
import time
from typing import Any

from accel.cli.terminal import quieten_transformers, say, waiting
from accel.utils.report import Report, printable

SHOWN_NUMBERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pipeline", metavar="NAME_OR_FILE")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a text, or an audio file")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="of the last stage's replies")
    parser.add_argument("--temperature", type=float, help="of the last stage; 0 is greedy")
    parser.add_argument("--dtype", help="fp16, bf16 or fp32")
    parser.add_argument("--model", metavar="ID_OR_FOLDER", help="in place of the config's")


def run(args: argparse.Namespace) -> Report:
    is_watched, lines = sys.stderr.isatty(), _Lines(len(args.inputs))
    options = {
        name: getattr(args, name) for name in ("max_tokens", "temperature", "dtype", "model")
    }
    with waiting(f"loading {args.pipeline}"):
        from accel.runtime import Pipeline  # it imports transformers

        quieten_transformers(keeps_progress=is_watched)
        pipeline = Pipeline(args.pipeline, **options)
    start, streams = time.perf_counter(), not getattr(args, "json", True)
    try:
        results = pipeline.run(
            args.inputs, progress=is_watched, on_text=lines.add if streams else None
        )
    finally:
        lines.end()
    seconds, tokens = time.perf_counter() - start, sum(result.tokens for result in results)
    for number, result in enumerate(results, 1):
        if remark := result.error or (result.is_cut and "the output stops at the limit of tokens"):
            say(f"accel: input {number}: {printable(remark)}", sys.stderr)
    if tokens:
        say(
            f"accel: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s",
            sys.stderr,
        )
    data = {
        "outputs": [result.output for result in results],
        "errors": [result.error for result in results],
        "cut": [result.is_cut for result in results],
        "tokens": [result.tokens for result in results],
        "tokens_per_second": tokens / seconds,
    }
    unsaid = (
        lines.line(i, r.output) for i, r in enumerate(results) if not (r.error or lines.has_begun)
    )
    return Report(data, "\n".join(unsaid), exit_code=int(any(result.error for result in results)))


class _Lines:
    """Each input's output, with its number if there are several."""

    def __init__(self, count: int) -> None:
        self._count, self.has_begun = count, False
        self._index, self._text, self._said = -1, "", 0

    def line(self, index: int, output: Any) -> str:
        return f"[{index + 1}] " * (self._count > 1) + _shown(output)

    def add(self, index: int, piece: str) -> None:
        if index != self._index:
            self.end()
        self._index, self._text, self.has_begun = index, self._text + piece, True
        line = self.line(index, self._text)
        say(line[self._said :], sys.stdout, end="")
        self._said = len(line)

    def end(self) -> None:
        if self._index >= 0:
            say("", sys.stdout)
        self._index, self._text, self._said = -1, "", 0


def _shown(output: Any) -> str:
    if isinstance(output, str):
        return "\n".join(map(printable, output.expandtabs().split("\n")))
    numbers = " ".join(f"{number:.4f}" for number in output[:SHOWN_NUMBERS])
    return f"{numbers} ... ({len(output)} numbers; --json gives all)"
