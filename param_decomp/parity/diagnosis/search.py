"""Finding the first value in which two runs differ.

Walk back from the failing outputs through values that match nothing in the other run: a harmless
rewrite rejoins the reference, and a fault never does. The earliest near miss on that walk is downstream
of the fault. From there, step back through both runs together while they do the same operations.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..comparison.tolerances import is_inexact
from ..engine.rules.table import rule_of
from ..programs.program import Op
from .matches import MATCH, Matcher, sigmas
from .trail import Budget, Node, Trail, walk_back

# A value within this relative error of one of the reference's is the same quantity, gone wrong. It is five
# bfloat16 roundoffs, and unrelated arrays come out near 1.
NEAR = 0.02
# A near miss must stand this many sigmas out of the noise. It is well above MATCH, since among thousands of
# right values a few lie just beyond that.
_CLEAR = 5.0
# A harmless rewrite can change this many products in a row before it rejoins, as blockwise attention does.
_REWRITTEN_PRODUCTS = 2


@dataclasses.dataclass(frozen=True)
class FirstDifference:
    """The first wrong value, the reference's value in its place, and the wrong values downstream of it."""

    candidate: Node
    reference: Node
    counterpart: Node | None  # What the wrong value should have been, where that is known.
    downstream: list[Node]
    permuted: bool = False
    frontier: tuple[Node, Node] | None = None  # On each side, the value just past the furthest agreement.


def find_unmatched(outputs: Sequence[list[Node]], matcher: Matcher, budget: Budget) -> list[list[Node]]:
    """Return, for each run, the values that lead to its failing outputs and match nothing in the other."""
    return [walk_back(nodes, functools.partial(_is_unmatched, matcher, budget)) for nodes in outputs]


def _is_unmatched(matcher: Matcher, budget: Budget, node: Node) -> bool:
    budget.spend()
    return not matcher.matches(node)


def find_first_difference(
    outputs: Sequence[list[Node]],
    walks: Sequence[list[Node]],
    candidate: Trail,
    matcher: Matcher,
    budget: Budget,
) -> FirstDifference | None:
    """Return the first wrong value, or None if the fault is too small to stand out of the noise.

    The failing `outputs`, and the `walks` that `find_unmatched` gives for them, are the candidate's and then
    the reference's.
    """
    (ours, theirs), (wrong, missing) = outputs, walks
    unmatched = functools.partial(_is_unmatched, matcher, budget)
    if (
        not wrong
        and sigmas(ours[0], theirs[0]) <= MATCH
        and ours[0].fingerprint.has_same_order(theirs[0].fingerprint)
    ):
        # The error has faded into the fingerprints' noise by the end, but may stand out nearer its source.
        wrong, missing = (
            [n for n in walk_back(side, lambda _: True) if unmatched(n)] for side in (ours, theirs)
        )
        if _first_near_miss(wrong, matcher, budget)[0] is None:
            return None
    theirs_furthest = deepest_root(missing, set()) if missing else theirs[0]
    if not wrong:
        difference = _from_matched_output(ours[0], theirs[0], missing, matcher)
        return dataclasses.replace(difference, frontier=(ours[0], theirs_furthest))
    frontier = deepest_root(wrong, set()), theirs_furthest
    node, counterpart = _first_near_miss(wrong, matcher, budget)
    if node is not None and counterpart is not None:
        node, counterpart = _step_back(node, counterpart, matcher)
    if (
        node is None
        or counterpart is None
        or not _is_near(node, matcher)
        or _follows_gross_error(node, unmatched)
    ):
        # A gross error resembles nothing, so the place is where agreement went furthest.
        region = wrong if node is None else walk_back([node], unmatched) or [node]
        harmless = _harmless_expressions(candidate, wrong, unmatched)
        harmless |= set(map(expression, filter(matcher.is_repeated, region)))
        root = deepest_root(region, harmless, lambda x: _has_counterpart(x, missing, matcher))
        node, counterpart = (
            root,
            _same_step(root, missing, matcher) or (counterpart if root is node else None),
        )
        if counterpart is not None:
            node, counterpart = _step_back(node, counterpart, matcher)
    downstream = descendants(node, wrong)
    if counterpart is not None and (moved := _misplaced_operand(node, counterpart, matcher)):
        return FirstDifference(
            _first_misplaced_value(moved, matcher), counterpart, None, downstream, True, frontier
        )
    reference_step = _reference_step(node, counterpart, missing, matcher) or counterpart or theirs[0]
    return FirstDifference(node, reference_step, counterpart, downstream, False, frontier)


def descendants(node: Node, nodes: Sequence[Node]) -> list[Node]:
    """Return a value, and those of `nodes` that are computed from it."""
    reached = {node: None}
    for other in nodes:
        if any(parent in reached for parent in other.parents):
            reached[other] = None
    return list(reached)


