"""`accel bench` and `accel tune`. No test looks at how long anything took."""

import dataclasses
import json
import os
from xml.etree import ElementTree

import pytest
import torch

import accel
from accel.attn.backends.reference import ReferenceBackend
from accel.attn.capabilities import Capabilities, Feature
from accel.bench import compare
from accel.bench.built_in import QUICK
from accel.bench.portable import Bench
from accel.bench.problem import Contender, Problem
from accel.bench.workloads import Workload, built_in_workloads, read_workloads
from accel.cli.main import main
from accel.cpu.platform import CpuPlatform
from accel.cpu.sdpa import CpuSdpaBackend
from tests.support import make_spec, stored

LAYER = {"num_heads": 4, "num_kv_heads": 2, "head_size": 16, "dtype": "fp32"}
DECODE = {**LAYER, "layout": "paged", "attn_type": "decoder", "query_lens": [1, 3]}
ROWS = [
    {**DECODE, "name": "$<b>&$", "kv_lens": [40, 70], "shared_prefix": 32},
    {**DECODE, "kv_lens": [40, 70], "window": 9},
    {**DECODE, "layout": "packed", "attn_type": "encoder", "query_lens": [5, 9]},
    {**DECODE, "layout": "dense", "query_lens": [8, 8], "valid_keys": [3, 8]},
    {
        **DECODE,
        "layout": "dense",
        "attn_type": "encoder_decoder",
        "kv_lens": [9],
        "query_lens": [4],
    },
]
TUNE = "tune --type decoder --layout paged --heads 4 --kv-heads 2 --head-size 64 --dtype fp32"


@pytest.fixture(autouse=True)
def made_up_ceilings(request, monkeypatch):
    """Measuring them takes longer than all else here."""
    if "writes_a_table" not in request.node.name:
        monkeypatch.setattr(
            "accel.cli.bench.measure_ceilings", lambda *_: compare.Ceilings(1.0, 9.0)
        )


@pytest.fixture
def workloads(tmp_path):
    path = tmp_path / "workloads.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    return path


def test_bench_writes_a_table_json_and_a_chart(accel_says, workloads, tmp_path):
    pytest.importorskip("matplotlib")
    output, chart = tmp_path / "out" / "results.json", tmp_path / "chart.svg"
    assert "Geometric mean" in accel_says("bench", workloads, "--output", output, "--chart", chart)
    rows = json.loads(output.read_text())["rows"]
    assert [row["backend"] for row in rows] == ["CPU_ATTN"] * 3 + ["TORCH_SDPA"] * 2
    assert all(row["lead"] == row["peers"]["torch"]["us"] / row["accel"]["us"] for row in rows)
    assert "$<b>&$" in [element.text for element in ElementTree.parse(chart).iter()]


CACHED = {**DECODE, "kv_lens": [40, 70]}
LONG = {**DECODE, "layout": "dense", "query_lens": [300]}
FEATURE_ROWS = [
    {**CACHED, "kv_dtype": "fp8", "matmul_dtype": "fp8"},
    {**CACHED, "kv_dtype": "int8", "latent": True, "value_head_size": 8, "sinks": True},
    {**CACHED, "top_k": 16},
    {**CACHED, "tree": True},
    {**CACHED, "spans": [[], [[50, 70]]], "window": 4},
    {**CACHED, "chunk": 32},
    {**CACHED, "alibi": True},
    {**LONG, "top_k": 16, "latent": True},
    {**LONG, "block_density": 0.3, "sparse_block": 64},
]


def test_bench_times_each_cache_mask_and_bias(accel_says, workloads):
    workloads.write_text("\n".join(map(json.dumps, FEATURE_ROWS)))
    rows = accel_says("bench --json", workloads)["rows"]
    assert [("us" in row["accel"], row["peers"]) for row in rows] == [(True, {})] * len(
        FEATURE_ROWS
    )


@pytest.mark.parametrize("row", FEATURE_ROWS[2:], ids=str)
def test_a_result_that_ignores_the_pattern_is_not_timed(workloads, row):
    workloads.write_text(json.dumps(row))
    platform, (workload,) = accel.get_platform("cpu"), read_workloads(workloads)
    problem, plain = (Problem(workload, platform) for _ in range(2))
    plain.q, plain.k, plain.v, plain._patterns = problem.q, problem.k, problem.v, {}
    plain.workload = dataclasses.replace(workload, spans=None)
    backend = platform.get_attn_backend(dataclasses.replace(workload.spec, chunk=None))
    result = compare.measure(Bench(platform), problem, lambda _: plain.through(backend))
    assert "wrong result" in result["failed"]


