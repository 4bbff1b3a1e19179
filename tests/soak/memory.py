"""Whether memory stays flat while one plan on the device serves step after step."""

import argparse
import gc
import random
import sys
from itertools import accumulate

import psutil
import torch

import accel
from tests.support import assert_same, make_spec, random_cache, random_inputs, reference_for

ROOM = accel.Capacity(sequences=16, tokens=160, max_query_len=128, max_kv_len=2048)
KINDS_OF_STEP = 500
HOST_SLACK = 4 << 20  # the allocator's noise. Over 90,000 steps, it is 47 bytes a step.


def memory(platform):
    platform.synchronize()
    gc.collect()
    held = {"host": psutil.Process().memory_info().rss}
    if platform.is_cuda():
        held |= {"tensors": torch.cuda.memory_allocated(), "pool": torch.cuda.memory_reserved()}
    return held


def draw_lengths(rng):
    queries = [rng.choice([1, 1, 1, rng.randint(2, ROOM.max_query_len)])]
    queries += [1] * rng.randrange(ROOM.sequences)
    spare = [0] * (ROOM.sequences - len(queries))
    return queries + spare, [rng.randint(n, ROOM.max_kv_len) for n in queries] + spare


@torch.inference_mode()
def growth(platform, name, steps):
    """In bytes, from a tenth of the steps to the last, whose result is checked."""
    spec = make_spec("paged", num_heads=8, head_size=128, dtype=torch.bfloat16, block_size=16)
    backend, rng = platform.get_attn_backend(spec, name), random.Random(0)
    like, width = {"dtype": torch.int32, "device": backend.device}, ROOM.max_kv_len // 16
    drawn = [draw_lengths(rng) for _ in range(KINDS_OF_STEP)]
    rows = torch.tensor([[*accumulate(n, initial=0), *m] for n, m in drawn], **like)
    now, tables = rows[0].clone(), torch.arange(ROOM.sequences * width, **like).view(-1, width)
    starts, kv_lens = now.tensor_split([ROOM.sequences + 1])
    plan = backend.plan_on_device(
        ROOM, query_start_loc=starts, kv_lens=kv_lens, block_tables=tables
    )
    cache, slots = random_cache(backend, tables.numel()), torch.arange(ROOM.tokens).to(now.device)
    q, k, v, _ = random_inputs(backend, (ROOM.tokens,), (ROOM.tokens,))
    for step in range(steps):
        now.copy_(rows[step % KINDS_OF_STEP])
        plan.refresh()
        cache.write(k, v, slots)
        out = plan.run(q, None, None, cache)
        if step == steps // 10:
            early = memory(platform)
    late, (queries, keys) = memory(platform), drawn[step % KINDS_OF_STEP]
    fields = {"block_tables": tables.cpu(), "new_kv_lens": [0] * len(keys)}
    check = reference_for(backend).plan(accel.Batch(query_lens=queries, kv_lens=keys, **fields))
    assert_same(out[: sum(queries)], check.run(q[: sum(queries)], None, None, cache))
    return plan.backend_name, {kind: late[kind] - early[kind] for kind in late}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.soak.memory", description=__doc__)
    parser.add_argument("backends", nargs="*", default=[None], help="default: automatic choice")
    parser.add_argument("--steps", type=int, default=100_000)
    args, has_grown = parser.parse_args(arguments), False
    for name in args.backends:
        served, grown = growth(accel.current_platform, name, args.steps)
        print(f"{served}, {args.steps} steps: growth in bytes {grown}", flush=True)
        has_grown |= grown.pop("host") > HOST_SLACK or any(size > 0 for size in grown.values())
    return int(has_grown)


if __name__ == "__main__":
    sys.exit(main())
