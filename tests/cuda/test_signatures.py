"""Every call that the adapters make binds to the signature in the vendor's published source."""

import subprocess

import pytest
import torch

import accel
from tests.cuda import published
from tests.cuda.standins.signatures import RECORDED
from tests.support import check_dense, check_packed, check_paged, make_spec

EVERYTHING = {"window": 8, "softcap": 2.0, "return_lse": True}
USERS = [
    ("flashinfer", (9, 0), "FLASHINFER_ATTN", EVERYTHING),
    ("flashinfer", (10, 0), "TRTLLM_ATTN", {"return_lse": True}),
    ("flashinfer", (10, 3), "TRTLLM_ATTN", {"has_sinks": True}),
    ("flash-attn-2", (8, 0), "FLASH_ATTN", EVERYTHING),
    ("flash-attn-3", (9, 0), "FLASH_ATTN", EVERYTHING),
    ("flash-attn-2", (8, 6), "FLASH_ATTN", {"has_alibi": True}),
    ("flash-attn-3", (9, 0), "FLASH_ATTN", {"chunk": 16}),
    ("flash-attn-4", (10, 0), "FLASH_ATTN", EVERYTHING),
    ("fa3-fwd", (9, 0), "FLASH_ATTN", {"softcap": 2.0, "return_lse": True}),
    ("kernels", (9, 0), "FLASH_ATTN_HUB", {}),
    ("sageattention", (9, 0), "SAGE_ATTN", {}),
    ("sageattn3", (12, 0), "SAGE_ATTN_3", {}),
]


@pytest.mark.parametrize(
    ("package", "capability", "name", "fields"), USERS, ids=[f"{u[0]}-{u[2]}" for u in USERS]
)
def test_calls_bind(nvidia, monkeypatch, package, capability, name, fields):
    try:
        monkeypatch.setitem(RECORDED, package, published.signatures(package))
    except published.NoSourceError as error:
        pytest.skip(str(error))
    platform = nvidia(capability, package)

    def backend(layout):
        return platform.get_attn_backend(make_spec(layout, dtype=torch.bfloat16, **fields), name)

    check_dense(backend("dense"), 2, 3, 20)
    if "SAGE" not in name:
        for capacity in (
            None,
            accel.Capacity(sequences=2, tokens=4, max_query_len=3, max_kv_len=20),
        ):
            check_packed(backend("packed"), [3, 1], [20, 9], capacity)
            if package != "fa3-fwd":
                check_paged(backend("paged"), [3, 1], [20, 9], capacity=capacity)
                check_paged(backend("paged"), [1, 1], [20, 9], capacity=capacity)


def test_flashinfer_still_reads_the_scratch_that_we_swap():
    _, release = published.SOURCES["flashinfer"]
    source = published.downloaded(release, "flashinfer/prefill.py").decode()
    assert "".join(source.split()).count("run_args=[self._float_workspace_buffer,") >= 2


def test_a_failed_download_is_no_reason_to_skip(monkeypatch, tmp_path):
    monkeypatch.setattr(published, "DOWNLOADS", tmp_path)
    failed = subprocess.CompletedProcess([], 1, stderr="no network")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failed)
    with pytest.raises(RuntimeError, match=r"could not download kernels.*no network"):
        published.signatures("kernels")
