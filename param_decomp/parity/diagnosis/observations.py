"""Facts about a failure that no edit is needed for, each with the values whose lines it points to."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf
from ..programs.program import Program, Var
from ..reports.text import count_of
from .evidence import Evidence, Examiner
from .frontier import Frontier
from .iterations import Iteration
from .matches import is_multiple
from .nodes import Node, site_of, walk_back

# An argument is set to zero or one only if the program has no more than this many.
_MOST_ARGUMENTS = 16
# The two agree trivially if the outputs correlate less than this with the usual ones.
_LEAST_LIKENESS = 0.4
_FILLS = {False: ("zero", "all ones"), True: ("all false", "all true")}


class Observation(NamedTuple):
    sentence: str
    suspects: Sequence[Node | Iteration] = ()
    # Whether it is a difference in structure, which an edit of one expression could only imitate.
    is_structural: bool = False


def observe(evidence: Evidence) -> Iterator[Observation]:
    """Yield what the two trails show."""
    if frontier := evidence.frontier:
        for look in (_trip_counts, _lone_stop, _common_factor, _other_keys, _other_mask, _other_integers):
            if observation := look(evidence, frontier):
                yield observation


def _trip_counts(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """One side's loop has ended where the two last agree, and the other's goes on."""
    trails = frontier.candidate, frontier.reference
    if not all(trail.outputs for trail in trails):
        return None
    ours, theirs = (trail.iterations for trail in trails)
    last = next((x for x in reversed(trails[0].nodes) if x in ours and frontier.is_settled(x)), None)
    for other in (theirs[x] for x in frontier.matcher.matches(last) if x in theirs) if last else ():
        own = ours[last]  # type: ignore[index]
        if own.total != other.total and own.number == other.number == min(own.total, other.total) - 1:
            sentence = (
                f"the candidate's loop makes {own.total} trips and the reference's {other.total}, and they "
                f"agree in iteration {own.number}, the last that both make"
            )
            return Observation(sentence, [own._replace(number=own.number + 1)], is_structural=True)
    return None


def _lone_stop(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """Only one side stops the gradient of a value that both compute. A stop changes no value where it is."""
    # Where the forward passes agree, only backward values and their residuals lead to the failure.
    if not any(node.is_backward for node in (*evidence.stretch[:4], *evidence.their_stretch[:4])):
        return None
    for side, trail in (("candidate", frontier.candidate), ("reference", frontier.reference)):
        # A function such as `jnp.linalg.solve` stops gradients on the way to its own rule.
        busy = {site_of(x)[:2] for x in trail.nodes if x.is_computed and not x.is_backward}
        for stop in (
            x for x in reversed(trail.stops) if site_of(x)[:2] not in busy or (x.op and x.op.origin)
        ):
            matches = frontier.matcher.matches(stop)
            if matches and stop.op and stop.op.source and all(x.name != "stop_gradient" for x in matches):
                sentence = f"only the {side} stops the gradient of a value that both have, at "
                sentence += stop.op.source.position
                readers = [x for x in frontier.candidate.nodes if not set(matches).isdisjoint(x.parents)]
                return Observation(
                    sentence, [stop] if side == "candidate" else [matches[0], *readers[::-1][:2]], True
                )
    return None


def _common_factor(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """Every failing output is the reference's times one number, which may be missing at the very end."""
    if not (frontier.candidate.outputs and frontier.reference.outputs):
        return None
    pairs = [
        (frontier.candidate.outputs[x], frontier.reference.outputs[x])
        for x in evidence.laboratory.goal.failing
    ]
    if not all(is_multiple(ours.fingerprint, theirs.fingerprint) for ours, theirs in pairs):
        return None
    factors = [ours.fingerprint.norm / theirs.fingerprint.norm for ours, theirs in pairs]
    if not np.allclose(factors, factors[0], rtol=1e-3) or math.isclose(factors[0], 1, rel_tol=1e-3):
        return None
    return Observation(f"what differs is {factors[0]:.4g} times the reference's", [pairs[0][0]])


