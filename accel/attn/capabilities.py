"""What a backend can do, as data, and the one function that says why it cannot serve."""

import enum
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.spec import DTYPES, AttentionSpec, AttentionType, Layout, dtype_name
from accel.machine import DeviceCapability, Machine, Package

HALF_DTYPES = (torch.float16, torch.bfloat16)


class Feature(enum.Enum):
    """Something that a spec or a call may need, worded to follow "does not support"."""

    WINDOW = "windows"
    TWO_SIDED_WINDOW = "a window on bidirectional attention"
    SOFTCAP = "softcap"
    SINKS = "sinks"
    LSE = "return_lse"
    MASK = "masks"
    GENERAL_MASK = "masks other than a boolean [batch, 1, 1, keys]"
    GRADIENTS = "gradients"
    LSE_GRADIENTS = "gradients together with sinks or return_lse"
    OTHER_VALUE_SIZE = "a value_head_size that differs from head_size"
    NONPOSITIVE_SCALE = "a scale of 0 or less"
    DEVICE_VALUES = "lengths or block tables that only the device holds"
    UNALIGNED_CACHE = "a cache whose rows are strided or not aligned to 16 bytes"
    FP8_CACHE = "an fp8 cache"
    INT8_CACHE = "an int8 cache"
    FP8_MATMUL = "matmul_dtype"
    LATENT = "latent attention"
    KEY_INDICES = "key_indices"
    TREE_MASK = "masks on packed or paged batches"
    SPANS = "spans"
    WINDOW_IN_SPANS = "window_in_spans"
    CHUNK = "chunked attention"
    ALIBI = "ALiBi"
    BLOCK_MASK = "block-sparse attention"


# These allow a kernel to do something, so one that has never heard of them is still right.
PERMISSIONS = frozenset({Feature.FP8_MATMUL})


class ChipFamily(NamedTuple):
    """For vendors without compute capabilities. `pattern` matches the start of a device's name."""

    name: str
    pattern: str

    def includes(self, device_name: str) -> bool:
        return re.match(self.pattern, device_name) is not None


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """An allow-list: a backend is never given a spec or a call that needs a feature it omits.

    Attributes:
        features: none by default. The other fields' defaults allow any machine and size.
        min_version: the least major and minor number of `packages`, such as `9.5`.
        if_absent: what else to tell a user who lacks one of them.
        capabilities: the compute capabilities that will do, each written as `8.6`, `8.x` or `8.0+`.
        max_tokens: queries, or keys, in one sequence. Make it a power of two, since automatic
            choice rounds sizes up to those.
        plans_on_device: `build_on_device` never reads the tensors back, so it is preferred.
        takes_device_tables: without `DEVICE_VALUES`, block tables may still be on the device.
        refusals: reasons of the backend's own against the spec that `capabilities_on` was given.
        by_name_past_queries: it is right but slow with more queries than this in a sequence, so
            automatic choice passes it over. Choice rounds them up to a power of two.
    """

    packages: tuple[str, ...] = ()
    min_version: str | None = None
    if_absent: str | None = None
    capabilities: tuple[str, ...] = ()
    chips: tuple[ChipFamily, ...] = ()
    layouts: Collection[Layout] = tuple(Layout)
    attn_types: Collection[AttentionType] = tuple(AttentionType)
    dtypes: Collection[torch.dtype] = tuple(DTYPES.values())
    head_sizes: Collection[int] | None = None
    max_heads: int | None = None
    max_tokens: int | None = None
    max_group_size: int | None = None
    block_size_multiple: int = 1
    features: Collection[Feature] = ()
    plans_on_device: bool = False
    takes_device_tables: bool = False
    refusals: tuple[str, ...] = ()
    by_name_only: bool = False
    by_name_past_queries: int | None = None

    def supports(self, feature: Feature) -> bool:
        return feature in self.features or feature in PERMISSIONS

    def takes_capability(self, have: DeviceCapability | None) -> bool:
        if have is None or not self.capabilities:
            return not self.capabilities
        names = str(have), f"{have.major}.x"
        return any(have >= release(c) if c.endswith("+") else c in names for c in self.capabilities)

    def takes_lengths(self, descriptor: BatchDescriptor) -> bool:
        return (
            not self.max_tokens
            or max(descriptor.max_query_len, descriptor.max_kv_len) <= self.max_tokens
        )


def release(version: str) -> tuple[int, ...]:
    """The major and minor number, or nothing if the text starts with none."""
    numbers = re.match(r"\s*([0-9]{1,9})\.([0-9]{1,9})", version)
    return tuple(map(int, numbers.groups())) if numbers else ()


def unsupported_reasons(
    capabilities: Capabilities,
    machine: Machine,
    spec: AttentionSpec,
    descriptor: BatchDescriptor | None = None,
) -> list[str]:
    """Why the backend cannot serve. An empty list means that it can."""
    return [*machine_reasons(capabilities, machine), *_call_reasons(capabilities, spec, descriptor)]


def machine_reasons(capabilities: Capabilities, machine: Machine) -> Iterator[str]:
    if not capabilities.takes_capability(machine.capability):
        cards = either_card(capabilities.capabilities)
        yield f"needs compute capability {cards}, not {machine.capability}"
    if capabilities.chips and not any(
        chip.includes(machine.device_name) for chip in capabilities.chips
    ):
        families = _either([chip.name for chip in capabilities.chips])
        yield f"needs a chip of family {families}, not {machine.device_name}"
    for name in capabilities.packages:
        package = machine.package(name)
        if package is None:
            yield f"{name} is absent" + (
                f" ({capabilities.if_absent})" if capabilities.if_absent else ""
            )
        elif package.fault:
            yield f"{name} is installed but broken: {package.fault}"
        elif capabilities.min_version and _is_older(package, capabilities.min_version):
            yield f"needs {name} {capabilities.min_version} or later, but it is {package.version}"


