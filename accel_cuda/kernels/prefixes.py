"""Finding the sequences whose block tables begin alike, so that those blocks are read once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from accel.attn.spec import Layout
from accel.attn.step import Step
from accel.attn.tables import Ints

MIN_SHARED_KEYS = 256


class SharedPrefix(NamedTuple):
    members: list[int]
    keys: int  # whole blocks, all of which every member's every query sees


def find_shared_prefixes(step: Step, max_query_len: int) -> list[SharedPrefix]:
    """Among the sequences of at most `max_query_len` queries. Each is in one group at most."""
    spec, size = step.spec, step.block_size
    if spec.layout is not Layout.PAGED or spec.window is not None or step.has_device_values:
        return []
    ids, starts = step.tables.ids, step.tables.starts
    assert isinstance(ids, np.ndarray)
    probe = (MIN_SHARED_KEYS - 1) // size
    if len(starts) < 2 or step.max_kv_len < MIN_SHARED_KEYS:
        return []
    probed = ids.take((starts + probe)[step.kv_lens > probe * size]).tolist()
    if len(set(probed)) == len(probed):
        return []

    blocks = (step.kv_lens - step.query_lens * spec.is_causal) // size
    able = ((blocks > probe) & (step.query_lens > 0) & (step.query_lens <= max_query_len)).nonzero()
    groups = defaultdict(list)
    for sequence, block in zip(able[0].tolist(), ids[starts[able] + probe].tolist(), strict=True):
        groups[block].append(sequence)
    raw = ids.tobytes()
    found = (
        SharedPrefix(members, size * _common(ids, raw, starts[members], blocks[members].min()))
        for members in groups.values()
        if len(members) > 1
    )
    return [prefix for prefix in found if prefix.keys >= MIN_SHARED_KEYS]


def _common(ids: Ints, raw: bytes, starts: Ints, most: int) -> int:
    """How many ids are the same from each of `starts` on. Bytes compare faster than arrays."""
    first, *others = starts.tolist()
    common, width = ids[first : first + most], ids.itemsize
    pattern = common.tobytes()
    for start in others:
        if not raw.startswith(pattern, start * width):
            common = common[: (common != ids[start : start + len(common)]).argmax()]
            pattern = common.tobytes()
    return len(common)
