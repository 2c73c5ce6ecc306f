"""A `stop_gradient` on one side only. It changes no value where it stands, so the search passes it by."""

from typing import NamedTuple

from ..engine.facts import maxima
from .matches import Matcher
from .search import Parting
from .trail import Node, Trail


class Stop(NamedTuple):
    summary: str
    places: tuple[Node, Node]  # The candidate's, and the reference's.


def misplaced_stop(parting: Parting, candidate: Trail, reference: Trail, matcher: Matcher) -> Stop | None:
    """The stop that explains a parting in the backward pass, if one does."""
    node = parting.candidate
    if node.op is None or parting.permuted:
        return None
    # What an extra term needs is worked out in the forward pass, where it resembles nothing.
    if not (node.op.is_backward or ("jvp(" in node.op.scope and parting.counterpart is None)):
        return None
    # Where all that went into the first wrong value is right, a whole term is missing or extra.
    if not all(matcher.matches(parent) for parent in node.parents):
        return None
    if extra := _lone_stops(candidate, matcher):
        summary = "They part where the candidate stops a gradient that the reference lets through"
        return Stop(summary, (extra[-1], parting.reference))
    if lacking := _lone_stops(reference, matcher):
        summary = "They part where the candidate lets through a gradient that the reference stops"
        return Stop(summary, (node, lacking[-1]))
    return None


def _lone_stops(trail: Trail, matcher: Matcher) -> list[Node]:
    """Stops of values that the other side has too, and never stops."""
    shifts = maxima(trail.program.block)
    stops = [node for node in trail.nodes if node.name == "stop_gradient" and node.var not in shifts]
    matches = {stop: matcher.matches(stop) for stop in stops}
    return [stop for stop in stops if matches[stop] and all(m.name != "stop_gradient" for m in matches[stop])]
