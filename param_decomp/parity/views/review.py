"""A review as terminal text and as a page."""

from ..reports.review import FAULTS, Assertion, Review
from ..reports.text import count_of, printable
from ..review.patch import spell
from .page import load_templates

MEANINGS = {
    "differs": "the two sides compute different things, beyond rounding",
    "empty": "an output of zeros would pass",
    "flaky": "rounding on another machine could fail it",
    "loose": "it allows over 100 times what rounding needs",
    "sound": "none of those",
    "unmeasured": "it could not be measured",
}
# The terminal shows this many assertions of each kind. A failure is always shown.
_MOST_SHOWN = dict.fromkeys(FAULTS, 10) | {"loose": 5, "sound": 0, "unmeasured": 3}


def review_lines(review: Review, offers_patch: bool) -> list[str]:
    """Give the worst assertions first, and the counts last, where the terminal leaves them in view."""
    if not review.assertions:
        return ["", "No approximate assertion ran beside JAX, so there is nothing to review."]
    lines = []
    for finding, most in _MOST_SHOWN.items():
        found = [x for x in review.assertions if x.finding == finding and x.has_floats]
        shown = [x for number, x in enumerate(found) if number < most or x.failed]
        lines += [line for assertion in shown for line in ("", *_lines_of(assertion))]
        if shown and len(found) > len(shown):
            lines += ["", f"and {len(found) - len(shown):,} more that are {finding}; --html lists them all"]
    lines += ["", f"{count_of(len(review.assertions), 'assertion')}:"]
    lines += [f"{count:>7,} {finding:<11} {MEANINGS[finding]}" for finding, count in review.counts.items()]
    if offers_patch:
        lines += ["", "With --diff, this prints a patch that sets the suggested tolerances."]
    return list(map(printable, lines))


def render_review(review: Review) -> str:
    template = load_templates().get_template("review.html")
    return template.render(review=review, MEANINGS=MEANINGS, details=details)


def details(assertion: Assertion) -> list[str]:
    """Give the lines that explain a finding."""
    lines = [assertion.reason]
    if assertion.calls > 1:
        share = f"{assertion.calls_with_finding:,} of its {assertion.calls:,} calls"
        lines.append(f"That holds for {share}, and the worst is in {assertion.test}.")
    if assertion.finding != "unmeasured" and assertion.measured_calls < assertion.calls:
        lines.append(f"{count_of(assertion.calls - assertion.measured_calls, 'call')} could not be measured.")
    lines += assertion.divergence.lines() if assertion.divergence else []
    if assertion.suggestion:
        lines.append(
            f"Suggested: {', '.join(f'{name}={spell(x)}' for name, x in assertion.suggestion.items())}"
        )
    return lines


def _lines_of(assertion: Assertion) -> list[str]:
    return [
        f"{assertion.finding}: {assertion.file}:{assertion.line}: {assertion.code}",
        *(f"    {line}" for line in details(assertion)),
    ]
