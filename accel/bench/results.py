"""A benchmark's results, as they are stored and as they are shown."""

import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from accel.errors import InvalidInputError, one_line
from accel.utils import files
from accel.utils.report import printable

FORMAT_VERSION = 1
MAX_FILE_BYTES = 64 << 20
Row = dict[str, Any]


def read_results(path: Path) -> dict[str, Any]:
    try:
        results: dict[str, Any] = json.loads(files.read_text(path, MAX_FILE_BYTES, errors="strict"))
        if (version := results["version"]) != FORMAT_VERSION:
            raise InvalidInputError(f"{path} has version {version!r}; this accel reads version 1")
        text(results)  # which reads every field that is used
    except InvalidInputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"{path} is no result of accel bench: {one_line(error)}") from None
    return results


def mean_lead(rows: Iterable[Row]) -> float | None:
    leads = [row["lead"] for row in rows if row["lead"]]
    return statistics.geometric_mean(leads) if leads else None


def by_group(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.get("group", ""), []).append(row)
    return groups


def timed_peers(row: Row) -> list[tuple[float, str]]:
    """The fastest first."""
    return sorted((each["us"], name) for name, each in row["peers"].items() if "us" in each)


class Table:
    """Its columns are fixed beforehand, so that a row can be printed as it ends."""

    def __init__(self, names: Iterable[str]) -> None:
        self._width = max(len(printable(name)) for name in ("Workload", *names))

    def head(self, results: dict[str, Any]) -> str:
        ceilings = results["ceilings"]
        return (
            f"{printable(results['device'])}: {ceilings['tflops']:.3g} TFLOP/s and "
            f"{ceilings['gb_per_s']:.0f} GB/s as measured. Times are microseconds.\n"
            "The lead is the best peer's time over accel's. The cost is accel's time over that "
            "without the workload's pattern.\n\n"
        ) + self._line("Workload", "Floor", "accel", "Lead", "Cost", "Backend", "Peers")

    def row(self, row: Row) -> str:
        time = f"{row['accel']['us']:.1f}" if "us" in row["accel"] else "failed"
        lead, cost = (f"{row[key]:.2f}" if row.get(key) else "-" for key in ("lead", "cost"))
        peers = ", ".join(f"{name} {us:.1f}" for us, name in timed_peers(row))
        floor, backend = f"{row['floor_us']:.1f}", row["backend"] or "-"
        return self._line(row["name"], floor, time, lead, cost, backend, peers)

    def _line(self, *cells: str) -> str:
        layout = f"{{:{self._width}}}  {{:>9}}  {{:>9}}  {{:>5}}  {{:>5}}  {{:12}}  {{}}"
        return layout.format(*map(printable, cells)).rstrip()


def summary(rows: Sequence[Row]) -> str:
    return "\n".join(["", *map(printable, _remarks(rows))])


def text(results: dict[str, Any]) -> str:
    rows = results["rows"]
    table = Table(row["name"] for row in rows)
    return "\n".join([table.head(results), *map(table.row, rows), summary(rows)])


def _remarks(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        ours = {"accel": row["accel"], "accel without the pattern": row.get("plain", {})}
        for name, result in (ours | row["peers"]).items():
            if "failed" in result:
                yield f"{name} failed on {row['name']}: {result['failed']}"
    for group, own in by_group(rows).items():
        if leads := sorted((row["lead"], row["name"]) for row in own if row["lead"]):
            which = f"{len(leads)} {group} leads" if group else "leads"
            least, name = leads[0]
            yield f"Geometric mean of the {which}: {mean_lead(own):.3f}; least {least:.2f}, {name}"
