"""A `Trial`: one change that was made and run, and how much it shows."""

import dataclasses
from collections.abc import Sequence

from .changes import Change, Edit, Rank
from .experiments import Outcome
from .expressions import Expression

# Among a thousand wrong edits, one may get three digits right by chance.
DIGITS_OF_PROOF = 3.0
# An edit that gains this many of the reference's values has not done so by chance.
VALUES_OF_PROOF = 3
# By the outputs alone, an edit counts if it divides the error by the first factor, and is sure by the second.
SOME_GAIN, CLEAR_GAIN = 1.3, 8.0


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A change, made in the `scope` of expressions that share `depth` frames with its own.

    It divided the error of the outputs by `gain`. If it `agrees`, the edited candidate passes the check.
    """

    change: Change
    depth: int
    scope: Sequence[Expression]
    edit: Edit
    outcome: Outcome
    gain: float
    agrees: bool = False

    @property
    def supposes_much(self) -> bool:
        return self.change.rank >= Rank.INSERTION

    @property
    def is_clear(self) -> bool:
        """Whether it does so much that changes which suppose more need not be tried."""
        # A fitted number can make up for much of a slip elsewhere.
        digits = self.change.fitted_digits
        has_values = len(self.outcome.gained) >= 2 * VALUES_OF_PROOF and digits < DIGITS_OF_PROOF
        if self.agrees:
            return not self.outcome.lost
        return has_values or (self.gain > CLEAR_GAIN and not digits)


def best_of(trials: Sequence[Trial]) -> list[Trial]:
    """Return the edits that make the two agree, likeliest first, or else the one that helps most."""
    # An edit may pass by a hair where the right one leaves nothing but rounding.
    least = min((x.outcome.misfit for x in trials if x.agrees), default=0)
    agreeing = [x for x in trials if x.agrees and x.outcome.misfit <= 2 * least + 1]
    if not agreeing:
        return sorted(trials, key=_order_of_progress)[:1]
    # The likeliest leaves the candidate most like the reference, inside as well as at its end.
    best, *others = sorted(agreeing, key=_order)
    return [best, *(x for x in others if _is_rival(x, best))]


def _order_of_progress(trial: Trial) -> tuple[float, ...]:
    """Of edits that take the agreement as far, prefer one that mends other layers too."""
    return -trial.outcome.likeness, trial.supposes_much, -len(trial.scope), trial.outcome.misfit


def _order(trial: Trial) -> tuple[float, ...]:
    outcome, change = trial.outcome, trial.change
    # A missing step is likeliest inside an expression, and a wrong layout where the layout is made.
    is_roundabout = not change.is_setting and (change.operand is None) == (change.rank is Rank.INSERTION)
    kind = change.rank, not change.is_setting, change.is_out_of_reach, change.fitted_digits
    ties = change.is_of_weights, outcome.displaced, is_roundabout
    return outcome.lost > 0, trial.supposes_much, -outcome.likeness, *kind, *ties


def _is_rival(trial: Trial, best: Trial) -> bool:
    """Return whether an edit that works too could as well be the one that is meant."""
    # To read an earlier value, or to change a library's workings, is only another way to the same end.
    if (
        trial.change.words
        and trial.change.words == best.change.words
        and trial.scope[0].inner_frames
        and trial.change.op is best.change.op
    ):
        return trial.scope[0] in best.scope[0].calls[:1]
    if trial.change.rank in (Rank.OPERAND, Rank.STAND_IN) and best.change.rank < Rank.OPERAND:
        return False
    return trial.supposes_much == best.supposes_much or trial.outcome.likeness >= best.outcome.likeness
