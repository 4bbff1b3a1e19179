"""The backend under SGLang's real pools, `ForwardBatch` and `RadixAttention`."""

import argparse
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import accel

pytest.importorskip("sglang", reason="runs in the lane: .ci/run sglang")

from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import build_replay_fb_view
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.integrations.sglang.harness import (
    DRAFTS,
    HEADS,
    KV_HEADS,
    Judge,
    Requests,
    backend_of,
    call,
    layer,
    qkv,
    runner,
)

# Counts of sequences rise and fall within one capacity, and one context passes 4096 tokens.
STEPS = [
    ("EXTEND", [37, 1, 16, 5]),
    ("DECODE", [1, 1, 1, 1]),
    ("DECODE", [1, 1, 1]),
    ("MIXED", [50, 1, 1]),
    ("DECODE", [1, 1, 1, 1]),
    ("EXTEND", [3]),
]
TOTALS = [120, 30, 40, 30]


@pytest.fixture(autouse=True)
def configured():
    with get_context().override_server_args(), torch.no_grad():
        yield


def speculating(algorithm, topk):
    context = get_context().override_server_args(
        speculative_eagle_topk=topk, speculative_num_draft_tokens=DRAFTS
    )
    return context, {"spec_algorithm": SpeculativeAlgorithm[algorithm]}


def test_the_entry_point_adds_a_choice_and_leaves_the_default():
    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    assert parser.parse_args(["--model-path", "m"]).attention_backend is None
    chosen = parser.parse_args(["--model-path", "m", "--attention-backend", "accel"])
    assert chosen.attention_backend == "accel"


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    "options",
    [{}, {"sliding_window_size": 7}, {"attn_type": AttentionType.ENCODER_ONLY}],
    ids=["causal", "window", "encoder"],
)
def test_it_agrees_with_torch_native(options, page_size):
    attention = layer(**options)
    ours, theirs = runner([attention], page_size), runner([attention], page_size)
    requests = Requests(ours, TOTALS)
    theirs.req_to_token_pool.req_to_token.copy_(requests.rows)
    backends = backend_of(ours), backend_of(theirs, "torch_native")
    for mode, queries in STEPS[:1] if "attn_type" in options else STEPS:
        batch, tensors = requests.batch(mode, queries), qkv(sum(queries))
        for backend in backends:
            backend.init_forward_metadata(batch)
        assert_close(*(call(backend, attention, batch, *tensors) for backend in backends))
    assert_close(ours.token_to_kv_pool.get_kv_buffer(0), theirs.token_to_kv_pool.get_kv_buffer(0))


@pytest.mark.parametrize("window_layers", [(), (1,)], ids=["one pool", "hybrid"])
@pytest.mark.parametrize(("page_size", "layout"), [(1, "nhd"), (4, "nhd"), (16, "hnd")])
def test_caps_sinks_and_windows_in_each_kind_of_pool(page_size, layout, window_layers):
    layers = [layer(0, logit_cap=1.5), layer(1, sliding_window_size=5), layer(2)]
    model = runner(layers, page_size, window_layers, {"kv_cache_layout": layout})
    backend, requests = backend_of(model), Requests(model, TOTALS)
    judges, sinks = [Judge(each) for each in layers], [None, torch.randn(HEADS), None]
    for mode, queries in STEPS:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        for attention, judge, sink in zip(layers, judges, sinks, strict=True):
            tensors = qkv(sum(queries))
            found = call(backend, attention, batch, *tensors, sinks=sink)
            assert_close(found, judge(queries, *tensors, sinks=sink))


def test_a_context_outgrows_the_shortest_table():
    model = runner([attention := layer()])
    backend, requests, judge = backend_of(model), Requests(model, [4100]), Judge(attention)
    widths = []
    for mode, queries in [("EXTEND", [1024])] * 4 + [("DECODE", [1])]:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        tensors = qkv(sum(queries))
        assert_close(call(backend, attention, batch, *tensors), judge(queries, *tensors))
        widths.append(backend.forward_metadata.capacity.max_kv_len)
    assert widths == [4096] * 4 + [6001]


@pytest.mark.parametrize("attn_type", ["ENCODER_ONLY", "DECODER_BIDIRECTIONAL"])
def test_a_bidirectional_window_reaches_both_ways(attn_type):
    attention = layer(attn_type=AttentionType[attn_type], sliding_window_size=3)
    model, tensors = runner([attention]), qkv(29)
    backend, batch = backend_of(model), Requests(model, TOTALS).batch("EXTEND", [20, 9])
    backend.init_forward_metadata(batch)
    found = call(backend, attention, batch, *tensors, save_kv_cache=attn_type != "ENCODER_ONLY")
    assert_close(found, Judge(attention)([20, 9], *tensors))


