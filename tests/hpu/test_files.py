"""Bucket files, length logs, and the command that turns one into the other."""

import json
import os

import pytest

import accel
from accel.cli.main import main
from accel_hpu.bucketing import BucketError, format_buckets, parse_buckets
from accel_hpu.bucketing.length_log import parse_lengths
from accel_hpu.bucketing.score import row_cost
from benchmarks import gaudi_prefill
from tests.hpu.support import part_of
from tests.support import stored

BUCKETS = [(1, 256, 0), (1, 256, 4), (1, 512, 0), (1, 512, 4), (2, 1, 32), (2, 1, 64)]
FORMAT_1 = stored("buckets-1.txt")


@pytest.mark.parametrize(
    "text",
    [
        FORMAT_1,
        "(1, [256, 512], [0, 4])\n(2, 1, range(32, 96, 32))",
        "\ufeff# mine\r\n\r\n (1,[256,512,],[0,4]),  # rows\r\n(2, 1, RANGE(64, 0, -32))\r\n",
        "1; [256; 512]; [0; 4]\r2\t1\t[32 64]\r2,1,32",
    ],
)
def test_forms_of_bucket_file(text):
    assert parse_buckets(text) == BUCKETS
    assert format_buckets(parse_buckets(text)) == FORMAT_1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("(1, 128)", "expected"),
        ("(1, 128, 0, 0)", "expected"),
        ("(1, 128, 0", "whole number"),
        ("(1, 12.5, 0)", "whole number"),
        ("(0, 128, 0)", "batch must be"),
        ("(1, 128, range(-2, 2))", "context must be"),
        ("(1, [1,024], 0)", "thousands separator"),
        ("(1, [], 0)", "no value"),
        ("(1, range(1, 9, 0), 0)", "expected range"),
        ("(1, range(1, 10002), 0)", "over 10000"),
        ("(range(1, 9999), range(1, 9999), range(1, 9999))", "limit of 100000"),
        ("(1, __import__('os'), 0)", "whole number"),
        ("# accel buckets, format 2", "newer accel"),
    ],
)
def test_a_bad_bucket_line(line, cause):
    with pytest.raises(BucketError, match=f"^mine, line 3: .*{cause}"):
        parse_buckets(f"(1, 64, 0)\r\n\r\n{line}", "mine")


@pytest.mark.parametrize(
    "text",
    [
        "412\n7\n1024",
        '[\n  412,\n  {"length": 7}, 1024\n]',
        '\ufeff# lengths\r\n\r\n"412",\r\n 7.0  # short\r\n1.024000e+03\r\n',
        "Prompt Length\n412\n7\n1024\n",
        "sep=;\nid;Input_Tokens;output_tokens\n1;412;5\n;;\n2;7;\n3;1024;9",
        ",length\n0,412\n1,7\n2,1024",
        "time  prompt_len\n0.5  412\n0.7  7\n0.9  1024",
        'prompt,prompt_len\n"a, b\n# c",412\nd,7\n"",1024',
        "user\tprompt_tokens\tout\n\t412\t900\nb\t7\t\n \t1024\t900",
        "\tlength\tout\n0\t412\t9\n1\t7\t9\n2\t1024\t9",
        'prompt,len\n# Title,412\n# a comment, no more\n"#tag",7\n{"a": 1},1024',
        'prompt,len\n"the\n\nlength\n5\n",412\nsep=;,7\ntokens,1024',
        pytest.param(f"prompt,len\n{'x' * 150_000},412\nb,7\nc,1024", id="a long cell"),
        "Export of 3 March\nRows,3\n\nid,prompt_tokens\n1,412\n2,7\n3,1024",
        "Prompt lengths;;\nid;len;out\n1;412;5\n2;7;5\nid;len;out\n3;1024;5",
        "len,out\n412,5\n#9,5\n7,5\n1024,5",
        '{"usage": {"prompt_tokens": 412, "total_tokens": 500}}\n{"prompt": {"tokens": 7}}\n'
        '{"request": {"inputs": "Hi"}, "reply": {"length": 9}, "length": 1024}',
        '{"prompt_len": 412, "len": 1}\n{"prompt_len": 7}\n{"PROMPT_LEN": "1024"}',
    ],
)
def test_forms_of_length_log(text):
    assert parse_lengths(text) == [412, 7, 1024]


