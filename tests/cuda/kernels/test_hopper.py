"""The Hopper kernel: that it compiles well anywhere, and its own rare paths on a GPU."""

import pytest
import torch

import accel
from accel.kernels import Geometry, best_tiling, partial_cost
from accel_cuda.jit import nvrtc
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.traits import SHARED_LIMIT, KernelTraits
from tests.support import (
    assert_same,
    check_dense,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
)

pytest.importorskip("cuda.bindings.nvrtc")
EVERYTHING = {"window": 9, "softcap": 5.0, "has_sinks": True, "dtype": torch.float16}


def traits(layout, masked=False, block_size=16, **fields):
    spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
    return KernelTraits.of(spec, block_size, masked)


@pytest.mark.parametrize(
    "chosen",
    [
        traits("paged", head_size=128),
        traits("paged", head_size=64),
        traits("paged", head_size=256, **EVERYTHING),
        traits("paged", block_size=1, head_size=128),
        traits("paged", block_size=12, head_size=56, **EVERYTHING),
        traits("dense", masked=True),
        traits("packed", head_size=72),
    ],
)
def test_the_usual_kernels_keep_their_wgmmas_asynchronous_and_spill_nothing(chosen):
    _, log = nvrtc.compile_cubin(chosen.program())
    assert "Performance Loss" not in log
    assert log.count(" 0 bytes stack frame, 0 bytes spill stores") == 2


def test_every_head_size_fits_shared_memory_twice_over():
    for size in range(8, 257, 8):
        for value_size in (8, size, 256):
            chosen = traits("paged", head_size=size, value_head_size=value_size)
            assert chosen.kv_stages >= 2 and chosen.shared_bytes <= SHARED_LIMIT


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "tiling"),
    [
        (1, 256, 256, (64, 1)),
        (1, 1024, 1024, (128, 1)),
        (1, 2048, 2048, (128, 1)),
        (1, 3072, 3072, (192, 1)),
        (40, 5000, 5000, (192, 1)),
        (1, 1, 30000, (192, 8)),
    ],
)
def test_few_tiles_are_made_smaller_or_split(batch, queries, keys, tiling):
    spec = make_spec("dense", "encoder", num_heads=16, num_kv_heads=16, head_size=128)
    assert (
        best_tiling(spec, Geometry(192, 64, 132, partial_cost(spec)), batch, queries, keys)
        == tiling
    )


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_tile_of_any_group_fits_the_kernel(size):
    for group in range(1, 129):
        spec = make_spec("dense", num_heads=group, num_kv_heads=1, head_size=size)
        most = KernelTraits.of(spec, 1).tile_tokens
        for queries in (1, 40, 3000):
            tokens, _ = best_tiling(
                spec, Geometry(most, 64, 132, partial_cost(spec)), 1, queries, 3000
            )
            assert 1 <= tokens <= most


def test_a_damaged_stored_kernel_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path))
    program = cache_write.program((9, 0), 2, 16, 128, 128)
    cubin = nvrtc.cached_cubin(program)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *_: (b"anew", ""))
    assert nvrtc.cached_cubin(program) == cubin
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert nvrtc.cached_cubin(program) == b"anew"


def hopper(layout, attn_type="decoder", **fields):
    platform = accel.get_platform("cuda")
    if platform.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    usual = {"dtype": torch.bfloat16, "head_size": 128, "num_heads": 8, "return_lse": True}
    return platform.get_attn_backend(make_spec(layout, attn_type, **usual | fields), "HOPPER_ATTN")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("growth", [0.5, 6.0, 40.0, 300.0])
def test_scores_that_keep_rising_are_rescaled(dtype, growth):
    backend = hopper("dense", "encoder", dtype=dtype)
    q, k, v, _ = random_inputs(backend, (1, 9000), (1, 1000))
    q[..., 0] = torch.randint(-1, 2, q.shape[:-1]) * 128**0.5
    k[..., 0] = (torch.arange(1000) // 100 * growth)[:, None]
    assert_same(backend.run(q, k, v), reference_for(backend).run(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "size"), [(2, 64), (6, 64), (14, 128), (142, 64), (256, 128)])
def test_groups_that_do_not_divide_a_tile(heads, size):
    backend = hopper("paged", num_heads=heads, head_size=size)
    check_paged(backend, [1, 19, 200, 2], [700, 19, 450, 3000])


@pytest.mark.gpu
@pytest.mark.parametrize("between", [0, 100])
def test_a_shared_prefix_among_other_sequences(between):
    """A long prefill between its members makes the kernel gather their queries."""
    query_lens = [1, 3] * 12 + [between] + [2, 1] * 12
    check_paged(hopper("paged"), query_lens, [4200 + 3 * i for i in range(49)], shared_blocks=256)


@pytest.mark.gpu
def test_more_jobs_than_ctas_again_and_again():
    backend = hopper("dense")
    for batch, queries in ((3, 1500), (140, 30), (3, 1500)):
        check_dense(backend, batch, queries, queries + 7)


@pytest.mark.gpu
def test_one_plan_on_two_streams_gives_the_same_bits():
    backend, kv_lens = hopper("paged"), [300 + 37 * i for i in range(150)]
    tables, blocks = shuffled_tables(kv_lens, 16)
    cache, (q, *_) = random_cache(backend, blocks), random_inputs(backend, (150,), (0,))
    plan = backend.plan(accel.Batch(query_lens=[1] * 150, kv_lens=kv_lens, block_tables=tables))
    expected, _ = plan.run(q, None, None, cache)
    outputs = []
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 20:
        with torch.cuda.stream(stream):
            outputs.append(plan.run(q, None, None, cache)[0])
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected) for out in outputs)


