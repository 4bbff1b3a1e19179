"""Each operator goes through the real torch_npu, and then gets its values from the CPU.

torch's operators are computed by torch, and the vendor's by the stand-in's kernels. Both write
through CPU tensors that share the `npu` tensors' memory.
"""

import ctypes
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from accel_npu.standin.library import KERNELS
from tests.npu.cann.library import counter

Key = torch._C.DispatchKey
# The real library does all that these need.
NO_VALUES = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_", "set_"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_unsafe_view"),
    *("get_npu_format", "npu_change_data_ptr"),
}
MAY_COPY = "contiguous", "to", "reshape"


class Values(TorchDispatchMode):
    """While `deferred` is a list, as in a capture, computing is put off by adding it there."""

    deferred = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if not any(map(is_npu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if is_composite(func):
            with self:
                return func._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)
        if depends_on_values(func, args, kwargs):
            assert Values.deferred is None, f"{func} waits for the device, in a capture"
            counter("waits").value += 1
            result = func(*tree_map(on_host, args), **tree_map(on_host, kwargs))
            return tree_map(lambda x: x.to("npu") if torch.is_tensor(x) else x, result)
        if name in NO_VALUES or torch.Tag.inplace_view in func.tags or "workspace" in name:
            return func(*args, **kwargs)

        named = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        before = [(x, x.clone()) for x in map(on_host, written(func, named))]
        launches = counter("launches").value
        result = None if func.namespace == "atb" else func(*args, **kwargs)  # ATB needs its C++
        if func.is_view and not (name in MAY_COPY and counter("launches").value > launches):
            return result
        for tensor, old in before:  # torch_npu may have copied an empty kernel's output into it
            tensor.copy_(old)
        work = partial(compute, func, *tree_map(on_host, (args, kwargs, named, result)))
        if Values.deferred is None:
            work()
        else:
            Values.deferred.append(work)
        return result


def is_npu(x):
    device = x.device if torch.is_tensor(x) else x
    return isinstance(device, torch.device) and device.type == "npu"


def on_host(x):
    """The same memory, which it does not keep alive, just as a graph does not."""
    if not is_npu(x):
        return x
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory = (ctypes.c_char * (span * x.element_size())).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype).as_strided(x.shape, x.stride())


def is_composite(func):
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return (
        func.namespace == "aten" and has(Key.CompositeImplicitAutograd) and not has("PrivateUse1")
    )


def depends_on_values(func, args, kwargs):
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    is_dynamic = torch.Tag.dynamic_output_shape in func.tags and not kwargs.get("output_size")
    return is_dynamic or func is torch.ops.aten.equal.default


def written(func, named):
    parameters = func._schema.arguments if func.namespace == "aten" else ()
    given = [named.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
    return [x for x in tree_leaves(given) if is_npu(x)]


def compute(func, args, kwargs, named, result):
    with torch.autocast("cpu", enabled=False):
        values = func(*args, **kwargs) if func.namespace == "aten" else vendors(func, named)
    for target, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
        if torch.is_tensor(target) and torch.is_tensor(value) and target is not value:
            assert target.shape == value.shape, func
            # torch's norms keep their statistics in another dtype on each device.
            assert target.dtype is value.dtype or func.namespace == "aten", func
            target.copy_(value)


def vendors(func, named):
    name = func.overloadpacket.__name__
    defaults = {x.name: x.default_value for x in func._schema.arguments if x.has_default_value()}
    given = {
        key: x
        for key, x in named.items()
        if torch.is_tensor(x) or key not in defaults or x != defaults[key]
    }
    if "dtype_cast" in name:
        tensor, dtype, *_ = given.values()
        return tensor.to(dtype)
    if name == "npu_format_cast":  # to the plain format, which all tensors here have
        return next(iter(given.values()))
    if name == "npu_fusion_attention_grad":
        return fusion_gradients(given)
    if func._overloadname == "out":
        given = {key: x for key, x in given.items() if key not in ("out", "workspace")}
    return KERNELS[name](**given)


def fusion_gradients(given):
    names = "head_num input_layout pse atten_mask sparse_mode pre_tockens next_tockens"
    options = {name: given[name] for name in names.split() if name in given}
    # Inside an operator autograd is switched off, and this one needs it.
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (
        "AutogradFunctionality",
        "AutogradOther",
        "AutogradNestedTensor",
        "ADInplaceOrView",
    ):
        excluded = excluded.remove(getattr(Key, key))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        inputs = [given[name].clone().requires_grad_() for name in ("query", "key", "value")]
        scale = given.get("scale_value", 1.0)
        out, *_ = KERNELS["npu_fusion_attention"](*inputs, scale=scale, **options)
        return torch.autograd.grad(out, inputs, given["dy"])