def test_the_floor_follows_top_k_and_the_size_of_the_cache(workloads):
    workloads.write_text(json.dumps({**CACHED, "top_k": 16, "kv_dtype": "fp8", "latent": True}))
    problem = Problem(read_workloads(workloads)[0], accel.get_platform("cpu"))
    assert problem.least_work() == (4 * 16 * 4 * 4 * 16, 4 * 4 * 32 * 4 + 4 * 16 * 2 * 16)


def test_tune_takes_each_cache_mask_and_bias(accel_says):
    flags = "--kv-dtype int8 --latent --key-indices --mask --spans --chunk 64 --alibi"
    report = accel_says(f"{TUNE} {flags} --sequences 2 --query-lens 4 --kv-lens 100 --json")
    assert list(report["winners"]) == ["sequences=2 queries=4 keys=128 mask=none"]
    assert not report["failures"]


def test_workloads_of_version_1(workloads):
    workloads.write_text(stored("workloads-1.jsonl"))
    paged = make_spec("paged", num_heads=8, dtype=torch.float16, window=40, block_size=32)
    sizes = {"num_kv_heads": 4, "head_size": 32, "dtype": torch.bfloat16}
    dense = make_spec("dense", "encoder", **sizes, has_mask=True)
    assert read_workloads(workloads) == [
        Workload("decode", paged, [1, 3], [90, 70], shared_prefix=64),
        Workload("line 2", dense, [8, 8], [8, 8], valid_keys=[3, 8]),
    ]


def test_results_keep_the_fields_of_version_1(accel_says, workloads):
    def form(value, path=""):
        if isinstance(value, dict):
            own = (form(item, f"{path}.{key}") for key, item in value.items() if key != "libraries")
            return set().union(*own)
        return form(value[0], path) if isinstance(value, list) else {(path, type(value))}

    workloads.write_text(json.dumps(DECODE))
    assert form(accel_says("bench --json", workloads)) >= form(json.loads(stored("bench-1.json")))


def test_a_stored_result_of_version_1_is_shown_and_drawn(accel_says, accel_refuses, tmp_path):
    pytest.importorskip("matplotlib")
    (path := tmp_path / "old.json").write_text(stored("bench-1.json"))
    lines = accel_says("bench --show", path, "--chart", tmp_path / "old.svg").splitlines()
    assert " ".join(lines[-3].split()) == "decode 1.5 40.0 2.00 - TORCH_SDPA torch 80.0"
    assert "decode" in [element.text for element in ElementTree.parse(tmp_path / "old.svg").iter()]
    assert "measures nothing" in accel_refuses("bench --quick --show", path)
    for content, cause in (
        ('{"version": 2}', "version 2"),
        ("[", "JSON"),
        ('{"version": 1}', "rows"),
    ):
        path.write_text(content)
        assert cause in accel_refuses("bench --show", path)