def _is_near(node: Node, matcher: Matcher) -> bool:
    """Return whether the reference has a value that is probably the same quantity."""
    nearest = matcher.nearest(node)
    if nearest is None:
        return False
    # Among thousands of small values, one is always close by chance, so those must be far closer.
    by_chance = node.fingerprint.family[0] <= 4 and nearest.node.name != node.name
    return nearest.error < (NEAR / 100 if by_chance else NEAR)


def _follows_gross_error(node: Node, unmatched: Callable[[Node], bool]) -> bool:
    """Return whether a value follows several unmatched products in a row, or a weight's wrong operand.

    A few huge elements, as language models have, can make a value look near long after a gross error.
    """
    chains: dict[Node, int] = {}
    for each in walk_back([node], unmatched):
        is_product = each.op is not None and rule_of(each.op).on_matrix_unit
        # However a layer is rewritten, a checkpoint's matrix must be applied to the same values.
        has_wrong_operand = any(parent in chains and not parent.is_copied for parent in each.parents)
        if is_product and has_wrong_operand and any(use.name for use in each.uses):
            return True
        chains[each] = is_product + max((chains.get(parent, 0) for parent in each.parents), default=0)
    return chains.get(node, 0) > _REWRITTEN_PRODUCTS


def _first_near_miss(wrong: list[Node], matcher: Matcher, budget: Budget) -> tuple[Node | None, Node | None]:
    """Return the first wrong value that is near one of the reference's, and that one.

    One that stands clear of the noise is preferred to any that does not.
    """
    unclear: tuple[Node | None, Node | None] = None, None
    for node in wrong:
        budget.spend()
        if _is_near(node, matcher) and (nearest := matcher.nearest(node)):
            if nearest.node.name == node.name and matcher.matches(nearest.node):
                continue  # That step of the reference is accounted for, so this one only resembles it.
            if nearest.node.name != node.name and not _on_one_trip(node, nearest.node):
                continue  # A loop's values change slowly, so some other trip has one that is much like it.
            if nearest.sigmas >= _CLEAR:
                return node, nearest.node
            unclear = unclear if unclear[0] else (node, nearest.node)
    return unclear


def operand_orders(node: Node, op: Op) -> list[list[Node]]:
    """Return each order in which a value's operands could correspond to those of `op`."""
    return [node.parents, node.parents[::-1]] if rule_of(op).commutes else [node.parents]


def _operand_pairs(ours: Node, theirs: Node) -> list[tuple[Node, Node]] | None:
    """Return the pairs of operands that differ, or None if the two operations are not of one kind."""
    if ours.op is None or ours.name != theirs.name or len(ours.parents) != len(theirs.parents):
        return None
    orders = operand_orders(theirs, ours.op)
    options = [
        [(a, b) for a, b in zip(ours.parents, order, strict=True) if sigmas(a, b) > MATCH] for order in orders
    ]
    return min(options, key=len)


def _step_back(ours: Node, theirs: Node, matcher: Matcher) -> tuple[Node, Node]:
    """Step back from two values to the earliest pair of like operations that differ."""
    steps = [(ours, theirs), *_steps_back(ours, theirs, matcher)]
    is_identical = [_has_identical_step(node, matcher) for node, _ in steps]
    if is_identical[-1] and not _picks_wrong_input(steps, matcher):
        # The reference computes these values too, so the fault lies with the operation that reads them.
        while len(steps) > 1 and is_identical[len(steps) - 1]:
            steps.pop()
    return steps[-1]


def _has_identical_step(node: Node, matcher: Matcher) -> bool:
    """Return whether the reference does the same to the same operands."""
    return any(_operand_pairs(node, match) == [] for match in matcher.matches(node))


def _picks_wrong_input(steps: list[tuple[Node, Node]], matcher: Matcher) -> bool:
    """Return whether the steps end at an argument, or part of an array, that only the wrong reader uses."""
    pairs = _operand_pairs(*steps[-1])
    if pairs is None or any(ours.op and is_inexact(ours.var.dtype) for ours, _ in pairs):
        return False
    has_identical_step = functools.partial(_has_identical_step, matcher=matcher)
    path = [node for node, _ in steps if has_identical_step(node)]
    readers = {reader for node in path for reader in matcher.readers[node]}
    # A reader that leads back to the path lies between its two ends.
    between = walk_back(path, lambda node: node.position >= path[-1].position)
    return not any(map(has_identical_step, readers.difference(between)))


