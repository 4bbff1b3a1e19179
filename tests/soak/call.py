"""One step's tensors, its right result, and that step through any backend."""

import math
from itertools import accumulate, chain, pairwise

import torch

import accel
from accel.attn.quantize import quantize
from accel.bench.compare import MAX_ERRORS
from accel.testing import WrongResultError
from accel.testing.samples import random_spans
from accel.testing.tolerance import FP8_MATMUL_ERROR, SCORE_SPREAD
from accel.utils.index import cdiv

SMALLEST_ROW = 0.01  # of a value's norm: a smaller output is held to the error of one this size
WAYS = {
    "dense": ("run",),
    "packed": ("plan", "update"),
    "paged": ("plan", "update", "device_values", "on_device"),
}


class Call:
    def __init__(self, reference, step, rng):
        torch.manual_seed(rng.getrandbits(32))
        self.spec = spec = reference.spec
        self.device, self.step, self.rng = reference.device, step, rng
        query_lens, kv_lens = step.query_lens, step.kv_lens
        self.rows, self.fields = sum(query_lens), {"query_lens": query_lens, "kv_lens": kv_lens}
        query_rows, key_rows = (self.rows,), (sum(kv_lens),)
        if spec.layout == "dense":
            query_rows, key_rows = ((len(kv_lens), lens[0]) for lens in (query_lens, kv_lens))
        elif spec.layout == "paged":
            own = [m - step.shared_keys for m in kv_lens]
            self.fields["new_kv_lens"] = new = list(map(min, query_lens, own))
            key_rows = (sum(new),)
            self._fill_cache(new)
        self.fields["spans"] = random_spans(spec, kv_lens)
        self.q = self._normal(*query_rows, spec.num_heads, spec.head_size) * SCORE_SPREAD
        both = self._normal(*key_rows, spec.num_kv_heads, spec.head_size + spec.value_head_size)
        self.k, v = both.split([spec.head_size, spec.value_head_size], -1)
        self.v = None if spec.latent else v
        self.given = dict(self._optional(query_rows))
        self._expected = self._run(reference, WAYS[spec.layout][0])

    def check(self, backend, way):
        actual = self._run(backend, way)
        faults = {name: self._wrong(name, actual[name], x) for name, x in self._expected.items()}
        if torch.stack([wrong.any() for wrong in faults.values()]).any():  # the one wait
            name, wrong = next((name, x) for name, x in faults.items() if x.any())
            first = tuple(wrong.nonzero()[0].tolist())
            got, wanted = (x[name][first].flatten()[:3].tolist() for x in (actual, self._expected))
            raise WrongResultError(
                f"{name} is wrong in {int(wrong.sum())} of {wrong.numel()} places; "
                f"at {list(first)} it is {got}, and should be {wanted}"
            )

    def _wrong(self, name, actual, expected):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise WrongResultError(f"{name} is not {expected.dtype} shaped {list(expected.shape)}")
        if name not in ("the output", "the lse"):
            return (actual != expected) & ~(self._is_tail & (actual == 0))  # it may be cleared
        spec, actual, expected = self.spec, actual.float(), expected.float()
        limit = FP8_MATMUL_ERROR if spec.matmul_dtype else MAX_ERRORS[spec.dtype.itemsize]
        if name == "the lse" and not spec.matmul_dtype:
            return ~torch.isclose(actual, expected, limit / 4, limit)
        floor = SMALLEST_ROW * math.sqrt(spec.value_head_size)
        errors = torch.where(actual == expected, 0, actual - expected)
        if spec.matmul_dtype:  # single rows may be far off, so all are judged together
            return ~(errors.norm() <= limit * (expected.nan_to_num(neginf=0).norm() + floor))[None]
        return ~(errors.norm(dim=-1) <= limit * (expected.norm(dim=-1) + floor))

    # Inputs

    def _normal(self, *shape):
        return torch.randn(shape, dtype=self.spec.dtype, device=self.device)

    def _uniform(self, *shape):
        return torch.rand(shape, device=self.device)

    def _ints(self, values):
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def _optional(self, query_rows):
        spec, step, rng = self.spec, self.step, self.rng
        heads, count, keys = spec.num_heads, len(step.kv_lens), max(step.kv_lens)
        queries = max(*step.query_lens, 1)
        if spec.has_sinks:
            yield "sinks", self._normal(heads) * SCORE_SPREAD
        if spec.has_alibi:
            yield "alibi_slopes", 2 ** (-8 * self._uniform(heads))
        if spec.has_mask and spec.layout != "dense":
            yield "mask", self._uniform(self.rows, queries) < rng.choice([0.1, 0.6, 0.95])
        elif spec.has_mask:
            padding = torch.arange(keys, device=self.device) < self._uniform(count, 1, 1, 1) * keys
            holes, bias = self._uniform(count, 1, 1, keys) < 0.7, self._normal(queries, keys)
            yield "mask", rng.choice([padding, padding, holes, bias > 0, bias, None])
        if size := spec.sparse_block:
            shape = (
                rng.choice([1, count]),
                rng.choice([1, heads]),
                *map(cdiv, (queries, keys), [size] * 2),
            )
            yield "block_mask", self._uniform(*shape) < rng.choice([0.05, 0.3, 0.9])
        if spec.has_key_indices:
            # One from each of `k` strides, in any order. Those at both ends lie outside.
            k = rng.choice([1, 24, 64, 100, 128, 512, 2048])
            owners = [
                m for n, m in zip(step.query_lens, step.kv_lens, strict=True) for _ in range(n)
            ]
            strides = self._ints([m // k + 1 for m in owners])[:, None]
            order, draws = self._uniform(self.rows, k).argsort(), self._uniform(self.rows, k)
            picks = order * strides + (draws * 2**20).int() % strides - 1
            yield "key_indices", picks.int().view(*query_rows, k)

    def _fill_cache(self, new_lens):
        """In shuffled blocks. The first and the last block are no sequence's, and hold NaN."""
        spec, step, size = self.spec, self.step, self.spec.block_size
        shared = step.shared_keys // size
        own = [cdiv(keys, size) - shared for keys in step.kv_lens]
        ids = (torch.randperm(shared + sum(own)) + 1).tolist()
        tables = [ids[:shared] + ids[a:b] for a, b in pairwise(accumulate(own, initial=shared))]
        self.fields["block_tables"] = tables
        places = zip(tables, new_lens, step.kv_lens, strict=True)
        self._slots = [
            t[j // size] * size + j % size for t, n, m in places for j in range(m - n, m)
        ]
        is_tail = torch.zeros(len(ids) + 2, size, 1, 1, dtype=torch.bool)
        for table, keys in zip(tables, step.kv_lens, strict=True):
            if keys % size:
                is_tail[table[-1], keys % size :] = True
        self._is_tail = is_tail.to(self.device, non_blocking=True)
        self._stores, self._scales = [], []
        for width in [spec.head_size] + [spec.value_head_size] * (not spec.latent):
            store = self._normal(len(ids) + 2, size, spec.num_kv_heads, width)
            if spec.kv_dtype:  # some values saturate
                shape = self.rng.choice([(), (spec.num_kv_heads,)])
                most = 127 if spec.kv_dtype is torch.int8 else 448
                self._scales.append((2.5 + 2 * self._uniform(*shape)) / most)
                store = quantize(store, self._scales[-1], spec.kv_dtype)
            bits = store.view(torch.int8)
            bits[0] = bits[-1] = -1
            self._stores.append(bits)

    def _new_cache(self):
        stores, widths = [x.clone() for x in self._stores], [x.shape[-1] for x in self._stores]
        order = self.rng.choice(["apart", "apart", "side_by_side", "heads_first"])
        if order != "apart":
            both = torch.cat(stores, -1)
            if order == "heads_first":
                both = both.transpose(1, 2).contiguous().transpose(1, 2)
            stores = both.split(widths, -1)
        key, *value = (x.view(self.spec.kv_dtype or self.spec.dtype) for x in stores)
        return accel.KVCache(key, value[0] if value else None, *self._scales), stores

    # The ways to call

    def _run(self, backend, way):
        cache, stores = self._new_cache() if self.spec.layout == "paged" else (None, ())
        if way == "run":
            result = backend.run(self.q, self.k, self.v, **self.given)
        elif way == "on_device":
            result = self._on_device(backend, cache)
        else:
            result = self._plan(backend, way).run(self.q, self.k, self.v, cache, **self.given)
        parts = result if isinstance(result, tuple) else (result,)
        results = dict(zip(("the output", "the lse"), parts, strict=False))
        return results | dict(zip(("the key store", "the value store"), stores, strict=False))

    def _room(self):
        step, rng = self.step, self.rng
        return accel.Capacity(
            sequences=len(step.kv_lens) + rng.choice([0, 1, 40]),
            tokens=max(self.rows, 1) + rng.choice([0, 3, 200]),
            max_query_len=max(*step.query_lens, 1),
            max_kv_len=max(*step.kv_lens, 1) * rng.choice([1, 1, 4]),
        )

    def _batch(self, reverse=False, **changes):
        fields = {name: x for name, x in (self.fields | changes).items() if x is not None}
        return accel.Batch(**({name: x[::-1] for name, x in fields.items()} if reverse else fields))

    def _device_tables(self, room):
        """With junk wherever nothing is in use."""
        tables, width = self.fields["block_tables"], cdiv(room.max_kv_len, self.spec.block_size)
        padded = torch.full((room.sequences, width), self.rng.choice([-1, 0]), dtype=torch.int32)
        used = torch.tensor([*map(len, tables)] + [0] * (room.sequences - len(tables)))
        padded[torch.arange(width) < used[:, None]] = torch.tensor([*chain(*tables)]).int()
        return padded.to(self.device, non_blocking=True)

    def _plan(self, backend, way):
        if way == "plan":
            return backend.plan(self._batch())
        room = self._room()
        if way == "device_values":
            tables = self._device_tables(room)[: len(self.step.kv_lens)]
            exact = self._ints(self.step.kv_lens)
            return backend.plan(self._batch(block_tables=tables, device_kv_lens=exact))
        plan = backend.plan(self._batch(reverse=True), room)
        plan.update(self._batch())
        return plan

    def _on_device(self, backend, cache):
        """The plan first sees another step, and nothing of that may stay."""
        step, room = self.step, self._room()
        spare = [0] * (room.sequences - len(step.kv_lens))
        tensors = {
            "query_start_loc": self._ints([*accumulate(step.query_lens + spare, initial=0)]),
            "kv_lens": self._ints([keys // 2 for keys in step.kv_lens] + spare),
            "block_tables": self._device_tables(room),
        }
        plan = backend.plan_on_device(room, **tensors)
        plan.refresh()
        tensors["kv_lens"].copy_(self._ints(step.kv_lens + spare))
        plan.refresh(self._batch(new_kv_lens=None) if self.spec.has_spans else None)
        cache.write(self.k, self.v, self._ints(self._slots).long())
        return plan.run(self.q, None, None, cache, **self.given)
