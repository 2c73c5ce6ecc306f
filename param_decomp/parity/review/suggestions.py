"""The tolerances that we would set: the tightest round numbers under which every call holds anywhere."""

import collections
import math
from collections.abc import Iterator, Sequence

from ..reports.review import RTOLS, Need, Observation, Site

Suggestions = dict[Site, dict[str, float]]
"""The new value of each keyword of each call."""

# A tolerance is only tightened if that gains this factor.
_WORTH_A_CHANGE = 4.0
# An rtol still holds when the test's values grow, so it is preferred to an atol that is this much tighter.
_FOR_RTOL = 4.0
# One that reaches this share of the values checks nothing, so a program that needs it gets no suggestion.
_USELESS = 0.5
# A count of decimals allows this many units of its last.
_UNITS = {"decimal": 1.5, "places": 0.5}


def suggest(observations: Sequence[Observation]) -> Suggestions:
    """Choose a tolerance for each call that sets an empty, flaky or loose one, where one is known to hold."""
    sites: dict[Site, list[Observation]] = collections.defaultdict(list)
    for observation in observations:
        if observation.site and observation.has_floats:
            sites[observation.site].append(observation)
    return {site: keywords for site, calls in sites.items() if (keywords := _suggestion(site, calls))}


def _suggestion(site: Site, calls: Sequence[Observation]) -> dict[str, float]:
    findings, first = {x.assessment.finding for x in calls}, calls[0]
    needs = [x.assessment.need for x in calls if x.assessment.need]
    # Where the calls have different tolerances, an expression chooses them, and no number can take its place.
    is_one_number = len({(x.rtol, x.atol) for x in calls}) == 1 and first.style not in ("significant", "ulps")
    if findings <= {"sound"} or len(needs) < len(calls) or not is_one_number:
        return {}
    sizes = [size for need in needs for size in need.sizes] or [0.0]

    def log_allowed(pair: tuple[float, float]) -> float:
        return sum(math.log(pair[1] + pair[0] * size or 1e-300) for size in sizes) / len(sizes)

    pairs = _pairs_that_hold(site, first, needs)
    if not (best := min(pairs, key=lambda x: log_allowed((x[0], _FOR_RTOL * x[1])), default=None)):
        return {}
    gain = log_allowed((first.rtol, first.atol)) - log_allowed(best)
    is_useless = all(
        need.sizes and best[1] + best[0] * need.sizes[-1] > _USELESS * need.sizes[-1] for need in needs
    )
    if is_useless or ("flaky" not in findings and gain < math.log(_WORTH_A_CHANGE)):
        return {}
    if first.style in _UNITS:
        return {site.keywords[1]: round(-math.log10(best[1] / _UNITS[first.style]))}
    return {keyword: value for keyword, value in zip(site.keywords, best, strict=True) if keyword}


def _pairs_that_hold(site: Site, now: Observation, needs: Sequence[Need]) -> Iterator[tuple[float, float]]:
    """Yield each rtol with the least atol that goes with it. One that the call cannot set stays as it is."""
    sets_rtol, sets_atol = site.keywords
    for rtol, atol in zip(RTOLS, map(max, zip(*(need.atols for need in needs), strict=True)), strict=True):
        if now.style in _UNITS:
            unit = _UNITS[now.style]
            atol = unit * 10.0 ** math.ceil(math.log10(max(atol, 1e-30) / unit))
        else:
            atol = _round_up(atol)
        if sets_rtol and sets_rtol == sets_atol:
            rtol = atol = max(rtol, atol)
        if (sets_rtol or rtol <= now.rtol) and (sets_atol or atol <= now.atol):
            yield rtol if sets_rtol else now.rtol, atol if sets_atol else now.atol


def _round_up(number: float) -> float:
    """Return the least of 1, 2 and 5 times a power of ten that is no smaller."""
    exponent = math.floor(math.log10(number)) if number else 0
    return number and next(x for digit in (1, 2, 5, 10) if (x := float(f"{digit}e{exponent}")) >= number)
