"""The sizes along one axis, under each of vllm-gaudi's strategies."""

import math
from collections.abc import Iterator

from accel_hpu.bucketing.errors import BucketError

MAX_STEPS = 100_000


def cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def doubling(least: int, end: int) -> Iterator[int]:
    """`least`, twice that and so on, below `end`. One follows zero."""
    while least < end:
        yield least
        least = 2 * least or 1


def linear(least: int, step: int, most: int) -> list[int]:
    """Doubles up to `step`, then its multiples. `most` is there only if it falls on one."""
    _check(least, step, most)
    ramp = doubling(least, min(step, most + 1)) if least else [0]
    return [*ramp, *(size for size in range(step, most + 1, step) if size >= least)]


def exponential(least: int, step: int, most: int, count: int) -> list[int]:
    """`count` sizes in equal ratios, rounded up to `step`. A `least` of 0 or 1 comes on top."""
    if count <= 1:
        return [most]
    first, extra = (step, [least]) if least <= 1 else (least, [])
    # In floats, as the vendor's is, so that both round an exact power the same way.
    curve = (first * (most / first) ** (1 / (count - 1) * i) for i in range(count))
    return sorted({*extra, *(min(math.ceil(size / step) * step, most) for size in curve)})


def padding_aware(least: int, step: int, most: int, pad_max: int, pad_percent: int) -> list[int]:
    """Doubles past `step`, then keeps the steps without which some input is padded too much."""
    _check(least, step, most)
    if not 0 <= pad_percent <= 50:
        raise BucketError(f"PAD_PERCENT must be from 0 to 50, got {pad_percent}")
    pad_max = pad_max or most
    sizes = list(doubling(least, 2 * step + 1)) or [least]
    for size in range(sizes[-1] + step, most, step):
        padding = size + step - sizes[-1] - 1
        if padding > pad_max or 100 * padding > pad_percent * (size + step) or not size % pad_max:
            sizes.append(size)
    return [*(size for size in sizes if size < most), most]


def fallback_size(size: int, base: int) -> int:
    """For a size past every bucket: a multiple of `base` times its cube root."""
    if size <= 1:
        return size
    unit = math.ceil(size ** (1 / 3)) * base
    return cdiv(size, unit) * unit


def _check(least: int, step: int, most: int) -> None:
    if not 0 <= least <= most or step < 1:
        raise BucketError(
            f"MIN ({least}) must be from 0 to MAX ({most}), and STEP ({step}) at least 1"
        )
    if most // step > MAX_STEPS:
        raise BucketError(f"MAX ({most}) is over {MAX_STEPS} times STEP ({step}); raise STEP")