def _steps_back(ours: Node, theirs: Node, matcher: Matcher) -> Iterator[tuple[Node, Node]]:
    """Yield ever earlier pairs of differing operands, while both runs do the same operations."""
    while pairs := _operand_pairs(ours, theirs):
        alike = all(a.fingerprint.family[0] == b.fingerprint.family[0] for a, b in pairs)
        if not alike or (len(pairs) > 1 and any(a.name != b.name for a, b in pairs)):
            break
        # A constant has no line of its own, and a value that is right elsewhere was only misused here.
        computed = [(a, b) for a, b in pairs if a.op and (_is_parallel(a, b) or not matcher.matches(a))]
        if not computed:
            break
        earliest = min(computed, key=lambda pair: pair[0].position)
        if len(earliest[0].op.outputs if earliest[0].op else ()) > 1 and _operand_pairs(*earliest) == []:
            break  # The wrong one of several right results was used here.
        ours, theirs = earliest
        yield earliest


def _is_parallel(ours: Node, theirs: Node) -> bool:
    """Return whether two values come from the same operation, on the same trip if both are in loops."""
    return ours.name == theirs.name and _on_one_trip(ours, theirs)


def _on_one_trip(ours: Node, theirs: Node) -> bool:
    return all(a.number == b.number for a, b in zip(ours.trips, theirs.trips, strict=False))


def expression(node: Node) -> object:
    """Return a key that is equal for the values that one piece of source makes, on any trip or layer."""
    source = node.op and node.op.source
    return source, source and source.offset, node.name, node.is_backward


def _harmless_expressions(
    candidate: Trail, wrong: list[Node], unmatched: Callable[[Node], bool]
) -> set[object]:
    """Return the expressions whose values matched nothing and yet rejoined, as in an earlier layer."""
    on_walk = set(wrong)
    rejoined = [node for node in candidate.nodes if node.op and not unmatched(node)]
    detours = walk_back(
        (p for node in rejoined for p in node.parents), lambda n: n not in on_walk and unmatched(n)
    )
    return set(map(expression, detours))


def _has_counterpart(node: Node, missing: list[Node], matcher: Matcher) -> bool:
    """Return whether the reference takes the very same arrays to another result.

    One array has many uses, so for a single operand the kind of operation must agree too. Two arrays are
    seldom combined twice.
    """
    if node.is_weight and node.parents:  # The two pick different rows of one table.
        tables = set(matcher.matches(node.parents[0]))
        return any(other.is_exact and not tables.isdisjoint(other.parents) for other in missing)
    operands = [set(matcher.matches(x)) for x in node.parents if x.var.size > 1]
    if node.is_exact or not operands:
        return False
    combines_two = len(operands) > 1 and operands[0].isdisjoint(operands[1])
    alike = (other for other in missing if combines_two or other.name == node.name)
    return any(all(not matches.isdisjoint(other.parents) for matches in operands) for other in alike)


def deepest_root(
    region: list[Node], harmless: set[object], is_plainly_wrong: Callable[[Node], bool] = lambda _: False
) -> Node:
    """Return the value that lies deepest in the program, of those whose operands are all still right."""
    inside = set(region)
    suspects: set[Node] = set()
    roots = []
    for node in region:
        tainted = not suspects.isdisjoint(node.parents)
        if tainted or expression(node) not in harmless:
            suspects.add(node)
            if not tainted:
                roots.append(node)
    roots = roots or [node for node in region if inside.isdisjoint(node.parents)]
    # A root that only a later layer reads is no cause of what went wrong before it, so a root must reach
    # nine tenths as many wrong values as any does. Each takes a pass, so only the first 256 are tried.
    reach = {root: len(descendants(root, region)) for root in roots[:256]}
    roots = [root for root in reach if reach[root] >= 0.9 * max(reach.values())]
    roots = list(filter(is_plainly_wrong, roots)) or roots
    # A cast or a reshape on the way makes a value a step or two deeper, and no more suspect.
    deepest = max(root.depth for root in roots)
    slack = 2 if deepest > 3 else 0
    found = next(root for root in roots if root.depth >= deepest - slack)
    # A wrong value may be computed twice, as a mean is by `mean` and then by `var`.
    return next(x for x in region if x is found or (x.name == found.name and _are_equal(x, found)))


def _are_equal(one: Node, other: Node) -> bool:
    return one.fingerprint.family == other.fingerprint.family and bool(
        (one.fingerprint.bins == other.fingerprint.bins).all()
    )


def unmatched_ancestors(node: Node, matcher: Matcher) -> list[Node]:
    """Return the values on the way to this one that match nothing, and so could not be checked."""
    return [x for x in walk_back([node], lambda x: not matcher.matches(x)) if x.op and not x.is_copied]


