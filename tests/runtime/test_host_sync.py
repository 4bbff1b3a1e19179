"""What keeps a model out of a graph."""

import pytest
import torch

from accel.runtime.host_sync import syncs_with_host

SYNCS = {
    "item": lambda x, _: x.sum().item(),
    "branch": lambda x, _: 1 if x.any() else 0,
    "equal": lambda x, _: torch.equal(x, x),
    "where": lambda x, _: torch.where(x > 0),
    "mask": lambda x, _: x[x > 0],
    "unique": lambda x, _: x.unique(),
    "repeats": lambda x, _: x.repeat_interleave(x),
    "blocking copy": lambda _, device: torch.ones(2).to(device),
    "host indices": lambda x, device: x.new_empty(4, device=device)[torch.arange(2)],
}
ASYNC = {
    "arithmetic": lambda x, _: torch.nn.functional.linear(x.float(), x.float()[None]) + 1,
    "indices": lambda x, _: x[x],
    "select": lambda x, _: torch.where(x > 0, x, 0),
    "fixed repeats": lambda x, _: x.repeat_interleave(2),
    "queued copy": lambda _, device: torch.ones(2).to(device, non_blocking=True),
}


@pytest.mark.parametrize("name", [*SYNCS, *ASYNC])
def test_syncs_are_found(platform, name):
    x = torch.arange(4, device=platform.get_torch_device())
    device = "meta" if platform.is_cpu() else x.device
    with torch.inference_mode():
        assert syncs_with_host(lambda: (SYNCS | ASYNC)[name](x, device)) == (name in SYNCS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call", [torch.Tensor.tolist, lambda x: torch.tensor([1], device=x.device)]
)
def test_lists_to_and_from_a_gpu_sync(call):
    x = torch.arange(4, device="cuda")
    with torch.inference_mode():
        assert syncs_with_host(lambda: call(x))
