"""The figures of the HTML page, as inline SVG: error against noise by layer, and where errors lie."""

import math
from html import escape

from ..reports.record import ErrorMap, Growth

# Each bound on the share of the tolerance with its class in page.css: two greys within it, three reds beyond.
_LEVELS = (
    (0.5, "calm", "up to ½"),
    (1, "near", "up to 1"),
    (10, "over", "up to 10"),
    (100, "far", "up to 100"),
)
_BEYOND = ("gross", "more")
_WIDTH, _HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 12, 28
# The width of a character of an axis label, in the chart's units.
_CHARACTER = 7


def level(share: float | None) -> str:
    """The class that colours a share of the tolerance. None is unbounded."""
    return next((name for bound, name, _ in _LEVELS if share is not None and share <= bound), _BEYOND[0])


def growth_chart(growth: list[Growth]) -> str:
    """Error over noise at each step, on a logarithmic axis."""
    logs = [math.log10(step.ratio) for step in growth if step.ratio and step.ratio > 0]
    low, high = math.floor(min([-1.0, *logs])), math.ceil(max([1.0, *logs]))
    floor, pitch = _HEIGHT - _BOTTOM, (_WIDTH - _LEFT - _RIGHT) / len(growth)

    def height(ratio: float | None) -> float:
        log = high if ratio is None else math.log10(ratio) if ratio > 0 else low
        return floor - (log - low) / (high - low) * (floor - _TOP)

    parts, stride = [], math.ceil((high - low) / 7)
    for decade in (decade for decade in range(low, high + 1) if decade % stride == 0):
        y = floor - (decade - low) / (high - low) * (floor - _TOP)
        label = "noise" if decade == 0 else f"{10.0**decade:g}" if abs(decade) < 4 else f"1e{decade}"
        parts += [
            f'<path class="{"noise" if decade == 0 else "grid"}" d="M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}"/>',
            f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>',
        ]
    points = [(_LEFT + pitch * (index + 0.5), height(step.ratio)) for index, step in enumerate(growth)]
    parts.append(f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>')
    labels = [step.label if len(step.label) <= 20 else f"{step.label[:19]}…" for step in growth]
    every = math.ceil(_CHARACTER * (max(map(len, labels)) + 1) / pitch)
    for index, (step, (x, y)) in enumerate(zip(growth, points, strict=True)):
        ratio = "unbounded" if step.ratio is None else f"{step.ratio:.3g}"
        parts.append(
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"><title>{escape(step.label)}: {ratio}</title></circle>'
        )
        if index % every == (every - 1) // 2:
            parts.append(
                f'<text x="{x:.1f}" y="{floor + 19}" text-anchor="middle">{escape(labels[index])}</text>'
            )
    return (
        f'<figure><figcaption>Error against noise</figcaption><svg class="growth" role="img" '
        f'aria-label="Error against noise" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg></figure>'
    )


def error_map(leaf: str, errors: ErrorMap) -> str:
    """A leaf as a grid, each cell coloured by the worst element in it."""
    rows, columns = len(errors.cells), max(map(len, errors.cells), default=0)
    if not columns:
        return ""
    squares: dict[str, list[str]] = {}
    for y, row in enumerate(errors.cells):
        for x, share in enumerate(row):
            squares.setdefault(level(share), []).append(f"M{x} {y}h1v1h-1z")
    paths = "".join(f'<path class="{name}" d="{"".join(moves)}"/>' for name, moves in squares.items())
    keys = [*((name, words) for _, name, words in _LEVELS), _BEYOND]
    legend = "".join(f'<span><i class="{name}"></i>{words}</span>' for name, words in keys)
    axes = " · ".join(
        f"{arrow} {escape(words)}" for arrow, words in (("↓", errors.rows), ("→", errors.columns)) if words
    )
    return (
        f"<figure><figcaption>Where the errors lie in <code>{escape(leaf)}</code></figcaption>"
        f'<svg class="map" role="img" aria-label="Map of errors" height="{min(170, 24 * rows)}" '
        f'preserveAspectRatio="none" viewBox="0 0 {columns} {rows}">{paths}</svg>'
        f'<p class="legend">{axes}</p><p class="legend">Error in tolerances: {legend}</p></figure>'
    )
