"""Real processes. Run as a program, this file is one rank."""

import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accel
from accel.distributed import merge_across_ranks, sequence_parallel_attention
from tests.support import assert_same, make_spec


def compare_with_one_device(device, rank, count):
    heads = [(8, 2), (2, 1), (5, 5)]
    splits = [[5, 9, 2], [7, 0, 4]]
    for (query_heads, kv_heads), lens, causal in itertools.product(heads, splits, [False, True]):
        lens = lens[:count]
        q, k, v = (
            torch.randn(2, sum(lens), n, 16).to(device) for n in (query_heads, kv_heads, kv_heads)
        )
        expected = accel.attention(q, k, v, causal=causal, backend="REFERENCE")
        own = [x.split(lens, 1)[rank] for x in (q, k, v, expected)]
        for method in ("ring", "all_to_all"):
            assert_same(sequence_parallel_attention(*own[:3], causal=causal, method=method), own[3])

    with pytest.raises(accel.InvalidInputError, match="on rank 0: k is"):
        sequence_parallel_attention(q, k if rank else k.half(), v)

    backend = accel.current_platform.get_attn_backend(make_spec("paged", return_lse=True))
    q, k, v = (torch.randn(rows, n, 64).to(device) for rows, n in ((1, 4), (12, 2), (12, 2)))
    own_k, own_v = (
        x.tensor_split([12, 12][: count - 1] if count > 2 else count)[rank] for x in (k, v)
    )
    keys = [len(own_k)]
    batch = accel.Batch(query_lens=[1], kv_lens=keys, new_kv_lens=keys, block_tables=[[0]])
    partial = backend.plan(batch).run(q, own_k, own_v, backend.new_cache(1))
    whole = accel.attention(q[None], k[None], v[None], return_lse=True, backend="REFERENCE")
    assert_same(merge_across_ranks(*partial), tuple(x[0] for x in whole))


def lose_a_rank(device, rank, count):
    x = torch.ones(1, 2, 2, 8)
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError):
        sequence_parallel_attention(x, x, x)
    os._exit(0)


def run_ranks(job, count, platform="cpu"):
    """With the variables that torchrun sets. Unlike torchrun, it kills no rank when one dies."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    common = {**os.environ, "ACCEL_PLATFORM": platform, "WORLD_SIZE": str(count)}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", "tests.test_distributed", job], Path(__file__).parents[1]
    ranks = [
        subprocess.Popen(command, env=common | {"RANK": rank, "LOCAL_RANK": rank}, cwd=root)
        for rank in map(str, range(count))
    ]
    try:
        assert [rank.wait(240) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("count", [2, 3])
def test_over_gloo(count):
    run_ranks("compare_with_one_device", count)


@pytest.mark.gpu
def test_over_nccl():
    run_ranks("compare_with_one_device", min(torch.cuda.device_count(), 3), "cuda")


def test_a_rank_that_dies_gives_the_others_an_error():
    run_ranks("lose_a_rank", 2)


def test_without_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(accel.InvalidInputError, match="torchrun"):
        accel.distributed.init_process_group()


if __name__ == "__main__":
    device = accel.distributed.init_process_group(timeout=120)
    torch.manual_seed(0)
    dist.barrier()
    globals()[sys.argv[1]](device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