def test_a_row_is_printed_and_kept_before_the_next_begins(workloads, tmp_path, monkeypatch, capsys):
    def once(*arguments):
        monkeypatch.setattr("accel.cli.bench.compare", interrupt)
        return compare.compare(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("accel.cli.bench.compare", once)
    assert main(["bench", str(workloads), "--output", str(tmp_path / "part.json")]) == 130
    assert capsys.readouterr().out.splitlines()[-1].startswith("$<b>&$")
    assert len(json.loads((tmp_path / "part.json").read_text())["rows"]) == 1


def test_the_filter_and_the_quick_mode(accel_says, accel_refuses, monkeypatch):
    def only_named(platform, bench, workload, peers, ceilings):
        row = {"name": workload.name, "floor_us": 1, "backend": None, "lead": None, "accel": {}}
        return row | {"peers": {name: {} for name in peers}}

    def rows(flags):
        return {row["name"]: [*row["peers"]] for row in accel_says(f"bench --json {flags}")["rows"]}

    monkeypatch.setattr("accel.cli.bench.compare", only_named)
    monkeypatch.setattr(Bench, "compiling_peers", ("torch",))
    assert rows("--only DECODE-1x") == {"decode-1x32k": ["torch"], "decode-1x1k": ["torch"]}
    assert len(rows("--only core")) == len(rows("--only features")) == 23
    assert rows("--quick") == {name: [] for name in QUICK}
    assert "matches none of dense-" in accel_refuses("bench --only nothing")
    assert "regular expression" in accel_refuses("bench --only (")


def test_a_patterns_cost_is_over_the_same_batch_without_it(accel_says, workloads):
    workloads.write_text("\n".join(map(json.dumps, FEATURE_ROWS)))
    plain = [workload.without_patterns() for workload in read_workloads(workloads)]
    assert [bool(each) for each in plain] == [False] * 3 + [True] * 4 + [False, True]
    assert plain[5].kv_lens == [8, 6] and plain[5].spec == plain[6].spec == plain[3].spec
    (row,) = accel_says("bench --json --only 4", workloads)["rows"]
    assert row["cost"] == row["accel"]["us"] / row["plain"]["us"]


def test_a_peer_is_asked_only_for_what_it_knows(accel_says, workloads, monkeypatch):
    workloads.write_text("\n".join(map(json.dumps, FEATURE_ROWS[5:7])))
    monkeypatch.setattr(Bench, "peer_features", {"torch": [Feature.ALIBI]})
    chunked, alibi = accel_says("bench --json", workloads)["rows"]
    assert not chunked["peers"] and "wrong result" in alibi["peers"]["torch"]["failed"]


def test_a_wrong_result_is_not_timed(workloads):
    platform = accel.get_platform("cpu")
    problem = Problem(read_workloads(workloads)[0], platform)
    result = compare.measure(Bench(platform), problem, lambda p: Contender(lambda: p.q))
    assert list(result) == ["failed"] and "wrong result" in result["failed"]


def test_the_floor_counts_visible_keys_and_a_shared_prefix_once(workloads):
    problem = Problem(read_workloads(workloads)[0], accel.get_platform("cpu"))
    scores, rows = 40 + 68 + 69 + 70, 4 * 4 + (40 + 70 - 32) * 2
    assert problem.least_work() == (scores * 4 * 4 * 16, rows * 2 * 16 * 4)


@pytest.mark.parametrize("full_size", [False, True])
def test_the_built_in_workloads_cover_each_layout(full_size):
    assert {w.spec.layout for w in built_in_workloads(full_size)} == {"dense", "packed", "paged"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(workloads, encoding):
    clean, text = read_workloads(workloads), workloads.read_text()
    saved = (
        text.replace("\n", "\r\n").replace('"layout": "paged"', '"Layout": "PAGED"') + "\r\n\r\n"
    )
    workloads.write_bytes(saved.encode(encoding))
    assert read_workloads(workloads) == clean


def test_comments_and_separators_between_workloads(workloads):
    first, second = (json.dumps(row | {"name": "a # b"}) for row in ROWS[:2])
    workloads.write_text(f"{first}\n{second}")
    clean = read_workloads(workloads)
    workloads.write_text(f"# mine\n{first},  // the first\n\ufeff  // more\n{second} # last")
    assert read_workloads(workloads) == clean and clean[0].name == "a # b"
    workloads.write_text(f"{first}, {second}")
    with pytest.raises(accel.InvalidInputError, match=r"line 1: .*more follows the object"):
        read_workloads(workloads)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"softcap": 1}, "unknown key 'softcap'"),
        ({"windw": 1}, "did you mean window?"),
        ({"layout": "pagd"}, "did you mean paged?"),
        ({"Layout": "dense"}, "'layout' is given twice"),
        ({"version": 2}, "version"),
        ({"num_heads": None}, "num_heads must be given"),
        ({"query_lens": 3}, "query_lens"),
        ({"kv_lens": [1]}, "kv_lens"),
        ({"kv_lens": [0, 5]}, "queries and keys"),
        ({"layout": "dense"}, "equal"),
        ({"shared_prefix": 2}, "shared_prefix"),
        ({"layout": "dense", "query_lens": [2], "valid_keys": 1}, "valid_keys"),
        ({"valid_keys": [1, 1]}, "valid_keys needs layout 'dense'"),
        ({"layout": "dense", "query_lens": [2], "tree": True}, "tree needs layout"),
        ({"kv_dtype": "fp4"}, "kv_dtype"),
        ({"top_k": 0}, "top_k"),
        ({"layout": "dense", "query_lens": [2], "block_density": 15}, "block_density"),
        ({"spans": [[[2, 1]], []]}, "spans[0][0]"),
    ],
)
def test_a_bad_workload_is_reported_with_its_line(accel_refuses, workloads, change, cause):
    workloads.write_text(f"\n{json.dumps(DECODE | change)}")
    message = accel_refuses("bench", workloads)
    assert "line 2" in message and cause in message


