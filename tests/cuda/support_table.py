"""The tables in docs/cuda.md. `python -m tests.cuda.support_table` brings them up to date."""

import dataclasses
import re
from pathlib import Path

import torch

from accel.attn.capabilities import Feature, either_card
from accel.attn.dispatch.select import choose
from accel.attn.spec import DTYPES, AttentionSpec
from accel_cuda import order
from accel_cuda.backends.sdpa import CudaSdpaBackend
from accel_cuda.platform import CudaPlatform

PAGE = Path(__file__).parents[2] / "docs" / "cuda.md"
BACKENDS = [b for b in (*order.EVERY, CudaSdpaBackend) if b.name != "REFERENCE"]


def support():
    yield "Backend", "Package", "Cards", "Layouts", "Dtypes", "Head sizes", "Block sizes"
    for backend in BACKENDS:
        for row in rows_of(backend):
            since = row.min_version
            multiple = row.block_size_multiple
            blocks = f"multiples of {multiple}" if multiple > 1 else "any"
            yield (
                f"`{backend.name}`" + " (by name)" * row.by_name_only,
                ", ".join(row.packages) + (f" {since}+" if since else ""),
                either_card(row.capabilities) or "any",
                ", ".join(row.layouts) + " (not decoder)" * ("decoder" not in row.attn_types),
                ", ".join(name for name, dtype in DTYPES.items() if dtype in row.dtypes),
                sizes(row.head_sizes),
                blocks if "paged" in row.layouts else "",
            )


def features():
    yield "Backend", "Supports", "Graphs follow `plan.update`"
    for backend in BACKENDS:
        rows = rows_of(backend)
        having = {x: [row for row in rows if row.supports(x)] for x in Feature}
        words = ", ".join(f"`{x.name}`{where(own, rows)}" for x, own in having.items() if own)
        words = "all" if all(own == rows for own in having.values()) else words or "none"
        yield f"`{backend.name}`", words, "yes" if backend.supports_capture else "no"


def where(having, rows):
    for field in ("packages", "layouts"):
        some, every = ({x for row in each for x in getattr(row, field)} for each in (having, rows))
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
    return getattr(backend, "support", [backend.capabilities])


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
    for table in (support, features, orders):
        head, *rows = table()
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
        place = rf"(?s)(<!-- generated: {table.__name__} -->\n).*?(<!-- end -->)"
        page, count = re.subn(place, rf"\g<1>{lines}\g<2>", page)
        assert count == 1, f"the page has no place for the table of {table.__name__}"
    return page


if __name__ == "__main__":
    PAGE.write_text(up_to_date(PAGE.read_text()))
