import torch

from accel.attn.handles import plan_handle, plan_of


class Owner:
    pass


def test_each_handle_leads_to_its_owner_and_is_reused_only_once_that_is_gone():
    owners = [Owner() for _ in range(50)]
    handles = [plan_handle(owner) for owner in owners]
    gone = {int(handle) for handle in handles[::2]}
    del owners[::2], handles[::2]
    with torch.inference_mode():
        for _ in range(300):
            owners.append(Owner())
            handles.append(plan_handle(owners[-1]))
    assert [plan_of(handle) for handle in handles] == owners
    assert gone <= {int(handle) for handle in handles}
    assert not any(handle.is_inference() for handle in handles)