@pytest.mark.parametrize("page_size", [1, 4])
def test_cross_attention_agrees_with_torch_native(page_size):
    layers = own, cross = layer(), layer(is_cross_attention=True)
    ours, theirs = runner(layers, page_size), runner(layers, page_size)
    requests = Requests(ours, [200] * 4, encoder_lens=[13, 6, 30, 1])
    theirs.req_to_token_pool.req_to_token.copy_(requests.rows)
    backends = backend_of(ours), backend_of(theirs, "torch_native")
    for step, (mode, queries) in enumerate(STEPS):
        batch, tensors = requests.batch(mode, queries), qkv(sum(queries))
        q, *encoded = qkv(sum(queries), keys=50)
        for backend in backends:
            backend.init_forward_metadata(batch)
        assert_close(*(call(backend, own, batch, *tensors) for backend in backends))
        encoded = [None, None] if step else encoded
        assert_close(*(call(backend, cross, batch, q, *encoded) for backend in backends))


def test_a_layer_that_shares_keys_reads_them_and_writes_none():
    layers = owner, sharer = layer(), layer(sliding_window_size=4)
    model = runner(layers)
    backend, requests, judge = backend_of(model), Requests(model, TOTALS), Judge(sharer)
    for mode, queries in STEPS:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        (q, k, v), (_, *others) = qkv(sum(queries)), qkv(sum(queries))
        call(backend, owner, batch, q, k, v)
        wanted = judge(queries, q, k, v)
        assert_close(call(backend, sharer, batch, q, None, None), wanted)
        assert_close(call(backend, sharer, batch, q, *others, save_kv_cache=False), wanted)


def test_the_host_is_given_the_lengths_that_the_device_holds(monkeypatch):
    refresh, checked = accel.DevicePlan.refresh, []

    def spy(plan, batch=None):
        held, count = plan.metadata, len(batch.query_lens)
        assert list(batch.query_lens) == held.query_start_loc.diff()[:count].tolist()
        assert list(batch.kv_lens) == held.kv_lens[:count].tolist()
        assert not held.kv_lens[count:].any() and not held.query_start_loc.diff()[count:].any()
        checked.append(plan)
        refresh(plan, batch)

    monkeypatch.setattr(accel.DevicePlan, "refresh", spy)
    model = runner([attention := layer()])
    backend, requests = backend_of(model), Requests(model, TOTALS)
    for mode, queries in STEPS:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        for _ in range(2):
            call(backend, attention, batch, *qkv(sum(queries)))
    assert len(checked) == len(STEPS)


def prefilled(model, attention):
    backend, requests, judge = backend_of(model), Requests(model, TOTALS), Judge(attention)
    mode, queries = STEPS[0]
    backend.init_forward_metadata(batch := requests.batch(mode, queries))
    call(backend, attention, batch, *(tensors := qkv(sum(queries))))
    judge(queries, *tensors)
    return backend, requests, judge


class Graph:
    """SGLang's protocol for a graph of four sequences. A replay runs the captured part again.

    As in a real graph, that part sees only the buffers, the step and the plans of its capture.
    """

    def __init__(self, backend, attention, requests, mode, queries):
        self.backend, self.attention, lens = backend, attention, list(requests.lens)
        self.static = static = requests.batch(mode, [queries] * 4)
        requests.lens = lens
        static.req_pool_indices, static.positions = torch.zeros(4).long(), static.input_ids
        static.seq_lens.fill_(backend.get_cuda_graph_seq_len_fill_value())
        static.out_cache_loc.zero_()
        backend.init_forward_metadata_out_graph(static, in_capture=True)
        self.step = backend.forward_metadata
        self.captured(qkv(4 * queries))

    def captured(self, tensors):
        current, self.backend.forward_metadata = self.backend.forward_metadata, self.step
        self.backend.init_forward_metadata_in_graph(self.static)
        out = call(self.backend, self.attention, self.static, *tensors)
        self.backend.forward_metadata = current
        return out

    def load(self, batch):
        static, fill = self.static, self.backend.get_cuda_graph_seq_len_fill_value()
        for name, padding in (("req_pool_indices", 0), ("seq_lens", fill), ("out_cache_loc", 0)):
            values = getattr(batch, name)
            getattr(static, name).fill_(padding)[: len(values)] = values
        sizes = 4, batch.batch_size, len(static.input_ids), None, fill
        view = build_replay_fb_view(batch, static, *sizes, static.forward_mode, False)
        self.backend.init_forward_metadata_out_graph(view)

    def replay(self, tensors):
        rows, padded = len(tensors[0]), len(self.static.input_ids)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(accel.AttentionBackend, "plan_on_device")
            return self.captured(
                [torch.cat([x, x[:1].expand(padded - rows, -1)]) for x in tensors]
            )[:rows]