def tied_inputs(backend, queries, keys, size, sign):
    """Two keys in three tie for each row's largest score, and the others are far below it."""
    q, k, v, _ = random_inputs(backend, (1, queries), (1, keys))
    q.zero_(), k.zero_()
    q[..., 0] = sign * size * (1 + torch.rand(q.shape[:-1]))
    k[..., 0] = size
    k[:, ::3, :, 0] *= 1 - sign / 2
    v += torch.linspace(-2, 2, keys, device=v.device)[:, None, None]  # so that each split differs
    return q, k, v


HUGE = {
    "fp16": (1e4, {"dtype": torch.float16}),
    "fp16-moderate": (3e3, {"dtype": torch.float16, "head_size": 64}),
    "bf16": (1e6, {}),
    "past-1e30": (1e17, {}),
    "softcap": (1e4, {"dtype": torch.float16, "softcap": 50.0}),
    "huge-softcap": (1e6, {"softcap": 1e9}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("size", "fields"), HUGE.values(), ids=HUGE)
def test_huge_scores_that_tie_share_the_weight(size, fields, sign):
    """The shapes reach the tile kernel whole and split, and the decode kernel."""
    dense, paged = (hopper(layout, "encoder", **fields) for layout in ("dense", "paged"))
    for queries, keys in ((200, 300), (5000, 300), (9, 5008), (1, 5008)):
        q, k, v = tied_inputs(dense, queries, keys, size, sign)
        expected, expected_lse = reference_for(dense).run(q, k, v)
        results = [dense.run(q, k, v)]
        if keys % 16 == 0:
            cache = accel.KVCache(*(x[0].unflatten(0, (-1, 16)) for x in (k, v)))
            tables = [list(range(keys // 16))]
            batch = accel.Batch(query_lens=[queries], kv_lens=[keys], block_tables=tables)
            results.append([x[None] for x in paged.plan(batch).run(q[0], None, None, cache)])
        for out, lse in results:
            assert_same(out, expected)
            torch.testing.assert_close(lse, expected_lse, rtol=1e-5, atol=1e-3)


@pytest.mark.gpu
def test_queries_and_keys_near_10000_give_averages_of_the_values():
    backend = hopper("dense", dtype=torch.float16)
    q, k, v, _ = random_inputs(backend, (1, 200), (1, 300))
    out, lse = backend.run(q * 100 + 1e4, k * 100 + 1e4, v * 0 + 3)
    assert_same(out, torch.full_like(out, 3))
    assert lse.isfinite().all()


def restrided(tensor, stride):
    """The same tensor, with this stride on each axis of size 1."""
    strides = [stride if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [0, 3, 2**39, 2**40 + 8, 2**59])
@pytest.mark.parametrize("queries", [1, 40])
def test_the_stride_of_an_axis_of_size_one_never_matters(stride, queries):
    dense, paged = (hopper(x, num_heads=1, num_kv_heads=1) for x in ("dense", "paged"))
    inputs = random_inputs(dense, (1, queries), (1, queries))[:3]
    assert_same(dense.run(*(restrided(x, stride) for x in inputs)), dense.run(*inputs))
    if stride and stride % 8 == 0:  # any other makes the cache unaligned, which is refused
        keys = min(queries, 16)
        plan = paged.plan(accel.Batch(query_lens=[keys], kv_lens=[keys], block_tables=[[0]]))
        rows, cache = [x[0, :keys] for x in inputs], random_cache(paged, 1)
        other = accel.KVCache(*(restrided(x.clone(), stride) for x in (cache.key, cache.value)))
        assert_same(plan.run(*(restrided(x, stride) for x in rows), other), plan.run(*rows, cache))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["HOPPER_ATTN", "TRITON_ATTN"])
@pytest.mark.parametrize(
    ("query_lens", "kv_lens"), [([768], [4096]), ([8] * 15, [8192] * 15), ([1] * 44, [8192] * 44)]
)
def test_tiles_that_nearly_fill_the_chip(name, query_lens, kv_lens):
    spec = make_spec("paged", num_heads=32, num_kv_heads=8, head_size=128, dtype=torch.bfloat16)
    hopper("paged")  # skips on another card
    check_paged(accel.get_platform("cuda").get_attn_backend(spec, name), query_lens, kv_lens)
