"""A record as one self-contained HTML page. It has no script, and every outside string is escaped."""

import importlib.resources
from collections.abc import Sequence
from html import escape

from ..reports import record
from ..reports.record import Check, Details, Place, Run
from . import figures, matrix

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_HEADLINES = ("All checks agree", "Some tests did not pass", "Something could not be run")
# The maps of a check's worst leaves; its text lists the rest.
_MAPS = 3


def render(runs: Sequence[Run]) -> str:
    style = importlib.resources.files(__package__).joinpath("page.css").read_text("utf-8")
    headline, rows = _HEADLINES[record.exit_status(runs)], matrix.rows(runs)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>Parity: {headline}</title><style>{style}</style></head><body><h1>{headline}</h1>",
            *(f'<p class="lead">{escape(line)}</p>' for line in matrix.conclusion(runs)),
            _matrix(rows, matrix.columns(runs)),
            *(_failure(number, row) for number, row in enumerate(rows)),
            _failed_tests(runs),
            "<h2>Profiles</h2>",
            *map(_profile, runs),
            "</body></html>",
        ]
    )


def _matrix(rows: list[matrix.Row], columns: list[Run]) -> str:
    if not rows:
        return ""
    headings = "".join(f'<th scope="col">{escape(matrix.heading(run))}</th>' for run in columns)
    lines, file = [], None
    for number, row in enumerate(rows):
        path, _, test = row.test.partition("::")
        if path != file:
            file = path
            lines.append(f'<tr class="file"><th scope="col">{escape(file)}</th>{headings}</tr>')
        cells = "".join(_cell(row.cells.get(run.profile), number) for run in columns)
        lines.append(
            f'<tr><th scope="row">{escape(test)} <small>{escape(row.label)}</small></th>{cells}</tr>'
        )
    table = f"<table>{''.join(lines)}</table>"
    return f'<h2>Share of its tolerance that each check used</h2><div class="wide">{table}</div>'


def _cell(check: Check | None, number: int) -> str:
    text = escape(matrix.cell(check))
    if check is None or check.expected:
        return f"<td>{text}</td>"
    if check.verdict == "pass":
        return f'<td class="used" style="background-size:{min(check.share, 1):.1%} 100%">{text}</td>'
    return f'<td class="{check.verdict}"><a href="#check-{number}">{text}</a></td>'


def _failure(number: int, row: matrix.Row) -> str:
    """A check that did not pass, as it did under the first such profile; the others are folded away."""
    failed = [(name, c.report) for name, c in row.cells.items() if c.report and not c.expected]
    if not failed:
        return ""
    (first, details), *others = failed
    folded = (f"<details><summary>Under {escape(n)}</summary>{_details(d)}</details>" for n, d in others)
    return (
        f'<section id="check-{number}"><h3>{escape(row.test)} '
        f"<small>{escape(row.label)}, under {escape(first)}</small></h3>"
        f"{_details(details)}{''.join(folded)}</section>"
    )


def _details(details: Details) -> str:
    parts, drawings = [], []
    if parting := details.divergence:
        sides = (("Candidate", parting.candidate), ("Reference", parting.reference))
        places = "".join(_place(side, place) for side, place in sides if place)
        parts += [f"<p>{escape(parting.summary)}</p>", f'<div class="pair">{places}</div>']
        drawings += [figures.growth_chart(parting.growth)] if parting.growth else []
    maps = [figures.error_map(leaf.name, leaf.error_map) for leaf in details.leaves if leaf.error_map]
    parts.append(f'<div class="pair">{"".join(drawings + maps[:_MAPS])}</div>')
    return "".join([*parts, f"<pre>{escape(details.text)}</pre>"])


def _place(side: str, place: Place) -> str:
    facts = [
        place.operation,
        None if place.iteration is None else f"iteration {place.iteration}",
        place.scope and f"scope {place.scope}",
    ]
    where = f"{place.file}:{place.line}" if place.file else "no source line"
    return (
        f'<div class="place"><b>{side}</b> <code>{escape(where)}</code><pre>{escape(place.text or "")}</pre>'
        f"<small>{escape(' · '.join(filter(None, facts)))}</small></div>"
    )


def _failed_tests(runs: Sequence[Run]) -> str:
    entries = [
        f"<details><summary>{escape(failure.test)} <small>under {escape(run.profile)}</small></summary>"
        f"<pre>{escape(failure.text)}</pre></details>"
        for run in runs
        for failure in run.failures
    ]
    return f"<h2>Failed tests, as pytest reported them</h2>{''.join(entries)}" if entries else ""


def _profile(run: Run) -> str:
    facts = {**run.machine, **run.variables, **({"prefix": " ".join(run.prefix)} if run.prefix else {})}
    listed = "".join(f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in facts.items())
    notes = "".join(f"<p>{escape(note)}</p>" for note in run.notes)
    problem = f"<pre>{escape(run.problem)}</pre>" if run.problem else ""
    return (
        f"<details{' open' * bool(problem)}><summary>"
        f"<b>{escape(run.profile)}</b>: {escape(matrix.outcome(run))} "
        f"<small>{escape(matrix.platform(run))}</small></summary>{problem}{notes}<dl>{listed}</dl></details>"
    )