def test_bench_refuses_before_it_measures(accel_refuses, workloads, tmp_path):
    assert "unknown peer" in accel_refuses("bench --peers nobody", workloads)
    assert ".svg or .png" in accel_refuses("bench --chart chart.bmp", workloads)
    assert "workload file" in accel_refuses("bench", workloads, "--output", workloads)
    assert "cannot write" in accel_refuses("bench", workloads, "--output", tmp_path)
    assert "cannot read" in accel_refuses("bench", tmp_path / "absent.jsonl")
    chart = tmp_path / "a.svg"
    assert "both" in accel_refuses("bench", workloads, "--output", chart, "--chart", chart)
    os.mkfifo(tmp_path / "pipe")
    assert "cannot write" in accel_refuses("bench", workloads, "--output", tmp_path / "pipe")


@pytest.mark.parametrize(
    "change",
    [{"num_heads": 1 << 20, "head_size": 1 << 20}, {"block_size": 1 << 20, "head_size": 1 << 20}],
)
def test_a_workload_too_large_is_refused_first(accel_refuses, workloads, monkeypatch, change):
    workloads.write_text(f"{json.dumps(DECODE)}\n{json.dumps(DECODE | change)}")
    monkeypatch.setattr(Bench, "device_us", lambda *_: pytest.fail("it measured"))
    assert "line 2 needs" in accel_refuses("bench", workloads)


def test_each_dtype_has_its_own_floor(accel_says, workloads, monkeypatch):
    workloads.write_text(f"{json.dumps(DECODE)}\n{json.dumps(DECODE | {'dtype': 'fp64'})}")
    monkeypatch.setattr(
        "accel.cli.bench.measure_ceilings", lambda _, d: compare.Ceilings(1 / d.itemsize, 1e9)
    )
    single, double = accel_says("bench --json", workloads)["rows"]
    assert double["floor_us"] == 2 * single["floor_us"]


def test_choice_follows_what_tune_stored(accel_says, monkeypatch):
    class Rival(ReferenceBackend):
        name, capabilities = "RIVAL", Capabilities()

    class Wrong(Rival):
        name = "WRONG"

        def build_varlen(self, metadata):
            impl = super().build_varlen(metadata)
            impl.forward = lambda inputs: (inputs.q, None)
            return impl

    order = CpuSdpaBackend, Wrong, Rival, ReferenceBackend
    monkeypatch.setattr(CpuPlatform, "attention_order", classmethod(lambda *_: order))
    times = iter([9.0, 2.0])
    monkeypatch.setattr(Bench, "device_us", lambda *_: next(times))

    tuned = accel_says(f"{TUNE} --sequences 2 --query-lens 1 --kv-lens 64 --json")

    assert list(tuned["winners"].values()) == ["RIVAL"] and list(tuned["failures"]) == ["WRONG"]
    backend = accel.get_platform("cpu").get_attn_backend(make_spec("paged"))
    for keys, winner in ((50, "RIVAL"), (10, "TORCH_SDPA")):
        batch = accel.Batch(
            query_lens=[1, 1], kv_lens=[keys] * 2, block_tables=[range(4), range(4, 8)]
        )
        assert backend.plan(batch).backend_name == winner


def test_tune_says_when_there_is_nothing_to_choose(accel_says, monkeypatch):
    order = CpuSdpaBackend, ReferenceBackend
    monkeypatch.setattr(CpuPlatform, "attention_order", classmethod(lambda *_: order))
    text = accel_says(TUNE)
    assert "nothing to choose: only TORCH_SDPA" in text and text.count("sequences=") == 1


def test_tune_refuses_bad_sizes(accel_refuses):
    assert "--kv-lens" in accel_refuses(f"{TUNE} --kv-lens 5,-1")


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ("--query-lens 1 --kv-lens 4096,8192", "sequences=1 queries=1 keys=8192"),
        ("--query-lens 1 --sequences 16,32", "sequences=32 queries=1 keys=256"),
        ("--query-lens 2048", "sequences=1 queries=2048 keys=2048"),
    ],
)
def test_tune_measures_each_size_that_was_asked_for(accel_says, monkeypatch, sizes, shape):
    monkeypatch.setattr(Bench, "repeats", 1)
    assert f"{shape} mask=none" in accel_says(f"{TUNE} {sizes} --json")["timings"]
