"""The search for an edit under which a candidate agrees with its reference, or agrees for longer.

A round tries the slips near the first wrong value, with runs that stop soon after it. If none is clearly
right, it tries the slips anywhere, and judges them by the outputs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..comparison.host import rms
from ..engine.interpreter import engine_settings
from ..programs import moves
from ..programs.program import Program
from .changes import Change, Dial, Edit, Rank, edit_of
from .constants import Residual, fit
from .evidence import Evidence, Examiner
from .experiments import Outcome, Stop
from .expressions import Expression, Expressions
from .nodes import Node, descendants, walk_back
from .observations import observe
from .proposals import Proposer, Stage
from .slips import Namer
from .trials import CLEAR_GAIN, DIGITS_OF_PROOF, SOME_GAIN, VALUES_OF_PROOF, Trial, best_of

# This many expressions count as near. The rarer slips are tried in the first few of them, and then in more.
_NEAR_EXPRESSIONS, _FIRST_BATCH = 36, 6
# A run goes this many values past the first wrong one, or changes this many if that one is not known.
_MARGIN, _PATIENCE = 24, 40
# A program of so few values is always run to its end.
_FEW_VALUES = 600
# Where a first wrong value is known, a fault elsewhere is unlikely, and gets this share of the allowance.
_SHARE_ELSEWHERE = 0.5
# The shares of the remaining work that two of the stages may take.
_SHARE_OF_SETTINGS, _SHARE_OF_MISSING_STEPS = 0.65, 0.6
# The search for an earlier cause may add this share to the work, even past the allowance.
_SHARE_UPSTREAM = 0.4
_MOST_LEADS = 5
# Operations that come of passing a value to JAX, and are nobody's slip.
_UNWRITTEN = moves.COPIES | {"name"}
# Outputs with fewer wrong digits than this, such as one loss, come nearer under many a wrong edit.
_TELLING_DIGITS = 12


class Round:
    """One search for the next edit of a program. Its `leads` made the error smallest, perhaps by chance."""

    def __init__(self, evidence: Evidence, examiner: Examiner, name: Callable[[Expressions], Namer]) -> None:
        self.expressions, self.leads = Expressions(evidence.program), list[Trial]()
        self._evidence, self._examiner, self._laboratory = evidence, examiner, evidence.laboratory
        checkpoint = examiner.reference.weights if isinstance(examiner.reference, Program) else {}
        self._proposer = Proposer(evidence, self.expressions, name(self.expressions), checkpoint)
        self._budget, self._is_small = examiner.budget, len(self._laboratory.trail.nodes) <= _FEW_VALUES
        self._tried: set[tuple[Expression, Stage]] = set()
        frontier, parting = evidence.frontier, evidence.parting
        self._beyond = frozenset(
            descendants(parting.theirs, frontier.missing) if frontier and parting else ()
        )

    def best_trials(self) -> list[Trial]:
        """Return the edits that make the two agree, likeliest first, or else the one that helps most."""
        observations = list(observe(self._evidence))
        if any(each.is_structural for each in observations):
            loops = [x for x in self.expressions.all if x.ops[0].bodies]
            return best_of([x for x in self._near(loops, Stage.SETTINGS) if x.agrees])
        pointed = [x for each in observations for x in each.suspects if isinstance(x, Node)]
        near = self._expressions_of([*pointed[: 2 * _FIRST_BATCH], *self._evidence.all_values])
        pointed_at = set(self._expressions_of(pointed))
        found = self._search_near(
            [x for x in near if x in pointed_at or x not in self._late][:_NEAR_EXPRESSIONS]
        )
        if not any(x.is_clear or x.agrees for x in found):
            found += self._search_anywhere(near)
        if (best := best_of(found)) and best[0].agrees:
            found += self._search_upstream(best[0])
        return best_of(found)

    def is_proven(self, trial: Trial) -> bool:
        """Return whether an edit that does not yet make the two agree is right all the same."""
        if self._evidence.frontier is None:
            return trial.gain > CLEAR_GAIN
        return len(trial.outcome.gained) - trial.outcome.lost >= VALUES_OF_PROOF

    def _search_near(self, near: Sequence[Expression]) -> list[Trial]:
        with self._budget.share(_SHARE_OF_SETTINGS):
            found = self._near(near, Stage.SETTINGS)
        batches = near[:_FIRST_BATCH], near[_FIRST_BATCH : 3 * _FIRST_BATCH], near[3 * _FIRST_BATCH :]
        if any(x.is_clear for x in found) and not any(x.agrees for x in found):
            # Another operand may do all of what this edit does in part.
            return found + self._near([*batches[0], *batches[1]], Stage.OPERANDS)
        # The first batch is tried even after an edit that agrees, which may have rivals there.
        for batch in batches:
            found += self._near(batch, Stage.OPERANDS)
            with self._budget.share(_SHARE_OF_MISSING_STEPS):
                found += self._near(batch, Stage.MISSING_STEPS)
            if any(x.is_clear for x in found):
                break
        return found

    def _search_upstream(self, trial: Trial) -> list[Trial]:
        """Try the steps that lead to an edit, which may only undo what went wrong in one of them."""
        frontier, edited = self._evidence.frontier, set(trial.scope[0].ops)
        nodes = [x for x in self._evidence.all_values if x.op in edited][: len(edited)]
        if frontier is None or trial.change.rank < Rank.LAYOUT:
            return []
        before = walk_back(
            (x for node in nodes for x in node.parents),
            lambda x: x not in frontier.settled or x.var.size == 1,
        )
        # The first values that the reference lacks are the likeliest, and then the latest.
        ordered = [*filter(frontier.is_wrong, before), *reversed(before)]
        expressions = [x for x in self._expressions_of(ordered) if not x.inner_frames][:_NEAR_EXPRESSIONS]
        self._budget.allowance = max(self._budget.allowance, self._budget.work * (1 + _SHARE_UPSTREAM))
        return [x for stage in Stage for x in self._near(expressions, stage) if x.agrees]

    def _near(self, expressions: Sequence[Expression], stage: Stage) -> list[Trial]:
        """Try each change from one place on, and in all like it if the candidate then agrees for longer."""
        found, expressions = [], [x for x in expressions if (x, stage) not in self._tried]
        for change, x in self._proposer.changes(expressions, stage, self._fit_nearby):
            self._tried.add((x, stage))
            scope = [x] if change.is_of_weights else self.expressions.repeats(x, bool(self._beyond))
            if self._has_gained(self._run(change, 1, scope, None if x in self._late else self._stop)):
                trials = [self._trial(change, *each) for each in self._scopes(change, x)]
                found.append(
                    min(trials, key=lambda t: (not t.agrees, t.outcome.lost - len(t.outcome.gained)))
                )
        return [trial for trial in found if trial.agrees or self._has_gained(trial)]

    @functools.cached_property
    def _stop(self) -> Stop:
        if (parting := self._evidence.parting) is None:
            return Stop(patience=math.inf if self._is_small else _PATIENCE)
        last = max(x.position for x in (parting.ours, *self._evidence.stretch[:1]))
        later = (x for x in self._laboratory.trail.nodes[last:] if x.is_computed)
        return Stop(next(itertools.islice(later, _MARGIN, None), None), enough=self._beyond)

    @functools.cached_property
    def _late(self) -> set[Expression]:
        """Return the expressions that a run which stops early never reaches."""
        if self._stop.after is None:
            return set()
        reached = {node.op for node in self._laboratory.trail.nodes[: self._stop.after.position + 1]}
        return {x for x in self.expressions.all if x.ops[0] not in reached}

    def _has_gained(self, trial: Trial) -> bool:
        if self._beyond:
            return not self._beyond.isdisjoint(trial.outcome.gained)
        is_close = trial.gain > CLEAR_GAIN or trial.outcome.misfit < CLEAR_GAIN
        return len(trial.outcome.gained) >= VALUES_OF_PROOF or is_close

    def _search_anywhere(self, near: Sequence[Expression]) -> list[Trial]:
        evidence, found = self._evidence, list[Trial]()
        if evidence.parting:
            self._budget.allowance = max(self._budget.work, _SHARE_ELSEWHERE * self._budget.allowance)
        # A trail that was cut short has not reached every expression.
        unrecorded = [] if self._laboratory.trail.outputs else self.expressions.all
        expressions = _first_of_each([*near, *unrecorded])
        for stage in Stage:
            helpful = (x for x in self._anywhere(expressions, stage) if x.agrees or x.gain > SOME_GAIN)
            # Where the reference's values are known, an edit that is right gains some of them.
            found += [x for x in helpful if evidence.frontier is None or x.is_clear or x.outcome.gained]
            if any(x.is_clear for x in found):
                break
        return found

    def _anywhere(self, expressions: Sequence[Expression], stage: Stage) -> Iterator[Trial]:
        """Try each change in all the places like it, and run the program to its end."""
        tried: set[object] = set()
        for change, expression in self._proposer.changes(expressions, stage, self._fit_to_outputs):
            for depth, scope in self._scopes(change, expression)[:2]:
                key = change.words or change, change.op.name, *scope
                if key not in tried and self._budget.has_room():
                    tried.add(key)
                    yield (trial := self._trial(change, depth, scope))
                    if not trial.outcome.has_effect:
                        break

    def _fit_nearby(self, dial: Dial, expression: Expression) -> Change | None:
        """Fit a number so that the first wrong value becomes the reference's."""
        if (parting := self._evidence.parting) is None or expression in self._late:
            return self._fit_to_outputs(dial, expression) if self._is_small else None
        wanted, stop = parting.theirs.fingerprint, Stop(parting.ours, is_watching=True)
        sigma = np.maximum(wanted.sigma, wanted.sigma.max() / 64)
        if parting.ours.fingerprint.family != wanted.family or not sigma.any():
            return None

        def residual(value: float) -> np.ndarray | None:
            seen = self._run(
                dial.set_to(value), 0, self.expressions.repeats(expression, True), stop
            ).outcome.watched
            return (seen.bins - wanted.bins) / sigma if seen and seen.family == wanted.family else None

        return self._fit(dial, residual, (parting.ours.fingerprint.bins - wanted.bins) / sigma)

    def _fit_to_outputs(self, dial: Dial, expression: Expression) -> Change | None:
        def residual(depth: int, scope: list[Expression], value: float) -> np.ndarray | None:
            return self._run(dial.set_to(value), depth, scope).outcome.residual

        scopes = self._scopes(dial.set_to(dial.value), expression)[:3]
        fits = (self._fit(dial, functools.partial(residual, *x), self._evidence.residual) for x in scopes)
        most = self._laboratory.goal.wrong_digits - DIGITS_OF_PROOF
        return next((x for x in fits if x and x.fitted_digits <= most), None)

    def _fit(self, dial: Dial, residual: Residual, start: np.ndarray) -> Change | None:
        if (found := fit(dial, residual, start, self._proposer.their_constants)) is None:
            return None
        value, digits = found
        change = dial.set_to(value)
        rank = max(change.rank, Rank.FITTED_CONSTANT) if digits else change.rank
        return dataclasses.replace(change, rank=rank, fitted_digits=digits)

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
        self, change: Change, depth: int, scope: Sequence[Expression], stop: Stop | None = None
    ) -> Trial:
        program = self._evidence.program
        try:
            with engine_settings(program.x64):
                edit = edit_of(change, scope)
        except Exception:  # JAX refuses the change, or another layer has no such operand.
            return Trial(change, depth, scope, Edit(), Outcome(has_effect=False), 0.0)
        outcome = self._laboratory.run(edit.apply(program), stop)
        gain = rms(self._evidence.residual) / outcome.misfit if outcome.misfit else math.inf
        if self._laboratory.goal.wrong_digits < _TELLING_DIGITS:
            return Trial(change, depth, scope, edit, outcome, min(gain, SOME_GAIN))
        trial = Trial(change, depth, scope, edit, outcome, gain)
        # To leave out a whole call makes any error in it smaller.
        if gain > SOME_GAIN and not (scope[0].inner_frames or change.op.bodies):
            best = {x.change.op.source: x for x in sorted([*self.leads, trial], key=lambda x: x.gain)}
            self.leads = sorted(best.values(), key=lambda x: -x.gain)[:_MOST_LEADS]
        return trial

    def _trial(self, change: Change, depth: int, scope: Sequence[Expression]) -> Trial:
        """Run an edit to the end, and see whether the two then agree, and not by accident."""
        trial, goal, program = self._run(change, depth, scope), self._laboratory.goal, self._evidence.program
        has_digits = goal.wrong_digits - change.fitted_digits >= DIGITS_OF_PROOF
        is_proof = has_digits or len(trial.outcome.gained) >= VALUES_OF_PROOF
        if not (is_proof and trial.gain >= SOME_GAIN and goal.is_met(trial.outcome.outputs or {})):
            return trial
        if self._examiner.holds_for_other_inputs(program, trial.edit.apply(program)):
            return dataclasses.replace(trial, agrees=True)
        self.leads = [x for x in self.leads if x.change is not change]
        return dataclasses.replace(trial, outcome=Outcome(), gain=0.0)

    def _expressions_of(self, nodes: Iterable[Node]) -> list[Expression]:
        """Return the expressions that made some values, and the calls and loops around them."""
        ops = (
            op for x in nodes if x.name not in _UNWRITTEN for op in (x.op, *(trip.loop for trip in x.trips))
        )
        found = (self.expressions.of[op] for op in ops if op in self.expressions.of)
        return _first_of_each(each for x in found for each in (x, *x.calls))


def _first_of_each(expressions: Iterable[Expression]) -> list[Expression]:
    """Leave out the repeats of an expression on other trips of a Python loop."""
    firsts: dict[object, Expression] = {}
    for each in expressions:
        firsts.setdefault((each.place, each.form) if each.place else each, each)
    return list(firsts.values())