def test_a_column_can_be_named():
    assert parse_lengths("a,b\n1,2\n3,4", column="B") == [2, 4]
    for name in ("b", "usage.b"):
        assert parse_lengths('{"len": 1, "usage": {"b": 2}}', column=name) == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5\n\nabc", "line 3: a length is one whole number"),
        ("abc\n5", "line 1: expected a length"),
        ("5\n0", "line 2: a length"),
        ("5\n-3", "line 2: a length"),
        ("5\n2.5", "line 2: a length"),
        ("5\n7 8", "line 2: a length"),
        ("5\n1e99", "line 2: a length"),
        ("5\n1,024", "line 2: .* is ambiguous"),
        ("5\n1.000", "line 2: .* is ambiguous"),
        ("length\n1,024", "line 2: the row has 2 values"),
        ("input_len,prompt_len\n1,2", "line 1: .*--column"),
        ('len\n5\n"7', "line 3: the row is malformed"),
        ('{"len": 5}\n{"len": true}', "line 2: a length"),
        ('{"len": 5', "line 1: .* not one JSON object"),
        ("id,len\n1,5\nTotal,5", "line 3: .* a summary"),
        ("[5,\n0]", "item 2: a length"),
        ("[5,\n6", "line 2: not JSON"),
        ("user len out\n     30  900", "line 2: the row has 2 values"),
        ("user,len,out\na,,900", "line 2: a length"),
        ("prompt,len\n#a, b,5", "line 2: the row has 3 values"),
        ("id,len\n1,x\nid,len\n2,5", "line 2: a length"),
        ('prompt,len\n"a\n\nb",5\nc,x', "line 5: a length"),
        ('{"reply": {"tokens": 900}}', "line 1: .*--column"),
        ('{"usage": {"prompt_tokens": null}, "length": 900}', "line 1: a length"),
        ("# nothing\n", "holds no prompt length"),
    ],
)
def test_a_bad_log(text, message):
    with pytest.raises(BucketError, match=message):
        parse_lengths(text)


def run_command(capsys, *arguments):
    code = main(["buckets", *map(str, arguments)])
    return code, *capsys.readouterr()


def test_the_written_file_gives_a_backend_the_cost_that_was_printed(
    make, tmp_path, capsys, monkeypatch
):
    log, output = tmp_path / "lengths.txt", tmp_path / "fitted.txt"
    log.write_text("\n".join(map(str, gaudi_prefill.lengths_of("bimodal", 0, 2000))))
    code, printed, _ = run_command(capsys, log, "-o", output, "--count", 8, "--json")
    report = json.loads(printed)
    flops = {scheme["name"]: scheme["flops"] for scheme in report["schemes"]}
    assert code == 0 and report["held_out"] and len(report["row_lengths"]) <= 8
    assert flops["fitted"] < flops["accel's own"] < flops["vendor's default"]

    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(output))
    backend, rows, lengths = make("packed"), [], []
    for step in gaudi_prefill.steps_of("bimodal", 1, 600):
        batch = accel.Batch(query_lens=step)
        rows += [backend.plan(part_of(batch, group)).num_tokens for group in backend.split(batch)]
        lengths += step
    assert set(rows) <= set(report["row_lengths"])
    served = sum(map(row_cost, rows)) / sum(map(row_cost, lengths))
    assert served == pytest.approx(flops["fitted"], abs=0.02)


def test_the_table_and_prompts_over_the_budget(tmp_path, capsys):
    (tmp_path / "log").write_text("100\n1100\n")
    code, printed, _ = run_command(capsys, tmp_path / "log", "--max-tokens", 512)
    assert code == 0 and "vendor's merged exp" in printed
    assert "Fitted row lengths: 128 256 384 512" in printed and "as chunks: 1" in printed


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("5\nfive\n", [], "log, line 2"),
        ("5\n", ["--count", 0], "--count must be"),
        ("5\n", ["--max-tokens", -1], "max_tokens must be"),
        ("5\n", ["-o", "log"], "overwrite the log"),
        ("5\n", ["-o", "."], "cannot write .: Is a directory"),
        ("5\n", ["-o", "log/out"], "cannot write log/out"),
    ],
)
def test_the_command_refuses_and_writes_nothing(
    tmp_path, capsys, monkeypatch, text, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text(text)
    code, _, error = run_command(capsys, "log", "-o", "out", *options)
    assert code == 2 and message in error
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_stray_bytes_beside_the_numbers_do_not_matter(make, tmp_path, capsys, monkeypatch):
    (tmp_path / "log").write_bytes("user,len\nRené,30\nZoë,12".encode("cp1252"))
    assert json.loads(run_command(capsys, tmp_path / "log", "--json")[1])["tokens"] == 42
    (tmp_path / "buckets").write_bytes("# René\n(1, 96, 0)".encode("cp1252"))
    monkeypatch.setenv("VLLM_BUCKETING_FROM_FILE", str(tmp_path / "buckets"))
    assert make("packed").buckets == ((1, 96, 0),)


def test_the_output_goes_through_links_and_pipes(tmp_path, capsys):
    log, plain, link, pipe = (tmp_path / name for name in ("log", "plain", "link", "pipe"))
    log.write_text("5\n")
    link.symlink_to("target")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert [run_command(capsys, log, "-o", path)[0] for path in (plain, link, pipe)] == [0] * 3
        assert reader.read() == (tmp_path / "target").read_text() == plain.read_text()
    assert link.is_symlink() and pipe.is_fifo()
