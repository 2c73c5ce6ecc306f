"""Judging changes by what they do to the outputs, where no value on the way shows which is right."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.host import rms
from .changes import Change, Dial, Edit
from .constants import probe_steps
from .evidence import Evidence, Examiner
from .expressions import Expression
from .goal import squared_cosine
from .screening import Screen
from .tester import TELLING_DIGITS, Tester
from .trials import CLEAR_GAIN, SOME_GAIN, Trial

# Screening takes this share of the work, so that some is left to run the best edits alone.
_SHARE_OF_SCREENING = 0.8
# Of the edits that only help somewhat in a screening, this many are run alone.
_DOUBTFUL = 4


class _Attempt(NamedTuple):
    """A change that is ready to run. If it has a `dial`, it only shows what that number does."""

    change: Change
    depth: int
    scope: Sequence[Expression]
    edit: Edit
    dial: Dial | None


class OutputSearch:
    """Tries changes to one program, in batches if it `is_screened`."""

    def __init__(self, evidence: Evidence, examiner: Examiner, tester: Tester) -> None:
        self._evidence, self._tester, self._budget = evidence, tester, examiner.budget
        self._screen = Screen(evidence.program, examiner.arithmetic, evidence.laboratory.goal, self._budget)
        self.is_screened = self._screen.is_usable

    def trials(self, guesses: Iterable[tuple[Change | Dial, Expression]]) -> list[Trial]:
        """Try each guess in all the places like its own: many at once, and then the best alone."""
        found, hopeful = list[Trial](), list[tuple[float, _Attempt]]()
        with self._budget.share(_SHARE_OF_SCREENING if self.is_screened else 1):
            attempts = self._attempts(guesses)
            while batch := list(itertools.islice(attempts, self._screen.size)):
                for attempt, residual in zip(
                    batch, self._screen.residuals([x.edit for x in batch]), strict=True
                ):
                    if residual is None:
                        found += self._attempt_alone(attempt) if self._budget.has_room() else []
                    elif (left := self._error_left(attempt, residual)) < 1 / SOME_GAIN:
                        hopeful.append((left, attempt))
        hopeful.sort(key=lambda x: x[0])
        sure = sum(left < 1 / CLEAR_GAIN for left, _ in hopeful)
        for number, (_, attempt) in enumerate(hopeful[: sure + _DOUBTFUL]):
            if self._budget.has_room() or number < min(sure, _DOUBTFUL):
                found += self._attempt_alone(attempt)
        return found

    def _attempts(self, guesses: Iterable[tuple[Change | Dial, Expression]]) -> Iterator[_Attempt]:
        """Make each guess in its widest scopes. For a number to fit, make the edit that shows its slope."""
        seen, alike = set[object](), collections.Counter[object]()
        for guess, expression in guesses:
            dial = guess if isinstance(guess, Dial) else None
            change = (
                guess.set_to(guess.value + probe_steps(guess.value)[-1]) if isinstance(guess, Dial) else guess
            )
            # Values without names give several changes of one expression the same words.
            alike[wording := (change.words, expression)] += 1
            for depth, scope in self._tester.scopes(change, expression)[
                : 3 if dial or self.is_screened else 2
            ]:
                key = change.words or change, change.op.name, change.operand, alike[wording], *scope
                if key not in seen and (edit := self._tester.edit(change, scope)):
                    seen.add(key)
                    yield _Attempt(change, depth, scope, edit, dial)

    def _error_left(self, attempt: _Attempt, residual: np.ndarray) -> float:
        """Return the share of the error that an edit leaves, or that its number would leave once fitted."""
        start, goal = self._evidence.residual, self._evidence.laboratory.goal
        self._tester.note_likeness(attempt.change, attempt.scope, residual)
        if attempt.dial:
            slope, old = residual - start, attempt.dial.value
            left = math.sqrt(1 - squared_cosine(slope, start))
            if left == 1 or goal.wrong_digits >= TELLING_DIGITS:
                return left
            # Any number can be fitted to a few digits, so those that come out nearly round go first.
            value = old - probe_steps(old)[-1] * float(slope @ start) / float(slope @ slope)
            return max(left, abs(float(f"{value:.2g}") / value - 1) if value else 0.0)
        if rms(residual) < CLEAR_GAIN and rms(residual) < rms(start) / SOME_GAIN:
            return 0.0
        return rms(residual) / rms(start) if goal.wrong_digits >= TELLING_DIGITS else 1.0

    def _attempt_alone(self, attempt: _Attempt) -> list[Trial]:
        _, depth, scope, _, dial = attempt
        change = self._tester.fit_in(dial, depth, scope) if dial else attempt.change
        return [self._tester.trial(change, depth, scope)] if change else []
