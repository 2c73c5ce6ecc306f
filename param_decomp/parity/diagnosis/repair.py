"""The search for edits under which a candidate agrees with its reference.

Each round tries the slips near the first wrong value, and then those anywhere. If the best edit only takes
the agreement further, it is kept, and the next round looks for the next slip.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.host import rms
from ..comparison.tolerances import is_inexact
from ..engine.interpreter import engine_settings
from .changes import Change, Dial, Edit, Rank, edit_of
from .constants import constant_dials, fit, likely_values, missing_bounds, missing_dials, scalars_of
from .evidence import Evidence, Examiner
from .experiments import Outcome, Stop
from .expressions import Expression, Expressions
from .nodes import Node, descendants
from .observations import observe
from .slips import Namer, slips_in
from .weights import weight_slips

# This many expressions are tried first, with runs that stop soon after the first wrong value.
_NEAR_EXPRESSIONS = 36
# All kinds of change are tried in this many of them before any in the others.
_BATCH = 6
# Such a run goes this many values past that one, or changes this many if that one is not known.
_MARGIN, _PATIENCE = 24, 40
# A program of so few values is always run to its end.
_FEW_VALUES = 600
_MOST_LEADS = 12
# This many of the reference's constants are tried for each of the candidate's.
_THEIR_CONSTANTS = 6
# Among a thousand wrong edits, one may get three digits right by chance.
_DIGITS_OF_PROOF = 3.0
# An edit that gains this many of the reference's values has not done so by chance.
_VALUES_OF_PROOF = 3
# By the outputs alone, an edit counts if it divides the error by the first factor, and is sure by the second.
_SOME_GAIN, _CLEAR_GAIN = 1.3, 8.0
# Where a first wrong value is known, a fault elsewhere is unlikely, and gets this share of the allowance.
_SHARE_ELSEWHERE = 0.5


class Trial(NamedTuple):
    """A change, made in all the expressions that share `depth` frames with its own, and what came of it."""

    change: Change
    depth: int
    scope: Sequence[Expression]
    edit: Edit
    outcome: Outcome
    agrees: bool

    @property
    def supposes_much(self) -> bool:
        return self.change.rank >= Rank.INSERTION


class Round:
    """One search for the next edit of a program."""

    def __init__(self, evidence: Evidence, examiner: Examiner, name: Callable[[Expressions], Namer]) -> None:
        self._examiner = examiner
        # The edits that made the error smallest, though it may be by chance.
        self.leads: list[Trial] = []
        self._evidence, self._laboratory = evidence, evidence.laboratory
        self.expressions = Expressions(evidence.program)
        self._name, self._scalars = name(self.expressions), scalars_of(evidence.program)
        self._budget, self._start = self._laboratory.budget, evidence.residual
        frontier, parting = evidence.frontier, evidence.parting
        theirs = evidence.their_stretch
        self._their_ops = [x.op for x in theirs if x.op and x.op.primitive]
        self._their_constants = (
            _constants_near(theirs, frontier.reference.nodes, self._scalars.values()) if frontier else []
        )
        bounding = (x for x in theirs if x.name in ("max", "min", "clamp"))
        self._their_bounds = _constants_in(x for node in bounding for x in node.parents)[:2]
        self._beyond = set(descendants(parting.theirs, frontier.missing)) if frontier and parting else None

    def best_trials(self) -> list[Trial]:
        """Return the edits that make the two agree, likeliest first, or else the one that helps most."""
        pointed = [x for each in observe(self._evidence) for x in each.suspects if isinstance(x, Node)]
        near = self._expressions_of([*pointed[: 2 * _BATCH], *self._evidence.near_values])[:_NEAR_EXPRESSIONS]
        batches = near[:_BATCH], near[_BATCH : 3 * _BATCH], near[3 * _BATCH :]
        found: list[Trial] = []
        for number, (batch, stages) in enumerate([(near, _STAGES[:1]), *((x, _STAGES[1:]) for x in batches)]):
            found += self._near(batch, stages)
            # An edit that agrees may have rivals at the likeliest lines, and they are cheap to try.
            if any(map(self._is_clear, found)) and (number or not any(x.agrees for x in found)):
                break
        is_open = not any(map(self._is_clear, found))
        if is_open and self._evidence.parting:
            self._budget.allowance = max(self._budget.work, _SHARE_ELSEWHERE * self._budget.allowance)
        for trials in self._anywhere(near) if is_open else ():
            # Where the reference's values are known, an edit that is right gains some of them.
            found += [
                x for x in trials if not self._evidence.frontier or self._is_clear(x) or x.outcome.gained
            ]
            if any(map(self._is_clear, found)):
                break
        return self._best_of(found) if found else []

    def _near(self, near: Sequence[Expression], stages: Sequence[Sequence[Rank]]) -> list[Trial]:
        """Try each change from one place on, and in all like it if the candidate then agrees for longer."""
        parting, nodes = self._evidence.parting, self._laboratory.trail.nodes
        stop = Stop(patience=_PATIENCE if len(nodes) > _FEW_VALUES else math.inf)
        if parting:
            last = max(x.position for x in (parting.ours, *self._evidence.stretch[:1]))
            later = (x for x in nodes[last:] if x.is_computed)
            stop = Stop(
                next(itertools.islice(later, _MARGIN, None), None), enough=frozenset(self._beyond or ())
            )
        found = []
        for change, x in (each for ranks in stages for each in self._changes(near, ranks, self._fit_nearby)):
            edit, outcome = self._run(change, self._onward(change, x), stop)
            self._note_lead(Trial(change, len(x.place), [x], edit, outcome, False))
            if self._has_gained(outcome):
                trials = (self._trial(change, *scope) for scope in self._scopes(change, x))
                found.append(
                    min(trials, key=lambda x: (not x.agrees, x.outcome.lost - len(x.outcome.gained)))
                )
        return [trial for trial in found if trial.agrees or self._has_gained(trial.outcome)]

    def _onward(self, change: Change, expression: Expression) -> list[Expression]:
        """Return an expression, and its later repeats in a Python loop."""
        return [expression] if change.is_of_weights else self.expressions.repeats(expression)

    def _note_lead(self, trial: Trial) -> None:
        # To leave out a whole call makes any error in it smaller.
        if trial.outcome.misfit < rms(self._start) / _SOME_GAIN and not trial.scope[0].inner_frames:
            self.leads = sorted([*self.leads, trial], key=lambda x: x.outcome.misfit)[:_MOST_LEADS]

    def _anywhere(self, near: Sequence[Expression]) -> Iterator[list[Trial]]:
        """Try each change in all the places like it, and judge it by the outputs alone."""
        ordered = dict.fromkeys(
            [*near, *self._expressions_of(self._evidence.all_values), *self._unrecorded()]
        )
        distinct = list({(x.place, x.form): x for x in reversed(ordered)}.values())[::-1]
        tried: set[object] = set()
        for ranks in _STAGES:
            trials = []
            for change, expression in self._changes(distinct, ranks, self._fit_to_outputs):
                for depth, scope in self._scopes(change, expression)[:2]:
                    key = change.words or change, change.op.name, *scope
                    if key not in tried and self._budget.has_room():
                        tried.add(key)
                        trials.append(self._trial(change, depth, scope))
                        if not trials[-1].outcome.has_effect:
                            break
            yield [x for x in trials if x.agrees or x.outcome.misfit < rms(self._start) / _SOME_GAIN]

    def _changes(
        self, expressions: Sequence[Expression], ranks: Sequence[Rank], fit_dial: Callable[..., Change | None]
    ) -> Iterator[tuple[Change, Expression]]:
        """Yield the changes of some ranks while the budget lasts. Constants are the commonest slip."""
        is_first = Rank.OPERATION in ranks
        for x in (
            (x for x in expressions if not x.inner_frames) if is_first or Rank.INSERTION in ranks else ()
        ):
            for dial in constant_dials(x, self._scalars) if is_first else missing_dials(x, self._name):
                if not self._budget.has_room():
                    return
                if fitted := fit_dial(dial, x):
                    yield fitted, x
                theirs = self._their_constants if is_first or not is_inexact(dial.dtype) else []
                for value in likely_values(dial, theirs):
                    yield dial.set_to(value), x
        for x in expressions:
            for change in itertools.chain(
                slips_in(x, self.expressions, self._name, self._their_ops),
                self._weight_slips(x, ranks),
                missing_bounds(x, self._their_bounds if not x.inner_frames else ()),
            ):
                if not self._budget.has_room():
                    return
                if change.rank in ranks:
                    yield change, x

    def _weight_slips(self, expression: Expression, ranks: Sequence[Rank]) -> Iterator[Change]:
        if Rank.INSERTION not in ranks and not expression.inner_frames:
            readers = (x for x in self._evidence.all_values if x.op in expression.ops and not x.is_copied)
            for reader in {x.op: x for x in reversed(list(readers))}.values():
                yield from weight_slips(reader, self._evidence.program, self._laboratory.trail, self._name)

    def _fit_nearby(self, dial: Dial, expression: Expression) -> Change | None:
        if (parting := self._evidence.parting) is None:
            return (
                self._fit_to_outputs(dial, expression)
                if len(self._laboratory.trail.nodes) <= _FEW_VALUES
                else None
            )
        wanted, stop = parting.theirs.fingerprint, Stop(parting.ours, is_watching=True)
        sigma = np.maximum(wanted.sigma, wanted.sigma.max() / 64)
        if parting.ours.fingerprint.family != wanted.family or not sigma.any():
            return None

        def residual(value: float) -> np.ndarray | None:
            seen = self._run(dial.set_to(value), self.expressions.repeats(expression), stop)[1].watched
            return (seen.bins - wanted.bins) / sigma if seen and seen.family == wanted.family else None

        return self._fitted(dial, residual, (parting.ours.fingerprint.bins - wanted.bins) / sigma)

    def _fit_to_outputs(self, dial: Dial, expression: Expression) -> Change | None:
        def residual(scope: list[Expression], value: float) -> np.ndarray | None:
            return self._run(dial.set_to(value), scope)[1].residual

        scopes = self._scopes(dial.set_to(dial.value), expression)[:3]
        fits = (self._fitted(dial, functools.partial(residual, scope), self._start) for _, scope in scopes)
        return next(filter(None, fits), None)

    def _fitted(
        self, dial: Dial, residual: Callable[[float], np.ndarray | None], start: np.ndarray
    ) -> Change | None:
        if (found := fit(dial, residual, start, self._their_constants)) is None:
            return None
        change = dial.set_to(found[0])
        rank = max(change.rank, Rank.FITTED_CONSTANT) if found[1] else change.rank
        return dataclasses.replace(change, rank=rank, fitted_digits=found[1])

    def _scopes(self, change: Change, expression: Expression) -> list[tuple[int, list[Expression]]]:
        """List the distinct sets of expressions in which a change could be made, widest first."""
        if change.is_of_weights:
            return [(1, [expression])]
        found: dict[tuple[Expression, ...], int] = {}
        for depth, scope in self.expressions.scopes(expression, change.needs_form):
            touched = scope if change.needs_form else [x for x in scope if change.make(x).ops]
            found.setdefault(tuple(touched), depth)
        return [(depth, list(scope)) for scope, depth in found.items()]

    def _run(
        self, change: Change, scope: Sequence[Expression], stop: Stop | None = None
    ) -> tuple[Edit, Outcome]:
        program = self._evidence.program
        try:
            with engine_settings(program.x64):
                edit = edit_of(change, scope)
        except Exception:  # JAX refuses the change, or another layer has no such operand.
            return Edit(), Outcome(has_effect=False)
        return edit, self._laboratory.run(edit.apply(program), stop)

    def _trial(self, change: Change, depth: int, scope: Sequence[Expression]) -> Trial:
        edit, outcome = self._run(change, scope)
        goal = self._laboratory.goal
        is_proof = (
            goal.wrong_digits - change.fitted_digits >= _DIGITS_OF_PROOF
            or len(outcome.gained) >= _VALUES_OF_PROOF
        )
        is_nearer = outcome.outputs is not None and outcome.misfit < rms(self._start) / _SOME_GAIN
        agrees = is_proof and is_nearer and goal.is_met(outcome.outputs or {})
        if agrees and not self._holds_elsewhere(edit):
            return Trial(change, depth, scope, edit, Outcome(), False)
        self._note_lead(trial := Trial(change, depth, scope, edit, outcome, agrees))
        return trial

    def _holds_elsewhere(self, edit: Edit) -> bool:
        program = self._evidence.program
        return self._examiner.holds_for_other_inputs(program, edit.apply(program))

    def _has_gained(self, outcome: Outcome) -> bool:
        if self._beyond is None:
            return len(outcome.gained) >= _VALUES_OF_PROOF or outcome.misfit < rms(self._start) / _CLEAR_GAIN
        return not self._beyond.isdisjoint(outcome.gained)

    def is_proven(self, trial: Trial) -> bool:
        """Return whether an edit that does not yet make the two agree is right all the same."""
        return (
            len(trial.outcome.gained) > trial.outcome.lost
            if self._evidence.frontier
            else trial.outcome.misfit < rms(self._start) / _CLEAR_GAIN
        )

    def _is_clear(self, trial: Trial) -> bool:
        """Return whether a change that supposes more need not be tried."""
        is_far = len(trial.outcome.gained) >= 2 * _VALUES_OF_PROOF
        is_near = trial.outcome.misfit < rms(self._start) / _CLEAR_GAIN
        # A fitted number can make up for much of a slip elsewhere.
        return (
            trial.agrees
            or (is_far and trial.change.fitted_digits < _DIGITS_OF_PROOF)
            or (is_near and not trial.change.fitted_digits)
        )

    def _order(self, trial: Trial) -> tuple[float, ...]:
        """Prefer the edit that leaves the candidate most like the reference, inside as well as at its end."""
        outcome = trial.outcome
        if trial.agrees:
            return 0, trial.supposes_much, -outcome.likeness, trial.change.rank, trial.change.fitted_digits
        return 1, -outcome.likeness, trial.supposes_much, outcome.misfit

    def _best_of(self, trials: list[Trial]) -> list[Trial]:
        # An edit may pass by a hair where the right one leaves nothing but rounding.
        least = min((trial.outcome.misfit for trial in trials if trial.agrees), default=0)
        trials = [x._replace(agrees=x.agrees and x.outcome.misfit <= 2 * least + 1) for x in trials]
        best, *others = sorted(trials, key=self._order)
        return [best, *(x for x in others if x.agrees and _is_rival(x, best))]

    def _expressions_of(self, nodes: Iterable[Node]) -> list[Expression]:
        found = (self.expressions.of[x.op] for x in nodes if x.op in self.expressions.of)
        firsts: dict[object, Expression] = {}
        for each in (each for x in found for each in (x, *x.calls)):
            firsts.setdefault((each.place, each.form) if each.place else each, each)
        return list(firsts.values())

    def _unrecorded(self) -> list[Expression]:
        """Return the expressions that a trail which was cut short never reached."""
        recorded = {node.op for node in self._laboratory.trail.nodes}
        return (
            []
            if self._laboratory.trail.outputs
            else [x for x in self.expressions.all if x.ops[0] not in recorded]
        )


def _is_rival(trial: Trial, best: Trial) -> bool:
    """Return whether an edit that works too could as well be the one that is meant."""
    rank = trial.change.rank
    # To read an earlier value, or to change a library's workings, is only another way to the same end.
    if rank in (Rank.OPERAND, Rank.STAND_IN) and best.change.rank < Rank.OPERAND:
        return False
    return trial.supposes_much == best.supposes_much or trial.outcome.likeness >= best.outcome.likeness


_STAGES = (
    (Rank.OPERATION, Rank.FITTED_CONSTANT, Rank.LAYOUT),
    (Rank.OPERAND,),
    (Rank.INSERTION, Rank.STAND_IN),
)


def _constants_in(nodes: Iterable[Node]) -> list[float]:
    scalars = (x for x in nodes if x.is_copied and x.fingerprint.family == (1,))
    return list(dict.fromkeys(float(x.fingerprint.bins[0]) for x in scalars))


def _constants_near(stretch: Sequence[Node], nodes: Sequence[Node], ours: Iterable[float]) -> list[float]:
    """List the constants that lead to the reference's missing values, and others that the candidate lacks."""
    held, near = (
        np.array(list(ours), float),
        _constants_in(x for node in stretch for x in (node, *node.parents)),
    )
    new = [x for x in (*near, *_constants_in(nodes)) if not np.isclose(x, held, rtol=1e-7, atol=0).any()]
    ordered = [*(x for x in near[:_THEIR_CONSTANTS] if x in new), *near[:3], *new]
    return list(dict.fromkeys(ordered))[:_THEIR_CONSTANTS]
