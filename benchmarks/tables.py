"""Fills the tables and draws the chart of docs/performance.md from docs/performance.json."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from accel.bench import chart
from accel.bench.results import Row, by_group, mean_lead, read_results, timed_peers

DOCS = Path(__file__).parents[1] / "docs"
TIMES, DASH = "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"
HEADER = "Workload", f"Heads / KV heads {TIMES} size", f"Sequences {TIMES} queries {TIMES} keys"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def shape(row: Row) -> list[str]:
    heads = re.sub(r".* heads=(\S+) head_size=(\d+).*", rf"\1 {TIMES} \2", row["spec"])
    return [row["name"], heads, row["lengths"].replace("x", TIMES).replace("-", DASH)]


def micros(result: dict[str, Any]) -> str:
    return f"{result['us']:.1f}" if "us" in result else "failed"


def leads(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        best = next((f"{us:.1f} {name}" for us, name in timed_peers(row)), "none")
        lead = f"{row['lead']:.2f}" if row["lead"] else ""
        return [*shape(row), f"{row['floor_us']:.0f}", micros(row["accel"]), best, lead]

    return markdown([*HEADER, "Floor", "accel", "Best peer", "Lead"], map(cells, rows))


def costs(rows: Sequence[Row]) -> str:
    lines = (
        [*shape(row), micros(row["accel"]), micros(row["plain"]), f"{row['cost']:.2f}"]
        for row in rows
        if "cost" in row
    )
    return markdown([*HEADER, "With", "Without", "Cost"], lines)


def summary(groups: dict[str, list[Row]]) -> str:
    def cells(name: str) -> list[object]:
        led = [row for row in groups[name] if row["lead"]]
        least = min(led, key=lambda row: row["lead"])
        return [
            f"`{name}`",
            len(led),
            f"{statistics.median(row['lead'] for row in led):.2f}",
            f"{mean_lead(led):.2f}",
            f"{least['lead']:.2f} {least['name']}",
        ]

    header = "Workloads", "With a peer", "Median lead", "Geometric mean", "Least"
    return markdown(header, map(cells, ("core", "features")))


def run(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["libraries"].items())
    peers = dict.fromkeys(name for row in results["rows"] for _, name in timed_peers(row))
    rates = "{tflops:.0f} TFLOP/s and {gb_per_s:.0f} GB/s".format(**results["ceilings"])
    return (
        f"- Device: {results['device']}, measured at {rates}\n"
        f"- Versions: {versions}\n"
        f"- Peers: {', '.join(sorted(peers))}\n"
    )


def up_to_date(page: str, results: dict[str, Any]) -> str:
    groups = by_group(results["rows"])
    parts = {
        "summary": summary(groups),
        "run": run(results),
        "core": leads(groups["core"]),
        "features": leads(groups["features"]),
        "costs": costs(results["rows"]),
    }
    place = r"(?s)(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(place, lambda found: found[1] + parts[found[2]] + found[3], page)


if __name__ == "__main__":
    stored, path = read_results(DOCS / "performance.json"), DOCS / "performance.md"
    path.write_text(up_to_date(path.read_text(), stored))
    rows = by_group(stored["rows"])["core"]
    chart.draw(stored | {"rows": rows}, DOCS / "performance.svg")
