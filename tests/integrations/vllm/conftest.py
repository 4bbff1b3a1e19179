import pytest
import torch

import accel
from accel.plugin import Capabilities


@pytest.fixture(autouse=True)
def no_reports_from_vllm(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")


@pytest.fixture
def plain_backend(monkeypatch):
    """The name of one more backend, which has float16 and no feature."""

    class Plain(accel.AttentionBackend):
        name = "PLAIN"
        capabilities = Capabilities(dtypes=(torch.float16,))

    platform = type(accel.current_platform)
    usual = platform.attention_order
    monkeypatch.setattr(platform, "attention_order", classmethod(lambda _, *a: (*usual(*a), Plain)))
    return Plain.name
