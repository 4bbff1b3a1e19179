"""A kernel that is missing shows before a plan depends on it, and another backend serves."""

import sys

import pytest
import torch

import accel
from accel.errors import BuildError
from tests.support import check_dense, check_paged, make_spec

CAPACITY = accel.Capacity(sequences=2, tokens=4, max_query_len=3, max_kv_len=200)


def spec_of(layout, **fields):
    return make_spec(layout, **{"dtype": torch.float16} | fields)


def no_kernel(*_, **__):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize("window", [8, 128, 2**30])
@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize(
    ("module", "function", "longest"),
    [
        ("flashinfer.decode", "trtllm_batch_decode_with_kv_cache", "max_seq_len"),
        ("flashinfer.prefill", "trtllm_batch_context_with_kv_cache", "max_kv_len"),
    ],
)
def test_a_trial_reaches_each_phase_within_and_past_the_window(
    nvidia, module, function, longest, is_windowed, window
):
    def lacking_one(*tensors, **given):
        is_missing = (given[longest] > given["window_left"] + 1) == is_windowed
        return (no_kernel if is_missing else whole)(*tensors, **given)

    platform = nvidia((10, 0), "flashinfer")
    whole = getattr(sys.modules[module], function)
    setattr(sys.modules[module], function, lacking_one)
    backend = platform.get_attn_backend(spec_of("paged", window=window))
    assert backend.name == "TRTLLM_ATTN"
    check_paged(backend, [3, 1], [200, 9])
    assert backend.name == "FLASHINFER_ATTN"


@pytest.mark.parametrize("capacity", [None, CAPACITY])
def test_flashinfer_that_builds_but_cannot_launch_on_turing_is_skipped(nvidia, capacity):
    platform = nvidia((7, 5), "flashinfer")
    sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper.run = no_kernel
    backend = platform.get_attn_backend(spec_of("paged"))
    assert backend.name == "FLASHINFER_ATTN"
    check_paged(backend, [3, 1], [200, 9], capacity=capacity)
    assert backend.name == "TORCH_SDPA"


def test_flashattention_2_built_without_blackwell_is_skipped(nvidia):
    platform = nvidia((12, 0), "flash-attn-2")
    platform.runtime.compile = no_kernel
    backend = platform.get_attn_backend(spec_of("paged", block_size=256))
    assert backend.name == "FLASH_ATTN"
    check_paged(backend, [3], [9])
    assert backend.name == "TORCH_SDPA"


def test_cudnn_may_fail_to_build_at_any_shape(nvidia):
    platform = nvidia((10, 3))
    backend = platform.get_attn_backend(spec_of("dense"))
    check_dense(backend, 1, 9, 9)
    assert backend.name == "CUDNN_ATTN"
    platform.runtime.compile = no_kernel
    check_dense(backend, 1, 20, 20)
    assert backend.name == "TORCH_SDPA"
    with pytest.raises(BuildError, match="no such kernel"):
        check_dense(platform.get_attn_backend(spec_of("dense"), "CUDNN_ATTN"), 1, 9, 9)


def test_cudnn_out_of_memory_is_no_failed_build(nvidia):
    def full():
        raise torch.OutOfMemoryError

    platform = nvidia((9, 0))
    platform.runtime.compile = full
    with pytest.raises(torch.OutOfMemoryError):
        check_dense(platform.get_attn_backend(spec_of("dense")), 1, 9, 9)