@pytest.mark.parametrize("window_layers", [(), (0,)], ids=["one pool", "hybrid"])
def test_a_graph_replays_between_eager_steps(window_layers):
    attention = layer(sliding_window_size=20)
    model = runner([attention, layer(1)], 4, window_layers)
    backend, requests, judge = prefilled(model, attention)
    graph = Graph(backend, attention, requests, "DECODE", 1)
    for mode, queries in [*STEPS[1:], ("DECODE", [1])]:
        batch, tensors = requests.batch(mode, queries), qkv(sum(queries))
        if mode == "DECODE":
            graph.load(batch)
            found = graph.replay(tensors)
        else:
            backend.init_forward_metadata(batch)
            found = call(backend, attention, batch, *tensors)
        assert_close(found, judge(queries, *tensors))


def test_a_chain_of_drafts_is_verified():
    attention = layer(sliding_window_size=9)
    context, fields = speculating("EAGLE3", topk=1)
    with context:
        backend, requests, judge = prefilled(runner([attention], 4, **fields), attention)
    graph = Graph(backend, attention, requests, "TARGET_VERIFY", DRAFTS)
    drafts = SimpleNamespace(num_tokens_per_req=DRAFTS, custom_mask=None)
    batch = requests.batch("TARGET_VERIFY", [DRAFTS] * 3, spec_info=drafts)
    tensors = qkv(3 * DRAFTS)
    wanted = judge([DRAFTS] * 3, *tensors, trees=torch.ones(3, DRAFTS, DRAFTS).bool())
    backend.init_forward_metadata(batch)
    assert_close(call(backend, attention, batch, *tensors), wanted)
    graph.load(batch)
    assert_close(graph.replay(tensors), wanted)


def random_trees(count):
    """Each draft sees itself and its ancestors."""
    trees = torch.eye(DRAFTS).bool().repeat(count, 1, 1)
    for tree in trees:
        for node in range(1, DRAFTS):
            tree[node] |= tree[torch.randint(node, ())]
    return trees


@pytest.mark.parametrize(
    ("algorithm", "usual_mode", "has_earlier_keys"),
    [("EAGLE", "FULL_MASK", False), ("NGRAM", "QLEN_ONLY", False), ("NGRAM", "FULL_MASK", True)],
)
def test_trees_of_drafts_are_verified(algorithm, usual_mode, has_earlier_keys, monkeypatch):
    """SGLang's usual layout of masks is `FULL_MASK` on a GPU, and `QLEN_ONLY` on the CPU."""
    usual = "accel.integrations.sglang.backend.default_tree_mask_mode"
    monkeypatch.setattr(usual, lambda: TreeMaskMode[usual_mode])
    context, fields = speculating(algorithm, topk=2)
    with context:
        backend, requests, judge = prefilled(runner([attention := layer()], **fields), attention)
    graph = Graph(backend, attention, requests, "TARGET_VERIFY", DRAFTS)

    def drafted(trees):
        if has_earlier_keys:
            pairs = zip(trees, requests.lens, strict=False)
            trees = [torch.cat([torch.ones(DRAFTS, n).bool(), tree], 1) for tree, n in pairs]
        masks = torch.cat([tree.flatten() for tree in trees])
        if algorithm == "EAGLE":  # it writes into the backend's buffer, and passes all of it
            assert (
                backend.verify_mask.mode == TreeMaskMode.QLEN_ONLY and backend.verify_mask.is_read
            )
            backend.verify_mask.buffer[: len(masks)] = masks
            masks = backend.verify_mask.buffer
        return SimpleNamespace(num_tokens_per_req=DRAFTS, custom_mask=masks)

    for count in (4, 3, 1):
        queries, trees, tensors = [DRAFTS] * count, random_trees(count), qkv(count * DRAFTS)
        batch = requests.batch("TARGET_VERIFY", queries, spec_info=drafted(trees))
        backend.init_forward_metadata(batch)
        wanted = judge(queries, *tensors, trees=trees)
        assert_close(call(backend, attention, batch, *tensors), wanted)
        graph.load(batch)
        assert_close(graph.replay(tensors), wanted)
        later = random_trees(count)
        backend.update_verify_buffers_to_fill_after_draft(drafted(later), 4)
        assert_close(graph.replay(tensors), judge(queries, *tensors, trees=later))


