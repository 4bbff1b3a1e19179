"""Finding host syncs before a graph capture, since a failed capture breaks the allocator."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_


def syncs_with_host(function: Callable[[], object]) -> bool:
    """Runs `function`, and tells whether one of its operators made the host wait for the device."""
    with _Watcher() as watcher:
        function()
    return watcher.has_synced


class _Watcher(TorchDispatchMode):
    has_synced = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, composite = kwargs or {}, torch.DispatchKey.CompositeImplicitAutograd
        # In inference mode a composite operator arrives whole, which would hide its parts.
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(composite):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        self.has_synced |= _is_sync(func, args, kwargs, result)
        return result


def _is_sync(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    operator = func.overloadpacket
    if operator in INDEXING:  # a mask is counted on the host, and host indices are copied
        indices = [index for index in args[1] if index is not None]
        return any(i.dtype is torch.bool or i.device != args[0].device for i in indices)
    if operator is aten._to_copy:
        return args[0].is_cpu != result.is_cpu and not kwargs.get("non_blocking")
    if operator is aten.copy_:
        return args[0].is_cpu != args[1].is_cpu and not any(args[2:])
    if operator is aten.lift_fresh:  # `torch.tensor(data, device=...)`
        return not result.is_cpu
    if torch.Tag.dynamic_output_shape in func.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in func.tags
