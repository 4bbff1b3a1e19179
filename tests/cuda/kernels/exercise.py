"""Launches each of our kernels on edge shapes, for compute-sanitizer to watch (.ci/sanitize).

python -m tests.cuda.kernels.exercise attention HOPPER_ATTN  # or briefly, or wild_plans
python -m tests.cuda.kernels.exercise layers  # or latent
"""

import random
import sys
from functools import partial
from unittest import mock

import torch

import accel
from accel import ops
from accel.kernels.schedule import split_kv
from accel_cuda.kernels.sm90 import work
from accel_cuda.ops import one_row_linear
from tests.backends.test_device_plans import Engine
from tests.cuda.kernels.test_latent import FORMS, check_top_k, stepped
from tests.support import assert_same, check_dense, check_packed, check_paged, make_spec


def backend_of(name, layout, attn_type="decoder", **fields):
    usual = {"num_heads": 8, "head_size": 128, "dtype": torch.bfloat16}
    spec = make_spec(layout, attn_type, **usual | fields)
    return accel.get_platform("cuda").get_attn_backend(spec, name)


def attention(name):
    make = partial(backend_of, name)
    paged, room = make("paged"), {"max_query_len": 8, "max_kv_len": 700}
    check_paged(paged, [1, 1, 0, 1], [1500, 17, 5, 1])  # split and combined
    check_paged(paged, [70, 1, 3], [333, 130, 2])
    for queries in (1, 5):  # more work tiles than CTAs, for each of Hopper's two kernels
        check_paged(paged, [queries] * 90, [*range(1, 91)])
    check_paged(paged, [1] * 30, [*range(1030, 1060)], shared_blocks=64)
    check_paged(paged, [2, 1], [700, 9], capacity=accel.Capacity(sequences=3, tokens=9, **room))
    check_paged(paged, [5, 1], [3000, 17])  # too many rows for Hopper's decode kernel
    decode = accel.Capacity(sequences=31, tokens=40, max_query_len=1, max_kv_len=1100)
    for shared_blocks in (0, 64):
        check_paged(paged, [1] * 30, [*range(1030, 1060)], None, shared_blocks, decode)
    small = {"num_heads": 6, "head_size": 64}
    varied = make("paged", **small, window=50, softcap=2.0, has_sinks=True, return_lse=True)
    check_paged(varied, [130, 1], [301, 77])
    check_paged(varied, [5, 1], [301, 7])
    for size, fields in ((1, {}), (12, {"head_size": 72, "window": 50})):  # too small for TMA
        gathered = make("paged", block_size=size, **fields)
        check_paged(gathered, [1, 1, 0, 1], [1500, 17, 5, 1])
        check_paged(gathered, [70, 1, 3], [333, 130, 2])
    check_paged(make("paged", block_size=1), [1] * 30, [*range(1030, 1060)], shared_blocks=1021)
    for fields in ({"kv_dtype": torch.float8_e4m3fn}, {"kv_dtype": torch.int8, "block_size": 1}):
        quantized = make("paged", **fields)
        check_paged(quantized, [1, 4, 0, 1], [1500, 17, 5, 1])
        check_paged(quantized, [70, 1, 3], [333, 130, 2])
    check_paged(make("paged", head_size=256), [1, 4, 0, 1], [1500, 17, 5, 1])
    if name == "AMPERE_ATTN":  # which is paged only
        check_paged(make("paged", head_size=512), [1, 4, 0, 1], [1500, 17, 5, 1])
        return
    check_packed(make("packed", "encoder", **small), [200, 1, 0, 33], [270, 3, 4, 0])
    dense = make("dense", has_mask=True)
    check_dense(dense, 2, 77, 301, torch.rand(2, 1, 1, 301, device="cuda") > 0.3)
    check_dense(dense, 1, 1, 1500, torch.arange(1500, device="cuda") < 1203)
    if name == "HOPPER_ATTN":
        several_waves()