def test_local_chunks_hold_only_in_the_layers_that_ask():
    layers = layer(0, use_irope=True), layer(1)
    model = runner(layers, 4, window_layers=(0,), attention_chunk_size=16)
    backend, requests = backend_of(model), Requests(model, TOTALS)
    judges = Judge(layers[0], chunk=16), Judge(layers[1])
    for mode, queries in STEPS:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        for attention, judge in zip(layers, judges, strict=True):
            tensors = qkv(sum(queries))
            assert_close(call(backend, attention, batch, *tensors), judge(queries, *tensors))


@pytest.mark.parametrize("scales", [None, (0.03, 0.5), "parameters"])
def test_an_fp8_cache_holds_what_sglang_would_store(scales):
    attention, fp8 = layer(), {"dtype": torch.float8_e4m3fn}
    if scales == "parameters":
        scales = [torch.nn.Parameter(torch.tensor(x), requires_grad=False) for x in (0.03, 0.5)]
    attention.k_scale, attention.v_scale = scales or (None, None)
    model = runner([attention], 4, pool_options=fp8)
    own_pool = runner([attention], 4, pool_options=fp8).token_to_kv_pool
    backend, requests, judge = backend_of(model), Requests(model, TOTALS), Judge(attention)
    for mode, queries in STEPS:
        backend.init_forward_metadata(batch := requests.batch(mode, queries))
        q, *new = qkv(sum(queries))
        found = call(backend, attention, batch, q, *new)
        rows = [x.unflatten(1, (KV_HEADS, -1)).clone() for x in new]
        own_pool.set_kv_buffer(attention, batch.out_cache_loc, *rows, *scales or ())
        stored = zip(own_pool.get_kv_buffer(0), scales or (1, 1), strict=True)
        k, v = (x.float()[batch.out_cache_loc].flatten(1) * scale for x, scale in stored)
        assert_close(found, judge(queries, q, k, v))
    pool = model.token_to_kv_pool
    assert_close(pool.k_buffer + pool.v_buffer, own_pool.k_buffer + own_pool.v_buffer)  # as bytes


def test_scales_mean_nothing_to_a_cache_that_is_not_quantised():
    attention = layer()
    attention.k_scale = attention.v_scale = 0.5
    backend, requests, judge = prefilled(runner([attention]), attention)
    backend.init_forward_metadata(batch := requests.batch("DECODE", [1]))
    assert_close(call(backend, attention, batch, *(tensors := qkv(1))), judge([1], *tensors))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"use_mla_backend": True}, "latent attention"),
        ({"is_draft_worker": True}, "--speculative-draft-attention-backend"),
        ({"spec_algorithm": SpeculativeAlgorithm.DFLASH}, "speculation by DFLASH"),
        ({"pool_options": {"dtype": torch.float8_e5m2}}, "float8_e5m2 cache"),
        ({"pool_options": {"dtype": torch.bfloat16}}, "bfloat16 cache in a torch.float32 model"),
        ({"pool_options": {"kv_cache_layout": "page_major"}}, "layout 'page_major'"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start(fields, reason):
    with pytest.raises(accel.UnsupportedError, match=reason):
        backend_of(runner([layer()], **fields))


def test_a_layer_or_a_setting_is_refused_at_start():
    model = runner([layer(), layer(1, window_anchor_at_start=True)])
    with pytest.raises(accel.UnsupportedError, match="window_anchor_at_start"):
        backend_of(model)
    model = runner([layer()])
    with (
        get_parallel().override(tp_size=2, attn_tp_size=2, moe_tp_size=2, attn_dcp_size=2),
        pytest.raises(accel.UnsupportedError, match="context parallelism"),
    ):
        backend_of(model)
    with pytest.raises(accel.UnsupportedError, match="--disable-cuda-graph"):
        backend_of(model).init_cuda_graph_state(4, 4)  # the CPU's kernels plan on the host


def test_a_refused_call_stores_nothing():
    model = runner([attention := layer()])
    backend, requests = backend_of(model), Requests(model, TOTALS)
    backend.init_forward_metadata(batch := requests.batch("EXTEND", [5]))
    with pytest.raises(accel.UnsupportedError, match="the argument rel_bias"):
        call(backend, attention, batch, *qkv(5), rel_bias=torch.ones(1))
    assert not model.token_to_kv_pool.get_key_buffer(0).any()
    with pytest.raises(accel.UnsupportedError, match="bidir_blocks"):
        backend.init_forward_metadata(requests.batch("EXTEND", [5], bidir_blocks=[(0, 5)]))
    with pytest.raises(accel.UnsupportedError, match="DLLM_EXTEND"):
        backend.init_forward_metadata(requests.batch("DLLM_EXTEND", [5]))
