"""A record as one self-contained HTML page. It has no script, and the templates escape every string."""

from collections.abc import Sequence

import jinja2

from ..reports.record import ProfileRun, exit_status
from . import figures, matrix

# By exit status.
_HEADLINES = ("All checks agree", "Some tests did not pass", "Something could not be run")


def render(runs: Sequence[ProfileRun]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(figures=figures, matrix=matrix)
    return templates.get_template("page.html").render(runs=runs, headline=_HEADLINES[exit_status(runs)])
