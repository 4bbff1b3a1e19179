"""A platform's attention methods, and the variable that overrides them."""

import pkgutil

import pytest
import torch

import accel
from accel.machine import Package
from tests.attn.fakes import fake_backend, fake_platform
from tests.support import make_spec

VARIABLE = "ACCEL_ATTENTION_BACKEND"
SPEC = make_spec("dense")


@pytest.fixture
def platform():
    return fake_platform(
        fake_backend("FLASH_ATTN", packages=("flash",)),
        fake_backend("TRTLLM_ATTN", head_sizes=[128], dtypes=[torch.bfloat16]),
        fake_backend("CUDNN_ATTN", head_sizes=[64, 128]),
        packages=(Package("flash", fault="ImportError: undefined symbol"),),
    )


def test_each_layer_gets_its_own_choice(platform):
    specs = SPEC, make_spec("dense", head_size=512)
    assert [platform.get_attn_backend(spec).name for spec in specs] == ["CUDNN_ATTN", "TORCH_SDPA"]
    assert [platform.explain(spec).chosen for spec in specs] == ["CUDNN_ATTN", "TORCH_SDPA"]


def test_a_named_backend_that_cannot_serve_says_why_and_who_can(platform):
    with pytest.raises(accel.UnsupportedError, match=r"broken: .*undefined symbol. CUDNN_ATTN can"):
        platform.get_attn_backend(SPEC, "flash")


def test_an_argument_beats_the_variable_and_empty_means_unset(platform, monkeypatch):
    monkeypatch.setenv(VARIABLE, " torch-sdpa ")
    names = [platform.get_attn_backend(SPEC, name).name for name in (None, "", "reference")]
    assert names == ["TORCH_SDPA", "TORCH_SDPA", "REFERENCE"]
    assert (platform.explain(SPEC).chosen, platform.explain(SPEC).basis) == ("TORCH_SDPA", VARIABLE)
    monkeypatch.setenv(VARIABLE, "")
    assert platform.get_attn_backend(SPEC).name == "CUDNN_ATTN"


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("trtllm", accel.UnsupportedError),
        ("hpu", accel.UnsupportedError),
        ("nonsense", accel.InvalidInputError),
    ],
)
def test_an_error_from_the_variable_names_it(platform, monkeypatch, name, error):
    monkeypatch.setenv(VARIABLE, name)
    with pytest.raises(error, match=f"{VARIABLE}, which applies to every layer"):
        platform.get_attn_backend(SPEC)


def test_explain_chooses_nothing_when_the_forced_backend_cannot_serve(platform, monkeypatch):
    monkeypatch.setenv(VARIABLE, "trtllm")
    verdict = platform.explain(SPEC)
    assert (verdict.chosen, verdict.candidates[0].name) == (None, "TRTLLM_ATTN")
    assert len(verdict.candidates[0].reasons) == 2


def test_explain_reads_a_batch_in_the_blocks_that_the_backend_would_use():
    platform = fake_platform(fake_backend("BIG_BLOCKS", block_size_multiple=64))
    batch = accel.Batch(query_lens=[1], kv_lens=[60], block_tables=[[0]])
    assert platform.explain(make_spec("paged"), batch).chosen == "BIG_BLOCKS"
    assert platform.explain(SPEC, accel.Batch(query_lens=[9])).chosen == "BIG_BLOCKS"


def test_one_block_size_for_several_layers(platform):
    free, fixed = make_spec("paged"), make_spec("paged", block_size=32)
    sizes = [platform.get_block_size(iter(specs)) for specs in ([], [SPEC, free], [free, fixed])]
    assert sizes == [16, 16, 32]
    for specs, message in (
        ([fixed, make_spec("paged", block_size=128)], r"\[32, 128\]"),
        (free, "list of AttentionSpec"),
        (["paged"], "accel.AttentionSpec"),
    ):
        with pytest.raises(accel.InvalidInputError, match=message):
            platform.get_block_size(specs)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((None, 128), "TRTLLM_ATTN"),
        ((None, -1), "TRTLLM_ATTN"),
        ((None, 128, False), "CUDNN_ATTN"),
        (("trtllm", 128, False), "TRTLLM_ATTN"),
        ((None, 64), "CUDNN_ATTN"),
        ((None, 72), "TORCH_SDPA"),
    ],
)
def test_the_diffusion_backend(platform, arguments, name):
    classes = platform.attention_order(platform.get_machine())
    paths = {f"{each.__module__}.{each.__qualname__}": each.name for each in classes}
    assert paths[platform.get_diffusion_attn_backend_cls(*arguments)] == name


def test_the_diffusion_backends_path_imports():
    path = accel.get_platform("cpu").get_diffusion_attn_backend_cls(None, 64)
    assert pkgutil.resolve_name(path).name == "TORCH_SDPA"


def test_the_base_class_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        accel.OmniPlatform()