def _same_step(node: Node, missing: list[Node], matcher: Matcher) -> Node | None:
    """Return the reference's first unmatched value from the same operation on some of the same operands.

    Failing that, return one from the same expression, where the two sides share their code.
    """
    operands = {match for parent in node.parents if parent.op for match in matcher.matches(parent)}
    operands = operands or {match for parent in node.parents for match in matcher.matches(parent)}
    steps = [other for other in missing if other.name == node.name and not operands.isdisjoint(other.parents)]
    alike = (other for other in missing if expression(other) == expression(node))
    steps = steps or [other for other in alike if _on_one_trip(node, other)]
    sizes = [parent.fingerprint.family[0] for parent in node.parents]
    return max(
        steps,
        key=lambda other: (
            [p.fingerprint.family[0] for p in other.parents] == sizes,
            _is_parallel(node, other),
        ),
        default=None,
    )


def _reference_step(
    node: Node, counterpart: Node | None, missing: list[Node], matcher: Matcher
) -> Node | None:
    """Return what the reference computes in place of a wrong value."""
    if counterpart is not None and (counterpart in missing or _is_parallel(node, counterpart)):
        return counterpart
    known = {counterpart} | {
        match for parent in node.parents if parent.op for match in matcher.matches(parent)
    }
    if counterpart is not None:
        known |= set(matcher.matches(counterpart))
    reader = next((other for other in missing if not known.isdisjoint(other.parents)), None)
    if reader is None and node.is_copied:  # It picks from a weight, and the reference picks otherwise.
        tables = {match for parent in node.parents[:1] for match in matcher.matches(parent)}
        reader = next((other for other in missing if not tables.isdisjoint(other.parents)), None)
    if reader is not None and reader.name == "add_any":
        # A sum of gradients has no line of its own, but the term that the candidate lacks has.
        reader = next((term for term in reader.parents if term in missing), reader)
    return reader or (deepest_root(missing, set()) if missing else None)


def _misplaced_operand(ours: Node, theirs: Node, matcher: Matcher) -> Node | None:
    """Return an operand that has the right values in the wrong order, if nothing else differs."""
    if _operand_pairs(ours, theirs) != []:
        return None
    pairs = list(zip(ours.parents, theirs.parents, strict=True))
    # Axes in another order, as with channels last, are a convention of the whole program and no slip.
    pairs = [
        (a, b) for a, b in pairs if a.var.shape == b.var.shape or sorted(a.var.shape) != sorted(b.var.shape)
    ]
    moved = [
        a
        for a, b in pairs
        if a.op and sigmas(a, b) <= MATCH and not a.fingerprint.has_same_order(b.fingerprint)
    ]
    return max(moved, key=lambda node: node.depth, default=None)


def _first_misplaced_value(node: Node, matcher: Matcher) -> Node:
    misplaced = walk_back([node], lambda n: bool(matcher.matches(n)) and not matcher.in_place(n))
    return deepest_root(misplaced, set()) if misplaced else node


def _from_matched_output(ours: Node, theirs: Node, missing: list[Node], matcher: Matcher) -> FirstDifference:
    """Locate the fault when the output matches some value of the reference: a permuted or earlier one."""
    if sigmas(ours, theirs) <= MATCH and not ours.fingerprint.has_same_order(theirs.fingerprint):
        return FirstDifference(_first_misplaced_value(ours, matcher), theirs, None, [], permuted=True)
    if not _has_identical_step(ours, matcher):
        # Its last operations changed nothing, as with a factor of one, where the reference's did.
        ours, theirs = _step_back(ours, theirs, matcher)
    return FirstDifference(ours, _reference_step(ours, None, missing, matcher) or theirs, theirs, [ours])


class Blame(NamedTuple):
    """The candidate's place and the reference's, with what happens there; or no places, and why not."""

    summary: str
    places: tuple[Node, ...]


def find_misplaced_stop(
    difference: FirstDifference, candidate: Trail, reference: Trail, matcher: Matcher
) -> Blame | None:
    """Blame a `stop_gradient` that only one side has, if it explains a difference in the backward pass.

    A stop changes no value where it stands, so the search passes it by.
    """
    node = difference.candidate
    if node.op is None or difference.permuted:
        return None
    # What an extra term needs is worked out in the forward pass, where it resembles nothing.
    if not (node.op.is_backward or ("jvp(" in node.op.scope and difference.counterpart is None)):
        return None
    # Where all that went into the first wrong value is right, a whole term is missing or extra.
    if not all(matcher.matches(parent) for parent in node.parents):
        return None
    if extra := _lone_stops(candidate, matcher):
        summary = "They part where the candidate stops a gradient that the reference lets through"
        return Blame(summary, (extra[-1], difference.reference))
    if lacking := _lone_stops(reference, matcher):
        summary = "They part where the candidate lets through a gradient that the reference stops"
        return Blame(summary, (node, lacking[-1]))
    return None


def _lone_stops(trail: Trail, matcher: Matcher) -> list[Node]:
    """Return the stops of values that the other side has too, and never stops."""
    names = {stop: {match.name for match in matcher.matches(stop)} for stop in trail.stops}
    return [stop for stop, its in names.items() if its and "stop_gradient" not in its]
