"""A language model's perplexity through the worker's cache: unquantised, fp8 and int8."""

import argparse
import json
import math
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel
from accel.attn.spec import KV_DTYPES
from accel.runtime import ARWorker

# From the Python language reference, which every interpreter carries.
TEXTS = [topics[name] for name in ("execmodel", "objects", "exceptions", "debugger")]


def perplexity(worker: ARWorker, sequences: list[list[int]]) -> float:
    """A step's own keys are read from the cache too, so one pass measures every position."""
    model, losses = worker._model, []
    for ids in sequences:
        blocks = range(math.ceil(len(ids) / worker._block_size))
        batch = accel.Batch(query_lens=[len(ids)], kv_lens=[len(ids)], block_tables=[blocks])
        tokens = torch.tensor(ids, device=worker.device)
        logits = model.logits(tokens, model.plan({False: batch}), None, [])[: len(ids) - 1]
        losses.append(F.cross_entropy(logits.float(), tokens[1:], reduction="none"))
    return math.exp(torch.cat(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="the most from each text")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    sequences = [tokenizer(" ".join(text.split())).input_ids[: args.tokens] for text in TEXTS]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for name, kv_dtype in {"unquantised": None, **KV_DTYPES}.items():
        worker = ARWorker(model, kv_dtype=kv_dtype, max_sequences=1, max_model_len=args.tokens)
        with torch.inference_mode():
            figure = round(perplexity(worker, sequences), 3)
        print(json.dumps({"cache": name, "tokens": sum(map(len, sequences)), "perplexity": figure}))


if __name__ == "__main__":
    main()
