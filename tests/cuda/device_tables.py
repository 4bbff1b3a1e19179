"""Checks of a backend that reads its lengths on the device, for stand-ins and for hardware."""

import math
import random

import torch

import accel
from tests.support import assert_same, random_inputs, reference_for, shuffled_tables

KINDS = {
    "plain": {},
    "sinks": {"has_sinks": True},
    "window": {"window": 20, "has_sinks": True, "return_lse": True},
    "cross": {"attn_type": "encoder_decoder", "return_lse": True},
}
SEQUENCES, MAX_KV_LEN = 6, 300


def interleaved_cache(backend, blocks, heads_first):
    """vLLM's one tensor `[blocks, kv_heads, block, 2 * size]`, in either order."""
    spec = backend.spec
    axes = [spec.num_kv_heads, backend.block_size][:: 1 if heads_first else -1]
    whole = torch.randn(blocks, *axes, 2 * spec.head_size, device=backend.device).to(spec.dtype)
    return accel.KVCache(*(whole.transpose(1, 2) if heads_first else whole).chunk(2, -1))


class Engine:
    """The three tensors, a plan that follows them, and what REFERENCE makes of each step."""

    def __init__(self, backend, max_query_len, heads_first=True):
        self.backend, self.most = backend, max_query_len
        self.room = accel.Capacity(
            sequences=SEQUENCES,
            tokens=SEQUENCES * max_query_len + 3,
            max_query_len=max_query_len,
            max_kv_len=MAX_KV_LEN,
        )
        width = math.ceil(MAX_KV_LEN / backend.block_size)
        shapes = {
            "query_start_loc": (SEQUENCES + 1,),
            "kv_lens": (SEQUENCES,),
            "block_tables": (SEQUENCES, width + 1),
        }
        self.tensors = {
            name: torch.zeros(shape, dtype=torch.int32, device=backend.device)
            for name, shape in shapes.items()
        }
        self.cache = interleaved_cache(backend, SEQUENCES * width, heads_first)
        self.plan = backend.plan_on_device(self.room, **self.tensors)
        self.q, _, _, self.sinks = random_inputs(backend, (self.room.tokens,), (0,))

    def draw(self, seed):
        """A step with padding of both kinds, more queries than keys, and freed blocks."""
        draw, size, window = random.Random(seed), self.backend.block_size, self.backend.spec.window
        queries = [draw.choice([0, 1, self.most, draw.randint(1, self.most)]) for _ in range(6)]
        keys = [draw.choice([0, 3, MAX_KV_LEN, *draw.sample(range(1, 300), 2)]) for _ in queries]
        tables, _ = shuffled_tables(keys, size)
        starts, kv_lens, block_tables = self.tensors.values()
        block_tables.fill_(-1)
        for row, table, count, length in zip(block_tables, tables, queries, keys, strict=True):
            freed = max(length - count - window + 1, 0) // size if window and count else 0
            table[:freed] = [-1] * freed
            row[: len(table)] = torch.tensor(table)
        starts[:], kv_lens[:] = torch.tensor([0, *queries]).cumsum(0), torch.tensor(keys)
        self.batch = accel.Batch(
            query_lens=queries, kv_lens=keys, new_kv_lens=[0] * SEQUENCES, block_tables=tables
        )
        return sum(queries)

    def scramble(self):
        for tensor in self.tensors.values():
            tensor.random_(-(2**31), 2**31)
            tensor >>= torch.randint_like(tensor, 0, 31)

    def run(self, rows=None, **options):
        return self.plan.run(self.q[:rows], None, None, self.cache, sinks=self.sinks, **options)

    def expected(self, rows=None):
        plan = reference_for(self.backend).plan(self.batch, self.room)
        result = plan.run(self.q, None, None, self.cache, sinks=self.sinks)
        return tuple(x[:rows] for x in result) if isinstance(result, tuple) else result[:rows]


def check_steps(engine, steps=4):
    for seed in range(steps):
        owned = engine.draw(seed)
        before = [tensor.clone() for tensor in engine.tensors.values()]
        engine.plan.refresh()
        assert_same(engine.run(), engine.expected())
        out = torch.full_like(engine.q[: owned + 1], math.nan)
        assert_same(engine.run(owned + 1, out=out), engine.expected(owned + 1))
        assert all(map(torch.equal, before, engine.tensors.values()))


def check_wild_steps(engine, steps=10):
    """A stand-in refuses, and a sanitizer reports, any index outside a tensor."""
    for _ in range(steps):
        engine.scramble()
        engine.plan.refresh()
        engine.run(), engine.run(2)
    check_steps(engine, steps=1)


def check_device_values(backend):
    """Tables and exact lengths that only the device holds, with NaN in every unused slot."""
    size, exact, new = backend.block_size, [70, 0, 33], [70, 0, 33]
    tables = torch.randperm(3 * (128 // size + 1), dtype=torch.int32).view(3, -1)
    dirty, clean = (backend.new_cache(tables.numel()) for _ in range(2))
    dirty.key.fill_(math.nan), dirty.value.fill_(math.nan)
    q, k, v, sinks = random_inputs(backend, (43,), (sum(new),))
    lengths = {"query_lens": [40, 2, 1], "new_kv_lens": new}
    batch = accel.Batch(kv_lens=exact, block_tables=tables.tolist(), **lengths)
    expected = reference_for(backend).plan(batch).run(q, k, v, clean, sinks=sinks)
    batch = accel.Batch(
        kv_lens=[90, 5, 33],
        block_tables=tables.to(backend.device),
        device_kv_lens=torch.tensor(exact, dtype=torch.int32, device=backend.device),
        **lengths,
    )
    plan = backend.plan(batch)
    assert plan.metadata.has_device_values
    assert_same(plan.run(q, k, v, dirty, sinks=sinks), expected)