def _other_keys(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """The two draw their random numbers from other keys, each draw being of one size."""
    trails = frontier.candidate, frontier.reference
    draws = [[x for x in trail.nodes if x.name == "random_bits" and x.parents] for trail in trails]
    ours, theirs = ([x.parents[0].fingerprint.bins.tobytes() for x in side] for side in draws)
    sizes = {x.parents[0].var.size for side in draws for x in side}
    if not (ours and theirs and all(x.outputs for x in trails)) or len(sizes) > 1 or set(ours) == set(theirs):
        return None
    odd = draws[0][next((i for i, key in enumerate(ours) if key in ours[:i] or key not in theirs), -1)]
    sentence = "the layers' random keys differ" if odd in trails[0].iterations else "the random keys differ"
    if len(set(ours)) != len(set(theirs)):
        keys = count_of(len(set(ours)), "key")
        sentence += f": the candidate draws from {keys}, and the reference from {len(set(theirs))}"
    makers = [x for x in walk_back(odd.parents, lambda _: True)[::-1] if x.op and not x.op.bodies]
    return Observation(sentence, [*(x for x in makers if not frontier.matcher.agrees(x)), odd, *makers])


def _other_mask(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """The first scores that a mask hides are hidden in other places."""
    ours, theirs = (_first_masked(nodes, frontier) for nodes in (frontier.wrong, frontier.missing))
    if not (ours and theirs) or (ours.var.size, ours.var.shape[-2:]) != (
        theirs.var.size,
        theirs.var.shape[-2:],
    ):
        return None
    hidden = [
        np.isneginf(np.asarray(x.elements, np.float32)).reshape(-1, *x.var.shape[-2:]) for x in (ours, theirs)
    ]
    # A row that is all hidden is padding, and what stands in it is never used.
    differs = (hidden[0] != hidden[1]) & ~hidden[1].all(-1, keepdims=True)
    if not differs.any() or not frontier.is_wrong(ours):
        return None
    _, query, key = at = tuple(map(int, np.argwhere(differs)[0]))
    side = "candidate" if hidden[0][at] else "reference"
    finding = f"the masks first differ at query {query}, key {key}, which only the {side} hides"
    stretch = frontier.stretch(ours)
    makers = sorted((x for x in stretch if x not in frontier.data), key=lambda x: not frontier.is_wrong(x))
    is_first_fault = not any(
        frontier.is_onset(x) and x in frontier.data and not _fills_in(x) for x in stretch
    )
    return Observation(finding, [*makers, ours] if is_first_fault else [])


def _first_masked(nodes: Sequence[Node], frontier: Frontier) -> Node | None:
    """Return the first data in which a mask hides something, once all its masks are applied."""
    found = None
    for node in (x for x in nodes if x in frontier.data and x.elements is not None and _fills_in(x)):
        if found is None or (
            found in node.parents and _fills_in(node) >= _fills_in(found) and node.name != "sub"
        ):
            found = node
    return found


def _fills_in(node: Node) -> int:
    family = node.fingerprint.family
    return family[3] if len(family) > 1 and len(node.var.shape) > 1 else 0


def _other_integers(evidence: Evidence, frontier: Frontier) -> Observation | None:
    """The first wrong value is a mask or holds indices."""
    if (
        not evidence.parting
        or evidence.parting.ours.name.startswith("random_")
        or _other_mask(evidence, frontier)
    ):
        return None
    ours, theirs = (x.value for x in evidence.parting)
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)) or is_inexact(ours.dtype):
        return None
    if (
        ours.squeeze().shape != theirs.squeeze().shape
        or not (differs := ours != theirs.reshape(ours.shape)).any()
    ):
        return None
    at = tuple(map(int, np.argwhere(differs)[0]))
    values = ours[at].item(), theirs.reshape(ours.shape)[at].item()
    kind = "masks" if ours.dtype == bool else "integers"
    return Observation(f"the {kind} first differ at {list(at)}: {values[0]} here and {values[1]} there")


def agreeing_inputs(
    evidence: Evidence, examiner: Examiner, name: Callable[[Var], str]
) -> Iterator[Observation]:
    """Yield the arguments that make the two agree when they are all zeros, or all ones."""
    candidate, reference, goal = evidence.program, examiner.reference, evidence.laboratory.goal
    if not isinstance(reference, Program) or candidate.arguments > _MOST_ARGUMENTS:
        return
    for path, var in zip(candidate.argument_paths, candidate.block.inputs, strict=False):
        for fill in (0, 1) if path in reference.argument_paths and isinstance(var.dtype, np.dtype) else ():
            if not examiner.budget.has_room():
                return
            filled = {path: np.full(var.shape, fill, var.dtype)}
            ours, wanted = (examiner.outputs_on(x, filled) for x in (candidate, reference))
            if goal.with_expected(wanted).is_met(ours) and all(
                _is_telling(wanted[p], goal.standard.expected[p]) for p in goal.failing
            ):
                yield Observation(
                    f"they agree when {name(var)} is {_FILLS[var.dtype == bool][fill]}",
                    _readers_of(var, evidence),
                )
                break


def _readers_of(argument: Var, evidence: Evidence) -> list[Node]:
    """Return the values on the way to the failure that are the first to compute with an argument."""
    copies, readers = set[Node](), []
    for node in evidence.laboratory.trail.nodes:
        if node.var is argument or (node.is_copied and not copies.isdisjoint(node.parents)):
            copies.add(node)
        elif not copies.isdisjoint(node.parents) and evidence.frontier and node in evidence.frontier.wrong:
            readers.append(node)
    return readers[:1]


def _is_telling(value: Any, usual: Leaf) -> bool:
    """Return whether an output is finite and much like the usual one, so that to agree is not trivial."""
    now, before = (flat_float64(np.asarray(to_host(x))) for x in (value, usual.value))
    if now.size == 1:
        return bool(_LEAST_LIKENESS < abs(now[0] / before[0]) < 1 / _LEAST_LIKENESS) if before[0] else False
    with np.errstate(all="ignore"):
        return bool(abs(np.corrcoef(now, before)[0, 1]) > _LEAST_LIKENESS)
