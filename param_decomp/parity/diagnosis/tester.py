"""Making one change to a candidate, running it, and keeping count of what has helped."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..comparison.host import rms
from ..engine.interpreter import engine_settings
from ..programs.program import Op
from .changes import Change, Dial, Edit, Rank, edit_of
from .constants import Residual, fit
from .evidence import Evidence, Examiner
from .experiments import Outcome, Stop
from .expressions import Expression, Expressions
from .goal import likeness_of
from .trials import DIGITS_OF_PROOF, SOME_GAIN, VALUES_OF_PROOF, Trial

_MOST_LEADS = 5
# Seconds, for seeing whether one expression has a constant.
_SCOPE_WORK = 5e-6
# Outputs with fewer wrong digits than this, such as one loss, come nearer under many a wrong edit.
TELLING_DIGITS = 12


class Tester:
    """Tries changes to one program. Its `leads` made the error smallest, perhaps by chance."""

    def __init__(
        self,
        evidence: Evidence,
        examiner: Examiner,
        expressions: Expressions,
        their_constants: Sequence[float],
    ) -> None:
        self.leads: list[Trial] = []
        # For each operation, how much the effect of any edit there has looked like the error, from 0 to 1.
        self.likeness: dict[Op, float] = {}
        self._evidence, self._examiner, self._laboratory = evidence, examiner, evidence.laboratory
        self._expressions, self._their_constants, self._budget = expressions, their_constants, examiner.budget

    def run(self, change: Change, depth: int, scope: Sequence[Expression], stop: Stop | None = None) -> Trial:
        """Run a change, to the end or until it is stopped."""
        if (edit := self.edit(change, scope)) is None:
            return Trial(change, depth, scope, Edit(), Outcome(has_effect=False), 0.0)
        outcome = self._laboratory.run(edit.apply(self._evidence.program), stop)
        if outcome.residual is not None:
            self.note_likeness(change, scope, outcome.residual)
        gain = rms(self._evidence.residual) / outcome.misfit if outcome.misfit else math.inf
        if self._laboratory.goal.wrong_digits < TELLING_DIGITS:
            return Trial(change, depth, scope, edit, outcome, min(gain, SOME_GAIN))
        trial = Trial(change, depth, scope, edit, outcome, gain)
        # To leave out a whole call makes any error in it smaller.
        if gain > SOME_GAIN and not (scope[0].inner_frames or change.op.bodies):
            best = {x.change.op.source: x for x in sorted([*self.leads, trial], key=lambda x: x.gain)}
            self.leads = sorted(best.values(), key=lambda x: -x.gain)[:_MOST_LEADS]
        return trial

    def trial(self, change: Change, depth: int, scope: Sequence[Expression]) -> Trial:
        """Run an edit to the end, and see whether the two then agree, and not by accident."""
        trial, goal, program = self.run(change, depth, scope), self._laboratory.goal, self._evidence.program
        has_digits = goal.wrong_digits - change.fitted_digits >= DIGITS_OF_PROOF
        is_proof = has_digits or len(trial.outcome.gained) >= VALUES_OF_PROOF
        if not (is_proof and trial.gain >= SOME_GAIN and goal.is_met(trial.outcome.outputs or {})):
            return trial
        if self._examiner.holds_for_other_inputs(program, trial.edit.apply(program)):
            return dataclasses.replace(trial, agrees=True)
        self.leads = [x for x in self.leads if x.change is not change]
        return dataclasses.replace(trial, outcome=Outcome(), gain=0.0)

    def edit(self, change: Change, scope: Sequence[Expression]) -> Edit | None:
        try:
            with engine_settings(self._evidence.program.x64):
                return edit_of(change, scope)
        except Exception:  # JAX refuses the change, or another layer has no such operand.
            return None

    def scopes(self, change: Change, expression: Expression) -> list[tuple[int, list[Expression]]]:
        """List the distinct sets of expressions in which a change could be made, widest first."""
        if change.is_of_weights:
            return [(1, [expression])]
        found: dict[tuple[Expression, ...], int] = {}
        self._budget.work += 0 if change.needs_form else _SCOPE_WORK * len(self._expressions.all)
        for depth, scope in self._expressions.scopes(expression, change.needs_form):
            touched = scope if change.needs_form else [x for x in scope if change.make(x).ops]
            found.setdefault(tuple(touched), depth)
        return [(depth, list(scope)) for scope, depth in found.items()]

    def fit_in(self, dial: Dial, depth: int, scope: Sequence[Expression]) -> Change | None:
        """Fit a number to the outputs, unless they have too few digits to prove it."""

        def residual(value: float) -> np.ndarray | None:
            return self.run(dial.set_to(value), depth, scope).outcome.residual

        change = self.fit(dial, residual, self._evidence.residual)
        most = self._laboratory.goal.wrong_digits - DIGITS_OF_PROOF
        return change if change and change.fitted_digits <= most else None

    def fit(self, dial: Dial, residual: Residual, start: np.ndarray) -> Change | None:
        if (found := fit(dial, residual, start, self._their_constants)) is None:
            return None
        value, digits = found
        change = dial.set_to(value)
        rank = max(change.rank, Rank.FITTED_CONSTANT) if digits else change.rank
        return dataclasses.replace(change, rank=rank, fitted_digits=digits)

    def note_likeness(self, change: Change, scope: Sequence[Expression], residual: np.ndarray) -> None:
        """Record how much what an edit does to the outputs looks like their error."""
        if not (scope[0].inner_frames or change.op.bodies):
            likeness = likeness_of(residual - self._evidence.residual, self._evidence.residual)
            self.likeness[change.op] = max(likeness, self.likeness.get(change.op, 0.0))
