"""A benchmark's results as a picture."""

import importlib.util
import io
import warnings
from pathlib import Path
from typing import Any

from accel.errors import InvalidInputError, UnsupportedError
from accel.utils import files

AHEAD, BEHIND = "#2b7bba", "#d1603d"
MAX_LABEL = 48


def check_can_draw(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png"):
        raise InvalidInputError(f"a chart's name ends in .svg or .png, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError("a chart needs matplotlib; install accel's `chart` extra")


def draw(results: dict[str, Any], path: Path) -> None:
    """One bar per workload that has a peer."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if row["lead"]]
    leads, places = [row["lead"] for row in rows], range(len(rows))
    labels = ["".join(filter(str.isprintable, row["name"]))[:MAX_LABEL] for row in rows]
    picture = io.BytesIO()
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # an SVG's reader has fonts of its own
        figure = Figure(figsize=(8, 1.4 + 0.26 * len(rows)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(places, leads, color=[AHEAD if lead >= 1 else BEHIND for lead in leads])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(places, labels)
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("Best peer's time over accel's (above 1, accel is faster)")
        axes.set_title(results["device"], loc="left")
        figure.savefig(picture, format=path.suffix.lower()[1:], metadata={"Date": None})
    files.write_output(path, picture.getvalue())
