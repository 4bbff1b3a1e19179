"""Finding the compiler, keeping what it built, and doing without it."""

import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import accel
from accel.attn.dispatch.tuning import load_timings, save_timings
from accel.cli import info
from accel.cpu import compiler, library, platform
from accel.utils import jit
from accel.utils.jit import cached_binary
from tests.support import check_paged, make_spec

CPU = accel.get_platform("cpu")
SPEC = make_spec("paged")
REMEMBERING = {
    compiler.system_compiler: (compiler, library),
    compiler.compiler_package: (compiler, platform),
    library._library_or_error: (library,),
}


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def new_process(monkeypatch):
    """What a process remembers is put aside, so that the session's one build is kept."""
    for function, modules in REMEMBERING.items():
        forgetful = functools.cache(function.__wrapped__)
        for module in modules:
            monkeypatch.setattr(module, function.__name__, forgetful)
    monkeypatch.setenv("ACCEL_PLATFORM", "cpu")


def assert_the_fallback_serves():
    backend = CPU.get_attn_backend(SPEC)
    check_paged(backend, [1, 3], [40, 9])
    assert backend.name == "TORCH_SDPA"


def state_in_info():
    row = info.run(None).data["backends"][0]
    assert row["name"] == "CPU_ATTN"
    return f"{row['state']}: {row['reasons'][0]}"


def test_without_a_compiler(new_process, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_the_fallback_serves()
    assert state_in_info().startswith("absent: c++ is absent (the kernel is built on first use")
    with pytest.raises(accel.UnsupportedError, match=r"install g\+\+ or clang\+\+, or set CXX"):
        CPU.get_attn_backend(SPEC, "CPU_ATTN")


@pytest.mark.parametrize(
    ("command", "cause"),
    [("false", "false failed: exit status 1"), ("no-such-cxx", "no-such-cxx"), ("'", "quotation")],
)
def test_with_a_broken_compiler(new_process, monkeypatch, command, cause):
    monkeypatch.setenv("CXX", command)
    assert_the_fallback_serves()
    assert state_in_info().startswith("installed but broken") and cause in state_in_info()


def test_a_failed_build_is_told_and_not_tried_again(new_process, folder, monkeypatch, caplog):
    (source := folder.parent / "attention.cpp").write_text("#error out of order\n")
    monkeypatch.setattr(library, "SOURCE", source)
    monkeypatch.setattr(jit, "MOMENT_SECONDS", 0)
    assert_the_fallback_serves()
    assert "is compiling its CPU attention kernel" in caplog.text
    assert "skips CPU_ATTN" in caplog.text and "out of order" in caplog.text
    source.unlink()
    with pytest.raises(accel.AccelError, match="out of order"):
        check_paged(CPU.get_attn_backend(SPEC, "CPU_ATTN"), [1], [1])


def test_a_build_is_kept_by_source_compiler_and_processor(folder, monkeypatch):
    source, header = folder.parent / "attention.cpp", folder.parent / "name.h"
    source.write_text(
        '#include "name.h"\nEXPORT int attend() { return N; }\nEXPORT void write_cache() {}'
    )
    monkeypatch.setattr(library, "SOURCE", source)
    own = compiler.system_compiler()
    other_processor = dataclasses.replace(own, macros=own.macros + "\n#define __MORE__ 1")
    other_command = dataclasses.replace(own, command=(*own.command, "-DOTHER"))
    for each, number, files in (
        (own, 1, 1),
        (own, 1, 1),
        (own, 2, 2),
        (other_processor, 2, 3),
        (other_command, 2, 4),
    ):
        export = 'extern "C" __attribute__((visibility("default")))'
        header.write_text(f"#define EXPORT {export}\n#define N {number}\n")
        assert library.build(each)["attend"]() == number
        assert len(list(folder.glob("kernels/*"))) == files


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_file_is_built_again(folder, damage):
    assert cached_binary("recipe", lambda: b"first") == b"first"
    assert cached_binary("recipe", lambda: b"second") == b"first"
    (path,) = folder.glob("kernels/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cached_binary("recipe", lambda: b"third") == b"third"
    assert cached_binary("recipe", lambda: b"fourth") == b"third"


def test_builds_at_the_same_time_leave_one_whole_file(folder):
    together, binary = threading.Barrier(4), bytes(range(256)) * 1000

    def build():
        together.wait(60)
        return binary

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cached_binary, ["recipe"] * 4, [build] * 4)) == {binary}
    assert len(list((folder / "kernels").iterdir())) == 1
    assert cached_binary("recipe", lambda: b"") == binary


def test_a_folder_that_cannot_be_written_costs_a_warning(folder, caplog):
    folder.write_text("a file, which stops root too")
    assert cached_binary("recipe", lambda: b"built") == b"built"
    assert "cannot keep a compiled kernel" in caplog.text


def test_tuning_results_from_before_the_compiler_mattered_still_hold(folder):
    machine, timings = CPU.get_machine(), {"shape": {"TORCH_SDPA": 1.0}}
    assert [package.name for package in machine.packages] == ["accel", "torch", "c++"]
    save_timings(dataclasses.replace(machine, packages=machine.packages[:2]), {SPEC: timings})
    assert load_timings(machine, SPEC) == timings


@pytest.mark.parametrize("has_amx", [False, True])
def test_long_bfloat16_queries_go_to_torch_where_it_has_amx(monkeypatch, has_amx):
    monkeypatch.setattr(platform, "has_amx", lambda: has_amx)

    def chosen(dtype, queries):
        batch = accel.Batch(query_lens=[queries], kv_lens=[1000])
        return CPU.explain(make_spec("packed", dtype=dtype), batch).chosen

    assert chosen(torch.bfloat16, 512) == ("TORCH_SDPA" if has_amx else "CPU_ATTN")
    assert chosen(torch.bfloat16, 4) == chosen(torch.float32, 512) == "CPU_ATTN"