def briefly(name):
    """Each use of shared memory once, as racecheck takes minutes for the shapes above."""
    make = partial(backend_of, name)
    for fields in ({}, {"block_size": 1}, {"kv_dtype": torch.float8_e4m3fn}):
        paged = make("paged", **fields)
        check_paged(paged, [1, 1, 0, 1], [300, 17, 5, 1])
        check_paged(paged, [70, 3], [333, 2])
    if name != "AMPERE_ATTN":
        check_packed(make("packed", "encoder", num_heads=6, head_size=64), [100, 1, 0], [70, 3, 4])
    if name == "HOPPER_ATTN":
        several_waves()


@mock.patch.object(work, "MAX_SMS", 3)
@mock.patch.object(split_kv, "STAGGER_COST", 0)
def several_waves():
    """On a few SMs, small calls are staggered, store by TMA, and run on both kernels."""
    make = partial(backend_of, "HOPPER_ATTN", num_heads=4, num_kv_heads=1)
    check_dense(make("dense", "encoder"), 1, 624, 200)  # some CTA uses a job's stage again
    check_packed(make("packed", "encoder", head_size=256), [128], [200])
    check_paged(make("paged", kv_dtype=torch.float8_e4m3fn), [140, 1, 2], [500, 1000, 900])
    check_paged(make("paged", kv_dtype=torch.int8, block_size=1), [100], [700])  # and a slot


def latent():
    """As `briefly`, for the latent kernel."""
    for form in ("16", "32-fp8"):
        engine, batch = stepped(FORMS[form], [1, 2], [300, 17])
        engine.check(batch, 3)
    check_top_k(*stepped(FORMS["top-20"], [1, 2], [300, 17]), 260)


def wild_plans(name):
    for fields in (
        {"block_size": 16},
        {"block_size": 1},
        {"block_size": 16, "kv_dtype": torch.int8},
    ):
        wild_plans_of(backend_of(name, "paged", **fields))


def wild_plans_of(backend):
    """Wrong values on the device must spoil no memory, and not the next step either."""
    spec, block_size, rng = backend.spec, backend.block_size, random.Random(0)
    wild = [-(2**31), -1, 0, 1, 3, 30, 59, 61, 640, 1100, 1101, 2**31 - 1]
    for queries, sequences in ((1, 1), (1, 30), (50, 30)):
        room = accel.Capacity(
            sequences=sequences, tokens=max(90, 3 * queries), max_query_len=queries, max_kv_len=1100
        )
        engine = Engine(backend, room)
        step = (
            [queries] + [1] * (sequences - 1),
            [*range(1030, 1030 + sequences)],
            1024 // block_size,
        )
        for spoilt in (*engine.tensors.values(), None):
            for is_sorted in (False, True):
                engine.fill(*step)
                if spoilt is not None:
                    values = torch.tensor(rng.choices(wild, k=spoilt.numel())).view(spoilt.shape)
                    spoilt.copy_(values.sort().values if is_sorted else values)
                engine.plan.refresh()
                for rows in (room.tokens, 7):  # also fewer than the step has
                    q = torch.ones(rows, 8, 128, dtype=spec.dtype, device="cuda")
                    engine.plan.run(q, None, None, engine.cache)
        batch = engine.fill(*step)
        engine.plan.refresh()
        engine.check(batch, room.tokens)


def layers():
    def check(operator, *shapes):
        inputs = [torch.randn(shape).cuda() for shape in shapes]
        assert_same(*(operator(*inputs, providers=[name]) for name in ("triton", "native")))

    check(ops.rms_norm, (3, 1100), (1100,))
    check(ops.fused_add_rms_norm, (3, 1100), (3, 1100), (1100,))
    check(ops.silu_and_mul, (3, 2200))
    check(ops.rotary_embedding, (5, 9, 120), (5, 2, 120), (5, 48), (5, 48))
    x, weight, bias = torch.randn(1, 1100), torch.randn(37, 1100) / 33, torch.randn(37)
    product = one_row_linear(x.cuda(), weight.cuda(), bias.cuda(), bias[None].cuda())
    assert_same(product.cpu(), x @ weight.T + 2 * bias)


if __name__ == "__main__":
    part, *names = sys.argv[1:]
    {each.__name__: each for each in (attention, briefly, latent, wild_plans, layers)}[part](*names)
    print(part, *names, "gave right results")
