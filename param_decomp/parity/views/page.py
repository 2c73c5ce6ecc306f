"""A record as one self-contained HTML page. It has no script, and the templates escape every string."""

import dataclasses
import math
from collections.abc import Sequence

import jinja2

from ..reports.record import ProfileRun, exit_status
from ..reports.report import ErrorMap
from . import matrix

# By exit status.
_HEADLINES = ("All checks agree", "Some tests did not pass", "Something could not be run")
# The heading for each kind of remark.
_REMARKS = {
    "weakened": "Checks that used a weaker rule than the measured one",
    "warning": "Warnings",
    matrix.UNSIMULATED: "Checks that could not be simulated",
}

# templates/figures.html draws the figures as SVG, and this module works out where things go in them.
# The largest share of the tolerance that each colour stands for, its class in page.css, and its legend.
LEVELS = (
    (0.5, "calm", "up to ½"),
    (1, "near", "up to 1"),
    (10, "over", "up to 10"),
    (100, "far", "up to 100"),
    (math.inf, "gross", "more"),
)
# The growth chart's size and the edges of its plot, in its own units. The margins hold the labels.
FRAME = {"width": 520, "height": 220, "left": 52, "right": 504, "top": 12, "bottom": 192}
# What fits in that frame at the font size of page.css: a character's width, a label's length, grid lines.
_CHARACTER_WIDTH, _LONGEST_LABEL, _MOST_GRID_LINES = 7, 20, 7


def load_templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(runs: Sequence[ProfileRun]) -> str:
    templates = load_templates()
    templates.globals.update(
        matrix=matrix,
        growth_points=growth_points,
        squares=squares,
        FRAME=FRAME,
        LEVELS=LEVELS,
        REMARKS=_REMARKS,
    )
    labels = {run.profile: matrix.profile_label(run) for run in runs}
    return templates.get_template("page.html").render(
        runs=runs, labels=labels, headline=_HEADLINES[exit_status(runs)]
    )


@dataclasses.dataclass(frozen=True)
class Dot:
    """A point of the growth chart. `tick` is its label on the axis, or "" where there is no room."""

    x: float
    y: float
    tooltip: str
    tick: str


def growth_points(growth: Sequence[tuple[str, float]]) -> tuple[list[tuple[float, str]], list[Dot]]:
    """Lay out error over noise on a logarithmic axis.

    Returns each grid line's height and label, and the points.
    """
    logs = [math.log10(ratio) for _, ratio in growth if 0 < ratio < math.inf]
    low, high = math.floor(min([-1.0, *logs])), math.ceil(max([1.0, *logs]))

    def height(log: float) -> float:
        share = (min(log, high) - low) / (high - low)
        return round(FRAME["bottom"] - share * (FRAME["bottom"] - FRAME["top"]), 1)

    stride = math.ceil((high - low) / _MOST_GRID_LINES)
    grid = [(height(decade), _power(decade)) for decade in range(low, high + 1) if decade % stride == 0]
    pitch = (FRAME["right"] - FRAME["left"]) / len(growth)
    ticks = [text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…" for text, _ in growth]
    every = math.ceil(_CHARACTER_WIDTH * (max(map(len, ticks)) + 1) / pitch)
    dots = [
        Dot(
            x=round(FRAME["left"] + pitch * (index + 0.5), 1),
            y=height(math.log10(ratio) if ratio > 0 else low),
            tooltip=f"{label}: {ratio:.3g}" if math.isfinite(ratio) else f"{label}: unbounded",
            tick=ticks[index] if index % every == (every - 1) // 2 else "",
        )
        for index, (label, ratio) in enumerate(growth)
    ]
    return grid, dots


def squares(errors: ErrorMap) -> dict[str, str]:
    """Return for each colour one SVG path that fills all its cells.

    An element for each cell would bloat the page.
    """
    paths: dict[str, list[str]] = {}
    for y, row in enumerate(errors.cells):
        for x, share in enumerate(row):
            colour = next(name for bound, name, _ in LEVELS if not share > bound)
            paths.setdefault(colour, []).append(f"M{x} {y}h1v1h-1z")
    return {colour: "".join(moves) for colour, moves in paths.items()}


def _power(decade: int) -> str:
    return "noise" if decade == 0 else f"{10.0**decade:g}" if abs(decade) < 4 else f"1e{decade}"
