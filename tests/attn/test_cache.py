import pytest
import torch

import accel
from accel.attn.cache import reshape_and_cache
from tests.support import make_spec


@pytest.fixture(params=["plain", "interleaved"])
def cache(request):
    store = torch.randn(2, 3, 4, 2, 8)
    if request.param == "interleaved":
        store = store.transpose(0, 1).contiguous().transpose(0, 1)
    return accel.KVCache(*store)


def contents(cache):
    """A copy, as `[key or value, slots, kv_heads, size]`."""
    return torch.stack([cache.key, cache.value]).flatten(1, 2)


def test_a_new_cache_is_zeroed_and_shaped_by_the_spec():
    platform = accel.get_platform("cpu")
    backend = platform.get_attn_backend(make_spec("paged", value_head_size=32, block_size=5))
    cache = backend.new_cache(num_blocks=3)
    assert (cache.key.shape, cache.value.shape) == ((3, 5, 2, 64), (3, 5, 2, 32))
    assert (cache.num_blocks, cache.block_size, backend.block_size) == (3, 5, 5)
    assert not cache.key.any() and not cache.value.any()
    for count in (-1, 1.5, 2**40):
        with pytest.raises(accel.InvalidInputError, match="blocks"):
            backend.new_cache(count)
    with pytest.raises(accel.InvalidInputError, match="paged"):
        platform.get_attn_backend(make_spec("dense")).new_cache(1)


BLOCKS = torch.zeros(3, 4, 2, 8)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (BLOCKS, "one tensor"),
        (BLOCKS[:], "one tensor"),
        (BLOCKS[:2].clone(), "value is shaped"),
        (BLOCKS[0], "value is shaped"),
        (BLOCKS.half(), "value is torch.float16"),
        (BLOCKS[:1].expand_as(BLOCKS), "expanded"),
        (BLOCKS.numpy(), "must be a tensor"),
    ],
)
def test_tensors_that_make_no_cache(value, message):
    with pytest.raises(accel.InvalidInputError, match=message):
        accel.KVCache(BLOCKS, value)


@pytest.mark.parametrize("slots", [[11, 0, 5], [-1, 0, 5], [7, -1, -1], [-1, -1, -1], []])
@pytest.mark.parametrize("form", [list, torch.IntTensor])
def test_write_stores_rows_and_skips_minus_one(cache, slots, form):
    rows, expected = torch.randn(2, len(slots), 2, 8), contents(cache)
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[:, slot] = rows[:, row]
    cache.write(*rows, form(slots))
    assert torch.equal(contents(cache), expected)


def test_unchecked_slots_outside_the_cache_are_skipped(cache):
    rows, expected = torch.randn(2, 3, 2, 8), contents(cache)
    expected[:, 2] = rows[:, 1]
    reshape_and_cache(cache, *rows, torch.tensor([12, 2, -7]))
    assert torch.equal(contents(cache), expected)


def test_rows_may_come_from_the_cache_itself(cache):
    expected = contents(cache)
    expected[:, 1:5] = expected[:, :4].flip(0)
    cache.write(cache.value[0], cache.key[0], [1, 2, 3, 4])
    assert torch.equal(contents(cache), expected)


def test_copy_blocks_reads_before_it_writes(cache):
    before = contents(cache).unflatten(1, (3, 4))
    cache.copy_blocks([0, 1, 1], [1, 0, 2])
    assert torch.equal(contents(cache), before[:, [1, 0, 1]].flatten(1, 2))


ROWS = torch.ones(2, 2, 8)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("write", (ROWS, ROWS, [0, 12]), "slots holds 12"),
        ("write", (ROWS, ROWS, [0, -2]), "slots holds -2"),
        ("write", (ROWS, ROWS, [3, 3]), "3 twice"),
        ("write", (ROWS, ROWS, [3]), "k is shaped"),
        ("write", (ROWS, ROWS.double(), [0, 1]), "v is torch.float64"),
        ("write", (ROWS, ROWS.clone().requires_grad_(), [0, 1]), "gradients"),
        ("copy_blocks", ([0, 1], [2, 2]), "2 twice"),
        ("copy_blocks", ([0, -1], [1, 2]), "src holds -1"),
        ("copy_blocks", ([0, 1], [1, 3]), "dst holds 3"),
        ("copy_blocks", ([0], [1, 2]), "src has 1"),
    ],
)
def test_a_refused_change_changes_nothing(cache, method, arguments, message):
    before = contents(cache)
    with pytest.raises(accel.InvalidInputError, match=message):
        getattr(cache, method)(*arguments)
    assert torch.equal(contents(cache), before)


def test_a_cache_made_in_inference_mode_is_written_outside_it():
    with torch.inference_mode():
        cache = accel.KVCache(BLOCKS.clone(), BLOCKS.clone())
    cache.write(ROWS, ROWS, [0, 1])
    cache.copy_blocks([0], [2])
    assert cache.key.sum() == cache.value.sum() == 2 * ROWS.sum()


def test_stores_that_overlap_are_refused_and_interleaved_ones_are_not():
    store, flat = torch.zeros(9, 4, 2, 32), torch.zeros(4096)
    sliding = flat.as_strided((8, 4, 2, 16), (64, 32, 16, 1))  # each block runs into the next
    for key, value in (
        (store, store[..., :16]),
        (store[:8], store[1:]),
        (store[..., :17], store[..., 16:]),
        (store[:, :, :1], store[:, :, 0, None, 31:]),
        (sliding, torch.zeros(8, 4, 2, 16)),
        (torch.from_numpy(store.numpy()[:8]), torch.from_numpy(store.numpy()[1:])),
    ):
        with pytest.raises(accel.InvalidInputError, match="overlap"):
            accel.KVCache(key, value)
    for key, value in (
        (store[..., :16], store[..., 16:]),
        (store[..., ::2], store[..., 1::2]),
        (store[:, :, :1], store[:, :, 1:]),
        (store[:8:2], store[1::2]),
    ):
        assert accel.KVCache(key, value).value is value
