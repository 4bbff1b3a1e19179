"""Sparse MLA through vLLM's interfaces, with picks of our own, as its indexer needs a GPU."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from accel.integrations import vllm as plugin

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
HEADS, BLOCK, PICKS, SCALE = 4, 64, 16, 192**-0.5
LAYER = {
    **{"num_heads": HEADS, "head_size": 576, "scale": SCALE, "num_kv_heads": 1},
    **{"attn_type": "decoder", "q_lora_rank": 128, "kv_lora_rank": 512, "v_head_dim": 128},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "kv_b_proj": None},
    **dict.fromkeys(["alibi_slopes", "sliding_window", "logits_soft_cap", "indexer"]),
}


def step_of(queries, keys, tables):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = torch.tensor([0, *queries]).cumsum(0).int()
    sizes = len(keys), sum(queries), max(queries), max(keys)
    return CommonAttentionMetadata(starts, starts, torch.tensor(keys).int(), *sizes, tables, None)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_each_query_reads_its_picks_in_its_own_request(cache_dtype):
    queries, keys, tables = [1, 9], [150, 9], torch.tensor([[4, 1, 3], [2, 0, 0]]).int()
    picks = torch.full((32, PICKS), -1).int()
    picks[0] = torch.randperm(150)[:PICKS]
    for position in range(9):
        picks[1 + position, : position + 1] = torch.randperm(position + 1)
    rows = stored = torch.randn(5, BLOCK, 576)
    if cache_dtype == "fp8":
        stored = (rows / 0.3).to(torch.float8_e4m3fn)
        rows, stored = stored.float() * 0.3, stored.view(torch.uint8)

    backend, arguments = plugin.AccelBackend, LAYER | {"kv_cache_dtype": cache_dtype}
    impl = backend.get_impl_cls()(**arguments, topk_indices_buffer=picks)
    layer = SimpleNamespace(impl=impl, layer_name="a", kv_cache=stored, _k_scale=torch.tensor(0.3))
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context={"a": layer})
    )
    builder = backend.get_builder_cls()(
        SimpleNamespace(block_size=BLOCK), ["a"], config, rows.device
    )
    metadata = builder.build(0, step_of(queries, keys, tables))
    assert (metadata.num_decode_tokens, metadata.prefill) == (10, None)  # so nothing is expanded
    q = torch.randn(10, HEADS, 576)
    out, _ = impl.forward_mqa(q.split([512, 64], -1), stored, metadata, layer)

    for row, request in enumerate([0] + [1] * 9):
        seen = rows[tables[request]].flatten(0, 1)[picks[row][picks[row] >= 0]]
        wanted = (q[row] @ seen.T * SCALE).softmax(-1) @ seen[:, :512]
        torch.testing.assert_close(out[row], wanted)
