"""The file in which `accel tune` keeps its measurements."""

import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from accel import settings
from accel.attn.descriptor import BatchDescriptor
from accel.attn.spec import AttentionSpec
from accel.errors import AccelError, InvalidInputError
from accel.machine import Machine
from accel.utils import files

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
Timings = Mapping[str, Mapping[str, float]]  # shape class -> backend name -> microseconds
logger = logging.getLogger("accel")


class _NewerFormatError(AccelError):
    pass


def tuning_path() -> Path:
    return settings.cache_dir() / "tuning.json"


def shape_class(descriptor: BatchDescriptor) -> str:
    """Shapes whose sizes round up to the same powers of two share their measurements."""
    rounded = descriptor.rounded()
    sequences, queries, keys = rounded.sequences, rounded.max_query_len, rounded.max_kv_len
    return f"sequences={sequences} queries={queries} keys={keys} mask={descriptor.mask}"


def load_timings(machine: Machine, spec: AttentionSpec) -> Timings:
    """What was measured for this spec on this machine. A bad file gives a warning and nothing."""
    path = tuning_path()
    try:
        status = path.stat()
    except OSError:
        return {}
    stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
    return _load(path, stamp, machine).get(str(spec), {})


def save_timings(machine: Machine, results: Mapping[AttentionSpec, Timings]) -> None:
    """Adds to the file, keeping what other machines and other processes have stored."""
    from filelock import FileLock  # only writers pay for this import

    specs = {str(spec): timings for spec, timings in results.items()}
    if not _is_sound({**_identity(machine), "specs": specs}):  # or the whole file would be lost
        raise InvalidInputError("each shape needs one or more times, all finite and above 0")
    path = tuning_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            _add(path, machine, specs)
    except OSError as error:
        raise InvalidInputError(
            f"cannot write {path}: {error.strerror}; point {settings.CACHE_DIR} elsewhere"
        ) from error


def _add(path: Path, machine: Machine, specs: Mapping[str, Timings]) -> None:
    try:
        records = _read(path) if path.exists() else []
    except InvalidInputError as error:
        kept = path.replace(path.with_suffix(".damaged.json"))
        logger.warning("accel starts a new tuning file and keeps %s: %s", kept, error)
        records = []
    record = _record_of(machine, records)
    if record is None:
        records.append(record := {**_identity(machine), "specs": {}})
    for spec, timings in specs.items():
        record["specs"].setdefault(spec, {}).update(timings)
    document = {"version": FORMAT_VERSION, "machines": records}
    for draft in path.parent.glob(f".{path.name}.*"):  # a killed writer's, as we hold the lock
        draft.unlink()
    files.write_atomically(path, json.dumps(document, indent=1).encode())


@lru_cache(16)  # also keeps each warning to one per state of the file
def _load(path: Path, stamp: object, machine: Machine) -> dict[str, Timings]:
    try:
        records = _read(path)
    except AccelError as error:
        logger.warning("accel ignores its tuning results: %s", error)
        return {}
    if record := _record_of(machine, records):
        return dict(record["specs"])
    if any(record["device"] == machine.device_name for record in records):
        logger.warning(
            "accel ignores stale tuning results in %s: library versions have changed since; "
            "run `accel tune` again",
            path,
        )
    return {}


def _identity(machine: Machine) -> dict[str, Any]:
    libraries = {p.name: p.version for p in machine.packages if p.is_library and not p.fault}
    return {"device": machine.device_name, "libraries": libraries}


def _record_of(machine: Machine, records: list[dict[str, Any]]) -> dict[str, Any] | None:
    known = tuple(package for package in machine.packages if not package.may_be_unrecorded)
    identities = map(_identity, (machine, dataclasses.replace(machine, packages=known)))
    matches = (
        r for each in identities for r in records if all(r[key] == each[key] for key in each)
    )
    return next(matches, None)


def _read(path: Path) -> list[dict[str, Any]]:
    text = files.read_text(path, MAX_FILE_BYTES)
    try:
        document = json.loads(text)
        if document["version"] > FORMAT_VERSION:
            raise _NewerFormatError(
                f"{path} has format version {document['version']}, from a newer accel; upgrade, "
                f"or point {settings.CACHE_DIR} elsewhere"
            )
        if document["version"] != FORMAT_VERSION or not all(map(_is_sound, document["machines"])):
            raise ValueError("unexpected content")
        return list(document["machines"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else "it does not hold timings"
        raise InvalidInputError(f"{path} is damaged: {cause}") from error


def _is_sound(record: dict[str, Any]) -> bool:
    measured = [times for timings in record["specs"].values() for times in timings.values()]
    return (
        isinstance(record["device"], str)
        and isinstance(record["libraries"], dict)
        and all(times and all(0 < time < math.inf for time in times.values()) for times in measured)
    )
