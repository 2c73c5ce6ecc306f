"""A `stop_gradient` on one side only. It changes no value where it stands, so the search passes it by."""

from typing import NamedTuple

from .matches import Matcher
from .search import Parting
from .trail import Node, Recording

# How many operations after its maximum a softmax or a logsumexp stops the shift's gradient.
_SHIFT_DEPTH = 4


class Stop(NamedTuple):
    summary: str
    places: tuple[Node, Node]  # The candidate's, and the reference's.


def misplaced_stop(
    parting: Parting, candidate: Recording, reference: Recording, matcher: Matcher
) -> Stop | None:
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


def _lone_stops(recording: Recording, matcher: Matcher) -> list[Node]:
    """Stops of values that the other side has too, and never stops."""
    stops = [node for node in recording.nodes if node.name == "stop_gradient" and not _is_shift(node)]
    matches = {stop: matcher.matches(stop) for stop in stops}
    return [stop for stop in stops if matches[stop] and all(m.name != "stop_gradient" for m in matches[stop])]


def _is_shift(node: Node, depth: int = _SHIFT_DEPTH) -> bool:
    """A maximum that is subtracted for safety has no gradient to stop."""
    return node.name == "reduce_max" or (depth > 0 and any(_is_shift(p, depth - 1) for p in node.parents))
