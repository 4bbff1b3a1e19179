"""The tables in docs/cuda.md. `python -m tests.cuda.support_table` brings them up to date."""

import dataclasses
import re
from pathlib import Path

import torch
from accel.attn.limits import either_card
from accel.attn.selection import choose

from accel.attn.spec import DTYPES, AttentionSpec
from accel_cuda import order
from accel_cuda.backends.sdpa import CudaSdpaBackend
from accel_cuda.platform import CudaPlatform

PAGE = Path(__file__).parents[2] / "docs" / "cuda.md"
BACKENDS = [b for b in (*order.EVERY, CudaSdpaBackend) if b.name != "REFERENCE"]


def support():
    yield "Backend", "Package", "Cards", "Layouts", "Dtypes", "Head sizes", "Block sizes"
    for backend in BACKENDS:
        for limits in rows_of(backend):
            since = limits.min_version
            multiple = limits.block_size_multiple
            blocks = f"multiples of {multiple}" if multiple > 1 else "any"
            yield (
                f"`{backend.name}`" + " (by name)" * limits.by_name_only,
                ", ".join(limits.packages) + (f" {since}+" if since else ""),
                either_card(limits.capabilities) or "any",
                ", ".join(limits.layouts) + " (not decoder)" * ("decoder" not in limits.attn_types),
                ", ".join(name for name, dtype in DTYPES.items() if dtype in limits.dtypes),
                sizes(limits.head_sizes),
                blocks if "paged" in limits.layouts else "",
            )


def refusals():
    yield "Backend", "Does not support", "Graphs follow `plan.update`"
    for backend in BACKENDS:
        rows, words = rows_of(backend), []
        for feature in dict.fromkeys(feature for limits in rows for feature in limits.lacks):
            words.append(feature.value + where_lacking(feature, rows))
        yield f"`{backend.name}`", "; ".join(words), "yes" if backend.supports_capture else "no"


def where_lacking(feature, rows):
    lacking = [limits for limits in rows if feature in limits.lacks]
    for field in ("packages", "layouts"):
        some, every = ({x for row in each for x in getattr(row, field)} for each in (lacking, rows))
        if some != every:
            return f" (in {', '.join(sorted(some))})"
    return ""


def orders():
    yield "`--device`", "Capability", "Dense", "Paged"
    packages = tuple(CudaPlatform.described_packages().values())
    for device, machine in CudaPlatform.described_machines().items():
        machine = dataclasses.replace(machine, packages=machine.packages + packages)
        yield (
            f"`{device}`",
            str(machine.capability),
            *(able(machine, x) for x in ("dense", "paged")),
        )


def able(machine, layout):
    spec = AttentionSpec(
        attn_type="decoder",
        layout=layout,
        num_heads=8,
        head_size=128,
        dtype=torch.float16,
        block_size=16 if layout == "paged" else None,
    )
    verdict = choose(spec, machine, CudaPlatform.attention_order(machine, spec))
    return ", ".join(c.name.removesuffix("_ATTN") for c in verdict.candidates if not c.reasons)


def rows_of(backend):
    return getattr(backend, "support", [backend.limits])


def sizes(values):
    if values is None:
        return "any"
    values = list(values)
    step = values[1] - values[0]
    run = [size for i, size in enumerate(values) if size == values[0] + i * step]
    if len(run) < 4:
        return ", ".join(map(str, values))
    words = f"{run[0]} to {run[-1]}" + (f" in steps of {step}" if step > 1 else "")
    return ", ".join([words, *map(str, values[len(run) :])])


def up_to_date(page):
    for table in (support, refusals, orders):
        head, *rows = table()
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
        place = rf"(?s)(<!-- generated: {table.__name__} -->\n).*?(<!-- end -->)"
        page, count = re.subn(place, rf"\g<1>{lines}\g<2>", page)
        assert count == 1, f"the page has no place for the table of {table.__name__}"
    return page


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text()))
