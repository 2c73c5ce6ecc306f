"""From two programs that differ to the `Divergence` between them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path as File

import numpy as np

from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Path
from ..comparison.weight_hashes import Catalogue
from ..engine.arithmetic import PLAIN, noisy, wide
from ..engine.rules.rule import ROUNDING
from ..engine.rules.table import rule_of
from ..engine.rules.widths import FLOAT32, roundoff_of
from ..programs.program import Op, Program
from ..programs.source import Source
from ..reports.divergence import Divergence, Place
from ..verdict.judge import judge
from ..verdict.standard import Standard
from .fingerprints import relative_error
from .layouts import find_layout_fault
from .matches import Matcher, sigmas
from .pieces import blame_in_pieces
from .search import (
    FirstDifference,
    find_first_difference,
    find_misplaced_stop,
    find_unmatched,
    unmatched_ancestors,
)
from .trail import Budget, Iteration, Node, Trail, trail_of
from .weights import find_wrong_weight

# The unit roundoffs of the formats that a float32 program may drop into by mistake.
_ROUNDINGS = {"bfloat16": 2.0**-8, "float16 or TF32": 2.0**-11}
# A hint lists this many lines, which fit on one or two of the terminal's.
_MOST_DOUBTS = 4
_REORDERED = "They part where the right values are put in another order"
_THINNED = (
    "this deep in the reference the pin keeps only some values, so the fault may lie a few lines earlier; "
    "a larger trail_kilobytes in [tool.parity] keeps more"
)


def unknown(reason: str) -> Divergence:
    """Say that the programs differ, and why the place cannot be told."""
    return Divergence(f"The line where they part cannot be told: {reason}")


def diverge(
    candidate: Program,
    reference: Program | Trail,
    failing: Sequence[Path],
    standard: Standard,
    budget: Budget,
    widened: bool = False,
) -> Divergence:
    """Find where the `failing` outputs go wrong. Raises `OverBudget`.

    If `widened`, both programs run with their narrow floats held in float32 and are compared by float32's
    noise. The `standard` must then hold the reference's wide results.
    """
    is_pinned = isinstance(reference, Trail)
    known = reference.outputs if isinstance(reference, Trail) else reference.names
    failing = [path for path in failing if path in candidate.names and path in known]
    if not failing:
        return unknown("the failing leaves are not arrays that both sides compute")
    catalogue = reference.catalogue if isinstance(reference, Trail) else Catalogue.of(reference.weights)
    ours = trail_of(candidate, wide(32) if widened else PLAIN, budget, catalogue, is_pinned)
    if standard.noise is not None:
        plain = {path: Leaf("", ours.values[path]) for path in failing}
        if judge(plain, standard.only(failing), Options()).report.ok:
            is_backward = all(path[0] == "grad" for path in failing)
            if is_backward and isinstance(reference, Trail) and reference.cotangent_for_one == 1:
                return unknown(
                    "the candidate agrees if a scalar's cotangent is 1, as in this pin's trail. Look for a "
                    "backward rule that ignores its cotangent, or else try it without jit"
                )
            return unknown(
                "run one operation at a time, the candidate agrees. Either the compiler miscompiled it, "
                "or it depends on hidden state; try it without jit"
            )
    theirs = reference if isinstance(reference, Trail) else noisy_trail(reference, widened, budget, catalogue)
    matcher = Matcher(ours, theirs)
    outputs = [ours.outputs[path] for path in failing], [theirs.outputs[path] for path in failing]
    walks = find_unmatched(outputs, matcher, budget)
    parting = find_first_difference(outputs, walks, ours, matcher, budget)
    if parting is None:
        return unknown("no value on the way stands clear of its rounding noise")
    trips = ours.iterations | theirs.iterations
    if weight := find_wrong_weight((ours, theirs), walks, parting, matcher):
        sides = _place(weight.candidate, trips), _place(weight.reference, trips)
        return Divergence(f"The weight {weight.sentence}", *sides, weight=weight.name)
    with np.errstate(all="ignore"):
        blame = blame_in_pieces((ours, theirs), outputs, walks, parting, matcher, budget)
    if blame:
        places = [_place(node, trips) for node in blame.places]
        return Divergence(blame.summary, places[0], places[1]) if places else unknown(blame.summary)
    if miscounted := _trip_counts(parting, matcher, trips):
        return miscounted
    stop = find_misplaced_stop(parting, ours, theirs, matcher)
    layout = (
        None if stop or parting.permuted else find_layout_fault(parting.candidate, walks[1], matcher, budget)
    )
    if layout and layout.culprit:
        reader = _place(parting.candidate, trips)
        hint = f"no choice of axes in the product at {reader.position} gives the reference's result"
        sides = _place(layout.culprit, trips), _place(layout.counterpart, trips)
        return Divergence(_REORDERED, *sides, hints=(hint, *_arrangement_hints(layout.moves, layout.culprit)))
    doubts = [] if stop else _doubts(parting, matcher)
    nodes = stop[1] if stop else (parting.candidate, parting.reference)
    is_thinned = theirs.complete_until is not None and nodes[1].position >= theirs.complete_until
    summary = stop[0] if stop else _summary(parting, is_exact=not (doubts or is_thinned))
    hints = doubts or ([] if stop or widened else _hints(parting))
    if layout:
        hints = [*hints, *_arrangement_hints(layout.moves, parting.candidate)]
    if is_thinned:
        hints = [_THINNED]
    at_output = candidate.names[failing[0]], sigmas(outputs[0][0], outputs[1][0])
    return Divergence(
        summary,
        _place(nodes[0], trips),
        _place(nodes[1], trips),
        tuple(point for point in (*_growth(parting, matcher, trips), at_output) if math.isfinite(point[1])),
        tuple(hints),
    )


def noisy_trail(
    reference: Program, widened: bool, budget: Budget, catalogue: Catalogue, for_pin: bool = False
) -> Trail:
    """Record a reference's trail, with float32's noise alone if it is `widened`."""
    arithmetic = noisy(reference.block, FLOAT32 if widened else math.inf)
    return trail_of(reference, arithmetic, budget, catalogue, for_pin)


def _place(node: Node, trips: Mapping[Node, Iteration]) -> Place:
    stack = node.op.stack if node.op else []
    place = Place(
        *_line(stack[0] if stack else None),
        node.name,
        trips[node].number if node in trips else None,
        node.op.scope if node.op else "",
        tuple(str(line) for line in stack[1:2] if line != stack[0]),
    )
    if not (origin := node.op and node.op.origin):
        return place
    layer = next((int(part) for part in origin.module.split(".") if part.isdigit()), None)
    iteration = layer if origin.module else place.iteration
    return dataclasses.replace(place, iteration=iteration, scope=origin.operation, module=origin.module)


def _line(source: Source | None) -> tuple[str, int, str]:
    return (source.file, source.line, source.text) if source else ("", 0, "")


def _error(parting: FirstDifference) -> float:
    ours, theirs = parting.candidate.fingerprint, parting.counterpart and parting.counterpart.fingerprint
    return float(relative_error(ours, theirs.bins)) if theirs and theirs.family == ours.family else math.inf


def _summary(parting: FirstDifference, is_exact: bool) -> str:
    """Say how the programs diverge. Unless `is_exact`, they may have done so a few lines earlier."""
    if parting.permuted:
        return _REORDERED
    start = "They part at" if is_exact else "They have parted by here, at"
    # Unrelated values have a relative error near 1, so beyond half of that the figure means nothing.
    if parting.counterpart is None or _error(parting) > 0.5:
        return f"{start} the first value that is like none of the reference's"
    times = sigmas(parting.candidate, parting.counterpart)
    return f"{start} a relative error of about {_error(parting):.1e}, {times:.3g} times the noise there"


def _hints(parting: FirstDifference) -> list[str]:
    op, theirs = parting.candidate.op, parting.counterpart or parting.reference
    if op is None or parting.permuted or (theirs.op and _roundoff(theirs.op) > FLOAT32):
        return []
    unit, error = _roundoff(op), _error(parting)
    for name, size in _ROUNDINGS.items():
        if unit == size:
            return [f"the error is {name}-sized: the candidate rounds to it here, and the reference does not"]
        # A matrix unit may round a product's operands with no cast to show for it. That makes an error of
        # 1 to 1.4 roundings, for one operand or both, and the estimate may be off by a factor of two.
        if rule_of(op).on_matrix_unit and 0.5 < error / (ROUNDING * size) < 2.5:
            return [f"the error is {name}-sized; look for a lower precision or a cast"]
    return []


def _doubts(parting: FirstDifference, matcher: Matcher) -> list[str]:
    """List the earlier lines that are no less suspect, if the sides reach the divergence by other ways."""
    if parting.counterpart is None or parting.permuted:
        return []
    doubts = []
    if shown := _lines(unmatched_ancestors(parting.candidate, matcher), parting.candidate):
        doubts.append(f"the fault may lie earlier in the candidate, whose values match nothing at {shown}")
    if shown := _lines(unmatched_ancestors(parting.counterpart, matcher), parting.counterpart):
        doubts.append(f"an earlier step may be missing or wrong: nothing matches the reference at {shown}")
    return doubts


def _arrangement_hints(moves: Sequence[Node], shown: Node) -> list[str]:
    if lines := _lines(moves, shown):
        return [f"the operands hold the right values, so check too how they are arranged at {lines}"]
    return []


def _lines(nodes: Sequence[Node], shown: Node) -> str:
    """List the positions of these values, but for the line that is already shown."""
    own, sources = shown.op and shown.op.source, (x.op.source for x in nodes if x.op)
    lines = list(dict.fromkeys(source.position for source in sources if source and source != own))
    return ", ".join(lines[:_MOST_DOUBTS]) + (" and more" if lines[_MOST_DOUBTS:] else "")


def _roundoff(op: Op) -> float:
    return 2.0 ** -(op.params["mantissa_bits"] + 1) if op.name == "reduce_precision" else roundoff_of(op)


def _growth(
    parting: FirstDifference, matcher: Matcher, trips: Mapping[Node, Iteration]
) -> list[tuple[str, float]]:
    """List the error at the divergence, and then at the end of each loop trip, or else of each line."""
    ends: dict[str, Node] = {}
    looped = sum(node in trips for node in parting.downstream) > len(parting.downstream) / 2
    for node in parting.downstream[1:]:
        source = node.op and node.op.source
        if looped and node in trips:
            ends[f"{'backward ' if node.is_backward else ''}iteration {trips[node].number}"] = node
        elif source and not looped:
            ends[f"{File(source.file).name}:{source.line}"] = node
    # Each point takes a search, and a report draws no more than some 64 of them.
    points = list(ends.items())[:: len(ends) // 64 + 1]
    first = [("this line", sigmas(parting.candidate, parting.counterpart))] if parting.counterpart else []
    return first + [(label, near.sigmas) for label, node in points if (near := matcher.nearest(node))]


def _trip_counts(
    parting: FirstDifference, matcher: Matcher, trips: Mapping[Node, Iteration]
) -> Divergence | None:
    """Report a loop that stops early or late. No operation is wrong, so the loop's own line is shown."""
    assert parting.frontier is not None
    for word, (shorter, longer) in (("missing", parting.frontier), ("extra", parting.frontier[::-1])):
        last_right = shorter if matcher.matches(shorter) else _deepest(shorter.parents)
        while last_right is not None and last_right not in trips:
            last_right = _deepest(last_right.parents)
        if last_right is None or longer not in trips or matcher.matches(longer):
            continue
        ended, surplus = trips[last_right], trips[longer]
        if ended.number + 1 == ended.total == surplus.number < surplus.total:
            ours, theirs = (ended, surplus) if word == "missing" else (surplus, ended)
            return Divergence(
                f"The candidate's loop makes {ours.total} trips and the reference's {theirs.total}; "
                f"iteration {surplus.number} is the first {word} one",
                Place(*_line(ours.loop), "loop", surplus.number, ""),
                Place(*_line(theirs.loop), "loop", surplus.number, ""),
            )
    return None


def _deepest(nodes: Sequence[Node]) -> Node | None:
    return max(nodes, key=lambda node: (node.depth, node.position), default=None)