def either_card(cards: Collection[str]) -> str:
    """In words, without the cards that a range among them includes."""
    firsts = {c: release(c.replace("x", "0")) for c in cards if not c.endswith("+")}
    least = min((release(card) for card in cards if card.endswith("+")), default=None)
    while least and not least[1] and f"{least[0] - 1}.x" in cards:
        least = least[0] - 1, 0
    words = [
        card
        for card, first in sorted(firsts.items(), key=lambda pair: pair[1])
        if not (least and first >= least) and (card.endswith("x") or f"{first[0]}.x" not in cards)
    ]
    return _either([*words, f"{least[0]}.{least[1]} or later"] if least else words)


def _is_older(package: Package, least: str) -> bool:
    """A package that states no version is trusted; one that states an unreadable one is not."""
    return package.version != Package.version and release(package.version) < release(least)


def _call_reasons(
    capabilities: Capabilities, spec: AttentionSpec, descriptor: BatchDescriptor | None
) -> Iterator[str]:
    if spec.layout not in capabilities.layouts:
        yield f"takes layout {_either(capabilities.layouts)}, not {spec.layout}"
    if spec.attn_type not in capabilities.attn_types:
        yield f"takes attn_type {_either(capabilities.attn_types)}, not {spec.attn_type}"
    if spec.dtype not in capabilities.dtypes:
        names = [dtype_name(dtype) for dtype in capabilities.dtypes]
        yield f"takes dtype {_either(names)}, not {dtype_name(spec.dtype)}"
    for size in sorted({spec.head_size, spec.value_head_size}):
        if capabilities.head_sizes is not None and size not in capabilities.head_sizes:
            yield f"takes a head size of {_either(capabilities.head_sizes)}, not {size}"
    if capabilities.max_heads and spec.num_heads > capabilities.max_heads:
        yield f"takes up to {capabilities.max_heads} heads, not {spec.num_heads}"
    if descriptor is not None and not capabilities.takes_lengths(descriptor):
        yield f"takes sequences of up to {capabilities.max_tokens} tokens"
    if capabilities.max_group_size and spec.group_size > capabilities.max_group_size:
        yield f"takes up to {capabilities.max_group_size} heads per KV head, not {spec.group_size}"
    if spec.block_size and spec.block_size % capabilities.block_size_multiple:
        multiple = capabilities.block_size_multiple
        yield f"takes a block_size that is a multiple of {multiple}, not {spec.block_size}"
    yield from capabilities.refusals
    if descriptor and descriptor.has_only_device_tables and capabilities.takes_device_tables:
        descriptor = descriptor._replace(has_device_values=False)
    for feature in needed_features(spec, descriptor):
        if not capabilities.supports(feature):
            yield f"does not support {feature.value}"


def needed_features(
    spec: AttentionSpec, descriptor: BatchDescriptor | None = None
) -> list[Feature]:
    needs = {
        Feature.WINDOW: spec.window is not None,
        Feature.TWO_SIDED_WINDOW: spec.window is not None and not spec.is_causal,
        Feature.SOFTCAP: spec.softcap is not None,
        Feature.SINKS: spec.has_sinks,
        Feature.LSE: spec.return_lse,
        Feature.MASK: spec.has_mask and spec.layout is Layout.DENSE,
        Feature.GRADIENTS: spec.requires_grad,
        Feature.LSE_GRADIENTS: spec.requires_grad and (spec.has_sinks or spec.return_lse),
        Feature.OTHER_VALUE_SIZE: spec.value_head_size != spec.head_size,
        Feature.NONPOSITIVE_SCALE: spec.scale <= 0,
        Feature.FP8_CACHE: spec.kv_dtype is torch.float8_e4m3fn,
        Feature.INT8_CACHE: spec.kv_dtype is torch.int8,
        Feature.FP8_MATMUL: spec.matmul_dtype is not None,
        Feature.LATENT: spec.latent,
        Feature.KEY_INDICES: spec.has_key_indices,
        Feature.TREE_MASK: spec.has_mask and spec.layout is not Layout.DENSE,
        Feature.SPANS: spec.has_spans,
        Feature.WINDOW_IN_SPANS: spec.window_in_spans,
        Feature.CHUNK: spec.chunk is not None,
        Feature.ALIBI: spec.has_alibi,
        Feature.BLOCK_MASK: spec.sparse_block is not None,
    }
    if descriptor is not None:
        needs[Feature.GENERAL_MASK] = descriptor.mask is MaskKind.GENERAL
        needs[Feature.DEVICE_VALUES] = descriptor.has_device_values
    return [feature for feature, is_needed in needs.items() if is_needed]


def needs_only(spec: AttentionSpec, features: Collection[Feature]) -> bool:
    """Whether a shortcut that implements just these features may serve the spec."""
    return all(each in features or each in PERMISSIONS for each in needed_features(spec))


def _either(values: Collection[object]) -> str:
    if isinstance(values, range):
        steps = f" in steps of {values.step}" if values.step > 1 else ""
        return f"{values[0]} to {values[-1]}{steps}"
    words = list(map(str, values))
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
