"""From a candidate that differs to its `Divergence`: edits that mend it, or else suspects."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path as File
from typing import NamedTuple

from ..comparison.host import rms
from ..comparison.tolerances import Options
from ..comparison.trees import Path
from ..programs.program import Op, Program
from ..reports.divergence import Divergence
from ..verdict.standard import Standard
from .budget import Budget
from .changes import Edit, Namer
from .evidence import Evidence, Examiner
from .experiments import outputs_of
from .expressions import Expressions
from .fixes import Fix, distinct, fix_of, value_name
from .goal import Goal
from .matches import sigmas
from .nodes import Node, descendants
from .observations import agreeing_inputs, observe
from .places import MOST_SUSPECTS, first_few_lines, place_of
from .repair import Round
from .suspects import Clues, rank_suspects
from .trail import Trail
from .trials import Trial
from .weights import WeightFact, weight_fact

# A loader's one slip may touch every matrix of a layer, and each takes an edit.
_MOST_EDITS = 8
# The first edit that is kept adds this share of the allowance for the search for the next, and so on.
_SHARE_FOR_NEXT = 0.7

# Many a wrong edit halves a large error, so only one that divides it by this much is mentioned.
_WORTH_A_HINT = 4

_AGREES_STEP_BY_STEP = (
    "the candidate agrees when its traced operations are run one at a time; try it without jit"
)
_AGREES_WITH_COTANGENT_OF_ONE = (
    "the candidate agrees when it is run one operation at a time and a scalar's cotangent is 1, as in this "
    "pin's trail; look for a backward rule that ignores its cotangent"
)
_GETS_ROUND = "the outputs agree, but values on the way that agreed no longer do"
_MAY_MAKE_UP = "the outputs agree, but that may only make up for a slip at another line"
_ONLY_OUTPUTS = "the reference shows only its outputs, so no value on the way could be compared"
_THINNED = (
    "this deep in the reference the pin keeps only some values, so the fault may lie a few lines earlier; "
    "a larger trail_kilobytes in [tool.parity] keeps more"
)


@dataclasses.dataclass(frozen=True)
class Failure:
    """What a diagnosis starts from.

    The `reference` is a program, a pin's trail or unknown. If `is_widened`, the programs run with their
    narrow floats held in float32, and the `standard` holds the reference's wide results. `argument_names` are
    what the user calls the arguments. `subject` is what agrees if the standard is met.
    """

    candidate: Program
    reference: Program | Trail | None
    failing: Sequence[Path]
    standard: Standard
    options: Options = dataclasses.field(default_factory=Options)
    is_widened: bool = False
    argument_names: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    subject: str = "the two"


class _Step(NamedTuple):
    """An edit that was kept. Its first fix is its own, and the others work as well."""

    edit: Edit
    fixes: list[Fix]
    is_setting: bool

    @property
    def fix(self) -> Fix:
        return self.fixes[0]


class _Lead(NamedTuple):
    """An edit that was not kept, and what it did if that is worth telling."""

    fix: Fix
    effect: str | None
    has_agreed: bool = False


class _Progress(NamedTuple):
    """The evidence on the candidate after some steps."""

    evidence: Evidence
    steps: list[_Step]


def unknown(reason: str) -> Divergence:
    """Say that the programs differ, and why no line can be named."""
    return Divergence(f"No line can be named: {reason}")


def diverge(failure: Failure, budget: Budget) -> Divergence:
    """Find where the failing outputs go wrong. Raises `OverBudget`."""
    program, reference = failure.candidate, failure.reference
    budget.allow_for(program, *([reference] if isinstance(reference, Program) else []))
    examiner, allowance = Examiner(reference, failure.is_widened, budget), budget.allowance
    trail = examiner.trail_of(program)
    outputs = trail.values or outputs_of(program, examiner.arithmetic, budget, set())
    goal = Goal(failure.standard, failure.options, failure.failing, outputs)
    if goal.is_met(outputs):
        is_backward = all(path[0] == "grad" for path in failure.failing)
        is_old_trail = isinstance(reference, Trail) and reference.cotangent_for_one == 1
        return unknown(
            _AGREES_WITH_COTANGENT_OF_ONE if is_backward and is_old_trail else _AGREES_STEP_BY_STEP
        )
    first = evidence = examiner.examine(program, trail, goal, goal.residual(outputs))
    budget.allowance += budget.work / 2
    steps: list[_Step] = []
    # An edit that gains none of the reference's values may be a false step, so suspects come from before it.
    sure, leads, likeness = _Progress(evidence, []), list[_Lead](), dict[Op, float]()
    while len(steps) < _MOST_EDITS:
        search = Round(evidence, examiner, functools.partial(_namer, failure, evidence))
        trials = search.best_trials()
        describe = functools.partial(fix_of, evidence=evidence, expressions=search.expressions)
        if evidence is sure.evidence:
            leads, likeness = (
                [_Lead(describe(x), _effect(x.gain)) for x in search.tester.leads],
                search.tester.likeness,
            )
        fixes = distinct([*map(describe, trials)])
        if trials and trials[0].agrees and (doubt := _doubt(trials[0], fixes, search)):
            leads[:0] = [_Lead(fix, doubt, has_agreed=True) for fix in fixes]
            break
        if not trials or (residual := trials[0].outcome.residual) is None:
            break
        steps.append(_Step(trials[0].edit, fixes, trials[0].change.is_setting))
        if trials[0].agrees:
            return _confirmed(failure, first, _needed(steps, first))
        budget.allowance = max(budget.allowance, budget.work) + _SHARE_FOR_NEXT ** len(steps) * allowance
        is_sure = evidence is sure.evidence and search.is_proven(trials[0])
        program = trials[0].edit.apply(evidence.program)
        evidence = examiner.examine(program, examiner.trail_of(program), goal, residual)
        if is_sure:
            sure, leads, likeness = _Progress(evidence, [*steps]), [], {}
    return _suspected(failure, examiner, first, sure, leads, likeness)


def _doubt(trial: Trial, fixes: Sequence[Fix], search: Round) -> str | None:
    """Say why an edit under which the outputs agree does not show its line to be at fault."""
    if trial.outcome.lost:
        return _GETS_ROUND
    return _MAY_MAKE_UP if len(fixes) > MOST_SUSPECTS or search.leaves_doubt(trial) else None


def _effect(gain: float) -> str | None:
    return f"the error is {min(gain, 1e9):.2g} times smaller" if gain > _WORTH_A_HINT else None


def _namer(failure: Failure, evidence: Evidence, expressions: Expressions) -> Namer:
    return functools.partial(value_name, failure.argument_names, evidence.program, expressions)


def _needed(steps: list[_Step], first: Evidence) -> list[_Step]:
    """Leave out each earlier edit without which the two agree all the same."""
    for step in steps[:-1]:
        others, program = [x for x in steps if x is not step], first.program
        for other in others:
            program = other.edit.apply(program)
        outputs = first.laboratory.run(program).outputs
        steps = others if outputs and first.laboratory.goal.is_met(outputs) else steps
    return steps


def _confirmed(failure: Failure, evidence: Evidence, steps: Sequence[_Step]) -> Divergence:
    fix = f"with {_listed([*dict.fromkeys(step.fix.words for step in steps)])}, {failure.subject} agree"
    rivals = steps[-1].fixes[1:]
    firsts = [x.places[0] for x in (*(step.fix for step in steps), *rivals)]
    # One slip that several edits undo is on a line that they all come through.
    lines = [{(x.file, x.line) for x in step.fix.places[:2]} for step in steps[1:]]
    firsts[:0] = [
        x for x in steps[0].fix.places[:2] if lines and all((x.file, x.line) in each for each in lines)
    ]
    # Where there is room, add the lines that each edit's value comes through.
    likely = (*(step.fix for step in steps), *rivals[:1]) if len(steps) < 3 else ()
    others = itertools.zip_longest(*(x.places[1 : 3 if steps[1:] else None] for x in likely))
    places = first_few_lines([*firsts, *filter(None, itertools.chain(*others))], len(steps))
    return dataclasses.replace(
        _with_parting(Divergence(f"Confirmed: {fix}", places[0]), evidence),
        confirmed=True,
        fix=fix,
        other_suspects=tuple(places[1:]),
        hints=(
            *(x.sentence for x in (*observe(evidence), _weight_fact(evidence)) if x),
            *(f"they also agree with {x.words}" for x in rivals[:2]),
        ),
        weight=next((step.fix.weight for step in steps if step.fix.weight), None),
    )


def _suspected(
    failure: Failure,
    examiner: Examiner,
    first: Evidence,
    sure: _Progress,
    leads: Sequence[_Lead],
    likeness: Mapping[Op, float],
) -> Divergence:
    """Give the lines of edits that did some good, and then the suspects for what is left."""
    last, steps = sure
    observations, expressions = list(observe(last)), Expressions(last.program)
    weight = next((step.fix.weight for step in steps if step.fix.weight), None)
    hints = [f"with {_listed([x.fix.words for x in steps])}, {_progress(first, last)}"] if steps else []
    pointed = [suspect for observation in observations for suspect in observation.suspects]
    if fact := _weight_fact(last):
        hints.append(fact.sentence)
        weight, pointed = weight or fact.name, [*filter(None, [fact.node]), *pointed]
    examiner.budget.allowance = examiner.budget.work + examiner.budget.allowance / 8
    agreeing = list(itertools.islice(agreeing_inputs(last, examiner, _namer(failure, last, expressions)), 2))
    hints += [observation.sentence for observation in (*observations, *agreeing)]
    hints += [f"with {x.fix.words}, {x.effect}" for x in leads[:1] if x.effect]
    # A setting may be wrong where it is written, or where it is used.
    has_two = len(steps) == 1 and steps[0].is_setting
    firsts = [place for step in steps for place in step.fix.places[: 1 + has_two]]
    hints += [] if last.frontier else [_ONLY_OUTPUTS]
    # If one argument alone hides the fault, the line that reads it is a lead too.
    readers = agreeing[0].suspects if len(agreeing) == 1 else ()
    led = [place_of(x, last.laboratory.trail.iterations) for x in readers if isinstance(x, Node)]
    has_agreed = any(x.has_agreed for x in leads)
    led = [*(() if has_agreed else led), *(x.fix.places[0] for x in leads)]
    places = rank_suspects(
        Clues(firsts, led, has_agreed, pointed, likeness, fact.name if fact and fact.is_unread else None),
        last,
        expressions,
    )
    end = last.frontier.reference.complete_until if last.frontier else None
    if end is not None and any(node.position >= end for node in last.their_stretch[:1]):
        hints.append(_THINNED)
    if not places:
        return dataclasses.replace(unknown("no fix was found"), hints=tuple(hints))
    result = Divergence("No fix was found", places[0], hints=tuple(hints), weight=weight)
    return _with_parting(dataclasses.replace(result, other_suspects=tuple(places[1:])), last)


def _weight_fact(evidence: Evidence) -> WeightFact | None:
    frontier = evidence.frontier
    return weight_fact(evidence.stretch, evidence.their_stretch, frontier) if frontier else None


def _progress(first: Evidence, last: Evidence) -> str:
    before, after = rms(first.residual), rms(last.residual)
    if 0 < after < before / 1.5:
        return f"the error is {before / after:.2g} times smaller"
    return "more of their values agree, but the outputs still differ"


def _with_parting(divergence: Divergence, evidence: Evidence) -> Divergence:
    """Add the last values in which the two runs agree, the first in which they do not, and the growth."""
    if (frontier := evidence.frontier) is None:
        return divergence
    trips = frontier.candidate.iterations | frontier.reference.iterations
    ours, theirs = (
        next((x for x in nodes if x.op), None) for nodes in (evidence.stretch, evidence.their_stretch)
    )
    agreed = next(
        iter(frontier.last_agreed(evidence.stretch if evidence.parting else evidence.stretch[:1])), None
    )
    return dataclasses.replace(
        divergence,
        reference=place_of(theirs, trips) if theirs else None,
        last_agreement=place_of(agreed, trips) if agreed else None,
        first_difference=place_of(ours, trips) if ours else None,
        growth=_growth(ours, evidence) if ours else (),
    )


def _growth(first: Node, evidence: Evidence) -> tuple[tuple[str, float], ...]:
    """List the error over the noise at the end of each loop trip, or else of each line, and at the output."""
    assert evidence.frontier is not None
    frontier, ends = evidence.frontier, dict[str, Node]()
    trips, later = frontier.candidate.iterations, descendants(first, frontier.wrong)
    is_looped = sum(node in trips for node in later) > len(later) / 2
    for node in later:
        source = node.op and node.op.source
        if is_looped and node in trips:
            ends[f"{'backward ' if node.is_backward else ''}iteration {trips[node].number}"] = node
        elif source and not is_looped:
            ends[f"{File(source.file).name}:{source.line}"] = node
    # Each point takes a search, and a report draws no more than some 64 of them.
    nearest = (
        (label, frontier.matcher.nearest(node)) for label, node in list(ends.items())[:: len(ends) // 64 + 1]
    )
    points = [(label, near.sigmas) for label, near in nearest if near]
    path = evidence.laboratory.goal.failing[0]
    if frontier.candidate.outputs and frontier.reference.outputs:
        at_output = sigmas(frontier.candidate.outputs[path], frontier.reference.outputs[path])
        points.append((evidence.program.names[path], at_output))
    return tuple(point for point in points if math.isfinite(point[1]))


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
