"""Packages that are absent, broken, too old, or for another card."""

import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.attn.dispatch.tuning import load_timings, save_timings
from accel_cuda.device.packages import PROBES
from tests.support import check_dense, make_spec

SPEC = make_spec("dense", "encoder", dtype=torch.bfloat16, head_size=128)
FLASH = "def flash_attn_func(q, k, v, return_lse=False): ...\nflash_attn_varlen_func = print\n"


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a module on disk, to be found and imported for real."""

    def write(module, source):
        folder = tmp_path.joinpath(*module.split("."))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").write_text(source)
        for name in {module, module.partition(".")[0]}:
            monkeypatch.setitem(sys.modules, name, None)  # so that the test's end removes it
            del sys.modules[name]
        monkeypatch.syspath_prepend(tmp_path)

    return write


def reasons(platform, name, spec=SPEC):
    return "; ".join(next(c.reasons for c in platform.explain(spec).candidates if c.name == name))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import its_missing_extension", "its_missing_extension"),
        ("raise OSError('libcudart.so.12')", "libcudart.so.12"),
        ("raise RuntimeError('undefined symbol')", "undefined symbol"),
        ("", "has no"),
    ],
)
@pytest.mark.parametrize(
    ("package", "backend"),
    [
        ("flashinfer", "FLASHINFER_ATTN"),
        ("flash-attn-2", "FLASH_ATTN"),
        ("flash-attn-3", "FLASH_ATTN"),
        ("flash-attn-4", "FLASH_ATTN"),
        ("sageattention", "SAGE_ATTN"),
        ("kernels", "FLASH_ATTN_HUB"),
    ],
)
def test_a_broken_package_is_not_called_absent(nvidia, install, package, backend, source, cause):
    platform = nvidia((9, 0))
    install(PROBES[package].module, source)
    assert f"{package} is installed but broken" in reasons(platform, backend)
    assert cause in reasons(platform, backend) and "absent" not in reasons(platform, backend)
    check_dense(platform.get_attn_backend(SPEC), 1, 3, 5)


def test_finding_a_package_shows_none_of_its_warnings(nvidia, install, recwarn):
    platform = nvidia((9, 0))
    loud = "import warnings\nwarnings.simplefilter('always')\nwarnings.warn('deprecated')\n"
    install(PROBES["flash-attn-4"].module, loud + FLASH)
    assert not platform.get_machine().package("flash-attn-4").fault
    assert not [each for each in recwarn if str(each.message) == "deprecated"]


def test_a_broken_version_leaves_the_next_one(nvidia, install):
    platform = nvidia((9, 0), "flash-attn-2")
    install("flash_attn_interface", "raise OSError")
    check_dense(platform.get_attn_backend(SPEC), 1, 3, 5)
    assert platform.runtime.calls == ["flash 2"]


def test_every_broken_version_is_named(nvidia, install):
    platform = nvidia((9, 0))
    install("flash_attn_interface", "raise OSError('three')")
    install("flash_attn", FLASH + "__version__ = '2.5.9'")
    assert reasons(platform, "FLASH_ATTN") == (
        "flash-attn-3 is installed but broken: OSError: three; "
        "needs flash-attn-2 2.7 or later, but it is 2.5.9"
    )


@pytest.mark.parametrize(
    ("capability", "reason"),
    [
        ((8, 0), "flash-attn-2 is installed but broken: OSError: symbol"),
        ((11, 0), "flash-attn-4 is absent (flash-attn-2 has no kernels for Blackwell"),
    ],
)
def test_version_2_alone_is_not_a_broken_version_4(nvidia, install, tmp_path, capability, reason):
    platform = nvidia(capability)
    (record := tmp_path / "flash_attn-2.8.3.dist-info").mkdir()
    (record / "METADATA").write_text("Name: flash-attn\nVersion: 2.8.3\n")
    install("flash_attn", "raise OSError('symbol')")
    install("flash_attn.cute", "import cutlass")
    assert reasons(platform, "FLASH_ATTN").startswith(reason)
    assert platform.get_machine().package("flash-attn-4") is None


def test_flashattention_4_alone_is_not_a_broken_version_2(nvidia, install):
    platform = nvidia((9, 0))
    install("flash_attn.cute", FLASH)
    machine = platform.get_machine()
    assert machine.package("flash-attn-2") is None and not machine.package("flash-attn-4").fault


def test_the_draft_inside_version_2_is_not_version_4(nvidia, install):
    platform = nvidia((10, 0))
    install("flash_attn.cute", FLASH.replace(", return_lse=False", ""))
    assert not platform.has_flash_attn_4() and "return_lse" in reasons(platform, "FLASH_ATTN")


@pytest.mark.parametrize(
    ("package", "backend", "capability"),
    [
        ("sageattention", "SAGE_ATTN", (10, 0)),
        ("sageattn3", "SAGE_ATTN_3", (10, 0)),
        ("flash-attn-3", "FLASH_ATTN", (12, 0)),
    ],
)
def test_the_card_is_checked_before_the_import(nvidia, install, package, backend, capability):
    platform = nvidia(capability)
    install(PROBES[package].module, "raise SystemExit('imported')")
    with pytest.raises(accel.UnsupportedError, match="capability.* {}.{}".format(*capability)):
        platform.get_attn_backend(SPEC, backend)


def test_trtllm_is_probed_by_symbol(nvidia):
    platform = nvidia((10, 0), "flashinfer")
    del sys.modules["flashinfer.prefill"].trtllm_ragged_attention_deepseek
    assert "has no trtllm_ragged_attention_deepseek" in reasons(platform, "TRTLLM_ATTN")
    assert not reasons(platform, "FLASHINFER_ATTN")


@pytest.mark.parametrize(("minor", "is_usable"), [(2, False), (3, True)])
def test_nvrtc_has_a_least_version(nvidia, monkeypatch, minor, is_usable):
    platform = nvidia((9, 0))
    nvrtc = SimpleNamespace(nvrtcVersion=lambda: (0, 12, minor))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc)
    assert (platform.explain(SPEC).chosen == "HOPPER_ATTN") == is_usable
    assert is_usable or "12.2 is older than 12.3" in reasons(platform, "HOPPER_ATTN")


@pytest.mark.parametrize(
    ("capability", "version", "has_any", "has_4"),
    [
        ((7, 5), 2, False, False),
        ((8, 0), 2, True, False),
        ((8, 0), 3, False, False),
        ((9, 0), 3, True, False),
        ((9, 0), 4, True, True),
        ((10, 0), 2, True, False),
        ((11, 0), 2, False, False),
        ((11, 0), 3, False, False),
        ((12, 0), 4, True, True),
    ],
)
def test_flash_attention_queries_go_by_capability(nvidia, capability, version, has_any, has_4):
    platform = nvidia(capability, f"flash-attn-{version}")
    assert (platform.has_flash_attn_package(), platform.has_flash_attn_4()) == (has_any, has_4)
    assert platform.supports_diffusion_dense_flash_attention() == has_any


def test_inductor_needs_triton(nvidia, install):
    platform = nvidia((8, 0))
    assert not platform.supports_torch_inductor()
    install("triton", "jit = print")
    assert platform.supports_torch_inductor()


def test_a_hub_kernel_is_downloaded_once_and_only_by_name(nvidia):
    platform = nvidia((9, 0), "kernels")
    assert platform.get_attn_backend(SPEC).name == "CUDNN_ATTN" and not platform.runtime.calls
    path = platform.get_diffusion_attn_backend_cls("flash-attn-3-hub", 128)
    assert pkgutil.resolve_name(path).name == "FLASH_ATTN_3_HUB"
    platform.get_attn_backend(SPEC, "FLASH_ATTN_3_HUB")
    assert platform.runtime.calls == ["download"]


def test_a_hub_loaders_failure_is_reported(nvidia):
    def get_kernel(repository, version):
        raise FileNotFoundError("no build for this torch")

    platform = nvidia((9, 0), "kernels")
    sys.modules["kernels"].get_kernel = get_kernel
    cause = "kernels-community/flash-attn2: FileNotFoundError: no build for this torch"
    with pytest.raises(accel.UnsupportedError, match=cause):
        platform.get_attn_backend(SPEC, "FLASH_ATTN_HUB")
    with pytest.raises(accel.UnsupportedError, match=cause):
        platform.get_diffusion_attn_backend_cls("FLASH_ATTN_HUB", 64)


def test_tuning_results_outlive_finding_a_package_that_was_always_there(
    nvidia, monkeypatch, tmp_path
):
    monkeypatch.setenv("ACCEL_CACHE_DIR", str(tmp_path / "cache"))
    timings = {"some shape": {"CUDNN_ATTN": 5.0}}
    save_timings(nvidia((9, 0)).get_machine(), {SPEC: timings})
    machine = nvidia((9, 0), "fa3-fwd", "vllm-flash-attn-3").get_machine()
    assert machine.package("vllm-flash-attn-3") and load_timings(machine, SPEC) == timings
    assert not load_timings(nvidia((9, 0), "flashinfer").get_machine(), SPEC)
