"""All that a kernel is compiled for. Lengths, windows, scales and sinks are arguments instead."""

import math
from dataclasses import dataclass

import torch

from accel.attn.spec import AttentionSpec, Layout
from accel.utils.tensors import ALIGNMENT

TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
NO_MASK, KEY_MASK, BOOL_MASK = "", "keys", "bool"  # a float mask goes by its type's name
MIN_DOT_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class KernelTraits:
    dtype: str
    itemsize: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    block_size: int  # 0 without a cache
    is_latent: bool = False
    is_quantized: bool = False
    is_fp8: bool = False
    sparse_block: int = 0
    is_strided: bool = False  # whether the cache's rows may be broken or lie anywhere
    # The rest matters to attention alone.
    rows: int = 0
    keys: int = 0
    edge_keys: int = 0  # of a tile that needs a mask; it divides `keys`
    mask: str = NO_MASK
    has_tree: bool = False
    has_key_indices: bool = False
    has_softcap: bool = False
    has_alibi: bool = False
    has_descriptors: bool = False  # through which whole tiles are copied
    converts_fp8: bool = False  # or else the kernel does, by shifting bits
    folds_scale: bool = False  # into the exponent, which saves an operation per score

    @classmethod
    def of(cls, spec: AttentionSpec, block_size: int) -> "KernelTraits":
        return cls(
            dtype=TYPE_NAMES[spec.dtype],
            itemsize=spec.dtype.itemsize,
            heads=spec.num_heads,
            kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            value_size=spec.value_head_size,
            block_size=block_size if spec.layout is Layout.PAGED else 0,
            is_latent=spec.latent,
            is_quantized=spec.kv_dtype is not None,
            is_fp8=spec.kv_dtype is torch.float8_e4m3fn,
            sparse_block=spec.sparse_block or 0,
        )

    @property
    def vector(self) -> int:
        """Elements per load. Addresses and strides must be multiples of it."""
        return math.gcd(self.kv_vector, ALIGNMENT // self.itemsize)

    @property
    def kv_vector(self) -> int:
        widest = 1 if self.is_strided else ALIGNMENT // self.kv_itemsize
        return math.gcd(self.head_size, self.value_size, widest)

    @property
    def kv_itemsize(self) -> int:
        return 1 if self.is_quantized else self.itemsize

    @property
    def head_width(self) -> int:
        """A head such as 576 or 192 is multiplied in two parts, as padding would cost more."""
        half = padded(self.head_size) // 2
        return half if half >= 64 and self.head_size <= half + half // 2 else 2 * half

    @property
    def rest_width(self) -> int:
        return padded(self.head_size - self.head_width) if self.head_size > self.head_width else 0

    @property
    def value_width(self) -> int:
        return padded(self.value_size)

    @property
    def partial_size(self) -> int:
        """Floats in a partial result: the weighted values, then the row's maximum and sum."""
        return -(-(self.value_size + 2) // 8) * 8

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def tile_heads(self) -> int:
        """Each head has its own row of a block mask."""
        return 1 if self.sparse_block else min(self.group, self.rows)

    @property
    def tile_tokens(self) -> int:
        return 1 if self.has_key_indices else self.rows // self.tile_heads

    @property
    def group_parts(self) -> int:
        """More than 1 if a group has more heads than a tile."""
        return -(-self.group // self.tile_heads)

    @property
    def written_heads(self) -> int:
        """KV heads that one program of the cache write copies."""
        return 1024 // self.written_width

    @property
    def written_width(self) -> int:
        return padded(max(self.head_size, self.value_size))

    @property
    def starts_at_blocks(self) -> bool:
        """Whether each tile of keys is whole blocks of the cache, which saves arithmetic."""
        return bool(self.block_size) and not (
            self.has_key_indices or self.edge_keys % self.block_size
        )

    @property
    def alignment(self) -> int:
        """Tiles of keys start at multiples of this."""
        return self.keys if self.sparse_block else self.block_size if self.starts_at_blocks else 1

    @property
    def has_key_mask(self) -> bool:
        return self.mask == KEY_MASK

    @property
    def has_bool_mask(self) -> bool:
        return self.mask in (KEY_MASK, BOOL_MASK)

    @property
    def has_bias(self) -> bool:
        return self.mask in TYPE_NAMES.values()

    @property
    def is_lean(self) -> bool:
        """Whether the loop needs few registers beyond its tiles."""
        has_row_masks = self.has_tree or self.mask not in (NO_MASK, KEY_MASK)
        return self.folds_scale and self.vector == 8 and not has_row_masks

    @property
    def has_inner_loop(self) -> bool:
        """Whether tiles that hide nothing get a loop of their own. Decode waits for memory."""
        is_worth_it = self.has_key_mask or self.has_tree or self.rows > MIN_DOT_SIZE
        return is_worth_it and self.mask in (NO_MASK, KEY_MASK) and not self.has_key_indices


@dataclass(frozen=True)
class SchedulerTraits:
    log_width: int

    @classmethod
    def holding(cls, sequences: int) -> "SchedulerTraits":
        """Widths go by powers of four, so that few are compiled."""
        bits = max((sequences - 1).bit_length(), 6)
        return cls(bits + bits % 2)

    @property
    def width(self) -> int:
        """The length of a vector that holds every sequence."""
        return 1 << self.log_width

    @property
    def warps(self) -> int:
        return 8 if self.width <= 1024 else 16

    @property
    def ranking_warps(self) -> int:
        return 4 if self.width <= 1024 else 16


def padded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), MIN_DOT_SIZE)
