"""A batch to time, and a user's file of them. docs/performance.md gives the format."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accel.attn.batch import MAX_TOKENS, Batch
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.spec import AttentionSpec, Layout, with_dtypes
from accel.bench import built_in
from accel.errors import InvalidInputError, did_you_mean
from accel.utils import files, validate

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 << 20
SPEC_KEYS = (
    "layout",
    "attn_type",
    "num_heads",
    "head_size",
    "num_kv_heads",
    "window",
    "block_size",
    "dtype",
    "value_head_size",
    "kv_dtype",
    "matmul_dtype",
    "latent",
    "window_in_spans",
    "chunk",
    "sparse_block",
)
FLAGS = {"sinks": "has_sinks", "alibi": "has_alibi", "tree": "has_mask"}  # and the spec's names
BATCH_KEYS = ("valid_keys", "shared_prefix", "top_k", "block_density", "spans")
DEFAULT_SPARSE_BLOCK = 128
REQUIRED_KEYS = (*SPEC_KEYS[:4], "query_lens")
KEYS = (*SPEC_KEYS, *FLAGS, "name", "group", "version", "query_lens", "kv_lens", *BATCH_KEYS)


@dataclass(frozen=True)
class Workload:
    """`valid_keys` is a dense batch's padding mask; `shared_prefix` counts a paged one's keys.

    `top_k` and `block_density` apply if the spec takes key indices or a block mask.
    """

    name: str
    spec: AttentionSpec
    query_lens: Sequence[int]
    kv_lens: Sequence[int]
    valid_keys: Sequence[int] | None = None
    shared_prefix: int = 0
    top_k: int = 2048
    block_density: float = 0.25
    spans: Sequence[Sequence[Sequence[int]]] | None = None
    group: str = ""

    def __post_init__(self) -> None:
        Batch(query_lens=self.query_lens, kv_lens=self.kv_lens, spans=self.spans)
        validate.integer("top_k", self.top_k, most=MAX_TOKENS)
        if not 0 < validate.real("block_density", self.block_density) <= 1:
            raise InvalidInputError(
                f"block_density must be above 0 and up to 1, got {self.block_density}"
            )
        if not self.query_lens or min(*self.query_lens, *self.kv_lens) < 1:
            raise InvalidInputError("a workload needs sequences, each with queries and keys")
        if max(sum(self.query_lens), sum(self.kv_lens)) > MAX_TOKENS:
            raise InvalidInputError(f"a workload has at most {MAX_TOKENS} queries and keys")
        if (
            self.spec.layout is Layout.DENSE
            and len({*zip(self.query_lens, self.kv_lens, strict=True)}) > 1
        ):
            raise InvalidInputError("a dense workload's lengths must all be equal; see valid_keys")
        if self.valid_keys is not None:
            if self.spec.layout is not Layout.DENSE:
                raise InvalidInputError("valid_keys needs layout 'dense'")
            if not isinstance(self.valid_keys, Sequence) or len(self.valid_keys) != len(
                self.kv_lens
            ):
                raise InvalidInputError("valid_keys must list one count per sequence")
            for count in self.valid_keys:
                validate.integer("valid_keys", count, most=self.kv_lens[0])
        shared = validate.integer("shared_prefix", self.shared_prefix, 0, min(self.kv_lens))
        if shared and self.spec.layout is not Layout.PAGED:
            raise InvalidInputError("shared_prefix needs layout 'paged'")

    @property
    def descriptor(self) -> BatchDescriptor:
        mask = MaskKind.NONE if self.valid_keys is None else MaskKind.KEYS
        return BatchDescriptor(len(self.kv_lens), max(self.query_lens), max(self.kv_lens), mask)

    def without_patterns(self) -> "Workload | None":
        """The same batch with no tree, spans, ALiBi, block mask or chunk, if it has any.

        The keys before the first query's chunk go with the chunk.
        """
        spec, kv_lens, shared = self.spec, self.kv_lens, self.shared_prefix
        plain = replace(
            spec,
            has_mask=spec.has_mask and spec.layout is Layout.DENSE,
            has_spans=False,
            window_in_spans=False,
            has_alibi=False,
            sparse_block=None,
            chunk=None,
        )
        if plain == spec:
            return None
        if spec.chunk and self.valid_keys is None:
            lengths = zip(self.query_lens, kv_lens, strict=True)
            kv_lens, shared = [min(n + (m - n) % spec.chunk, m) for n, m in lengths], 0
        return replace(self, spec=plain, kv_lens=kv_lens, shared_prefix=shared, spans=None)


def read_workloads(path: Path) -> list[Workload]:
    workloads = []
    text = files.read_text(path, MAX_FILE_BYTES, errors="strict")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    for number, line in enumerate(text.split("\n"), 1):
        if _is_blank(line := line.replace("\ufeff", "").strip()):  # joined files keep their marks
            continue
        try:
            record, end = json.JSONDecoder(object_pairs_hook=_fields).raw_decode(line)
            if not _is_blank(line[end:].lstrip(" \t,;")):
                raise ValueError(f"more follows the object, at column {end + 1}")
            workloads.append(_parse(record, f"line {number}"))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, line {number}: {error}") from None
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 column", "column")
            raise InvalidInputError(
                f"{path}, line {number}: not JSON ({cause}); give one object per line"
            ) from None
    if not workloads:
        raise InvalidInputError(f"{path} holds no workload")
    return workloads


def _is_blank(text: str) -> bool:
    return not text or text.startswith(("#", "//"))


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for text, value in pairs:
        if (key := text.strip().lower()) in fields:
            raise InvalidInputError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def _parse(record: Any, default_name: str) -> Workload:
    if not isinstance(record, dict):
        raise InvalidInputError("expected a JSON object, one per line")
    given = {key: value for key, value in record.items() if value is not None}
    if given.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InvalidInputError(f"version is {given['version']!r}; this accel reads version 1")
    if unknown := [key for key in given if key not in KEYS]:
        hint = did_you_mean(unknown[0], KEYS) or f"; the keys are {', '.join(KEYS)}"
        raise InvalidInputError(f"unknown key {unknown[0]!r}{hint}")
    if missing := [key for key in REQUIRED_KEYS if key not in given]:
        raise InvalidInputError(f"{', '.join(missing)} must be given")
    fields: dict[str, Any] = {"dtype": "bf16"}
    fields |= {key: given[key] for key in SPEC_KEYS if key in given}
    fields |= {field: validate.flag(key, given.get(key, False)) for key, field in FLAGS.items()}
    fields["has_mask"] |= "valid_keys" in given
    if "block_density" in given:
        fields.setdefault("sparse_block", DEFAULT_SPARSE_BLOCK)
    spec = AttentionSpec(
        **with_dtypes(fields), has_key_indices="top_k" in given, has_spans="spans" in given
    )
    if given.get("tree") and spec.layout is Layout.DENSE:
        raise InvalidInputError("tree needs layout 'packed' or 'paged'")
    return Workload(
        str(given.get("name", default_name)),
        spec,
        given["query_lens"],
        given.get("kv_lens", given["query_lens"]),
        **{key: given[key] for key in BATCH_KEYS if key in given},
        group=str(given.get("group", "")),
    )


def built_in_workloads(full_size: bool) -> list[Workload]:
    """One of each kind of step. They are smaller, and in float32, for a CPU."""
    return [_parse(record, "") for record in built_in.records(full_size)]
