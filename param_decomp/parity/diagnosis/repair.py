"""The search for an edit under which a candidate agrees with its reference, or agrees for longer.

A round tries the slips near the first wrong value, with runs that stop soon after it. If none is clearly
right, it tries the slips anywhere, and judges them by the outputs. An edit that works is then tried against
its rivals at other lines.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..programs import moves
from ..programs.program import Program
from .by_outputs import OutputSearch
from .changes import Change, Dial, Namer, Rank
from .evidence import Evidence, Examiner
from .experiments import Stop
from .expressions import Expression, Expressions
from .nodes import Node, descendants, walk_back
from .observations import observe
from .proposals import Proposer, Stage
from .tester import Tester
from .trials import CLEAR_GAIN, SOME_GAIN, VALUES_OF_PROOF, Trial, best_of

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
# The shares of what is left for each stage of the search anywhere.
_SHARES_ANYWHERE = 0.45, 0.45, 1.0
# The search for other lines at which an edit works may add this share to the work, or so many seconds.
_SHARE_OF_RIVALS, _LEAST_FOR_RIVALS = 0.4, 0.5
# Operations that come of passing a value to JAX, and are nobody's slip.
_UNWRITTEN = moves.COPIES | {"name"}


class Round:
    """One search for the next edit of a program."""

    def __init__(self, evidence: Evidence, examiner: Examiner, name: Callable[[Expressions], Namer]) -> None:
        self.expressions = Expressions(evidence.program)
        self._evidence, self._laboratory = evidence, evidence.laboratory
        checkpoint = examiner.reference.weights if isinstance(examiner.reference, Program) else {}
        self._proposer = Proposer(evidence, self.expressions, name(self.expressions), checkpoint)
        self._budget, self._is_small = examiner.budget, len(self._laboratory.trail.nodes) <= _FEW_VALUES
        self.tester = Tester(evidence, examiner, self.expressions, self._proposer.their_constants)
        self._by_outputs = OutputSearch(evidence, examiner, self.tester)
        self._has_tried_rivals = False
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
        reached = [x for x in near if x in pointed_at or x not in self._late][:_NEAR_EXPRESSIONS]
        found = self._search_near(reached) if self._evidence.frontier else []
        if not any(x.is_clear or x.agrees for x in found):
            found += self._search_anywhere(near)
        if (best := best_of(found)) and best[0].agrees:
            found += self._search_rivals(best[0])
        return best_of(found)

    def leaves_doubt(self, trial: Trial) -> bool:
        """Return whether an edit that agrees may well only make up for a slip at another line.

        That is so if it adds a step whose result the reference lacks, and no person would write that step
        or other lines were left untried.
        """
        if self._evidence.frontier is None or not trial.supposes_much:
            return False
        if any(node.op in trial.edit.ops for node in trial.outcome.mended):
            return False
        return trial.change.rank is Rank.STAND_IN or not self._has_tried_rivals

    def is_proven(self, trial: Trial) -> bool:
        """Return whether an edit that does not yet make the two agree is right all the same."""
        if self._evidence.frontier is None:
            return trial.gain > CLEAR_GAIN
        # Without a whole call, what remains may well be the first of the reference's values.
        is_left_out = (
            trial.scope[0].inner_frames
            and trial.change.rank is Rank.OPERATION
            and not trial.change.is_setting
            and not trial.edit.inputs
        )
        return not is_left_out and len(trial.outcome.gained) - trial.outcome.lost >= VALUES_OF_PROOF

    def _search_near(self, near: Sequence[Expression]) -> list[Trial]:
        with self._budget.share(_SHARE_OF_SETTINGS):
            found = self._near(near, Stage.SETTINGS)
        batches = near[:_FIRST_BATCH], near[_FIRST_BATCH : 3 * _FIRST_BATCH], near[3 * _FIRST_BATCH :]
        if any(x.is_clear for x in found) and not any(x.agrees for x in found):
            # Another operand may do all of what this edit does in part, and so may a factor that is missing.
            is_fitted = best_of(found)[0].change.rank is Rank.FITTED_CONSTANT
            with self._budget.share(_SHARE_OF_MISSING_STEPS):
                found += self._near(batches[0] if is_fitted else (), Stage.MISSING_STEPS)
            return found + self._near([*batches[0], *batches[1]], Stage.OPERANDS)
        # The first batch is tried even after an edit that agrees, which may have rivals there.
        for batch in batches:
            found += self._near(batch, Stage.OPERANDS)
            with self._budget.share(_SHARE_OF_MISSING_STEPS):
                found += self._near(batch, Stage.MISSING_STEPS)
            if any(x.is_clear for x in found):
                break
        return found

    def _search_rivals(self, trial: Trial) -> list[Trial]:
        """Try the other steps whose slips an edit could undo as well."""
        extra = max(_SHARE_OF_RIVALS * self._budget.work, _LEAST_FOR_RIVALS)
        whole, self._budget.allowance = self._budget.allowance, self._budget.work + extra
        if trial.change.rank >= Rank.LAYOUT and self._evidence.frontier:
            self._budget.allowance = max(whole, self._budget.allowance)
        expressions = [x for x in self._rivals_of(trial) if not x.inner_frames][:_NEAR_EXPRESSIONS]
        search = self._anywhere if self._by_outputs.is_screened or not self._evidence.frontier else self._near
        # A step that is missing is likelier than another operand to do what a constant or a layout does.
        stages = [Stage.SETTINGS, Stage.MISSING_STEPS]
        stages.insert(0 if trial.change.rank is Rank.OPERAND else 2, Stage.OPERANDS)
        found = [x for stage in stages for x in search(expressions, stage) if x.agrees]
        self._has_tried_rivals = self._budget.has_room()
        return found

    def _rivals_of(self, trial: Trial) -> list[Expression]:
        """List the expressions between the last agreement and the first values that an edit mends."""
        frontier, edited = self._evidence.frontier, set(trial.scope[0].ops)
        nodes = [x for x in self._evidence.all_values if x.op in edited][: len(edited)]
        if frontier is None:
            middle = nodes[0].position if nodes else 0
            return self._expressions_of(
                sorted(self._evidence.all_values, key=lambda x: abs(x.position - middle))
            )
        starts = [*(x for node in nodes for x in node.parents), *trial.outcome.mended[:1]]
        before = walk_back(starts, lambda x: x not in frontier.settled or x.var.size == 1)
        # The first values that the reference lacks are the likeliest, and then the latest.
        wrong = [x for x in before if frontier.is_wrong(x) and x.op not in edited]
        return self._expressions_of([*wrong, *(reversed(before) if trial.change.rank >= Rank.LAYOUT else ())])

    def _near(self, expressions: Sequence[Expression], stage: Stage) -> list[Trial]:
        """Try each change from one place on, and in all like it if the candidate then agrees for longer."""
        found = []
        for guess, x in self._guesses(expressions, stage):
            change = self._fit_nearby(guess, x) if isinstance(guess, Dial) else guess
            if change is None:
                continue
            scope = [x] if change.is_of_weights else self.expressions.repeats(x, bool(self._beyond))
            if self._has_gained(self.tester.run(change, 1, scope, None if x in self._late else self._stop)):
                trials = [self.tester.trial(change, *each) for each in self.tester.scopes(change, x)]
                found.append(
                    min(trials, key=lambda t: (not t.agrees, t.outcome.lost - len(t.outcome.gained)))
                )
        return [trial for trial in found if trial.agrees or self._has_gained(trial)]

    def _guesses(
        self, expressions: Sequence[Expression], stage: Stage, is_again: bool = False
    ) -> Iterator[tuple[Change | Dial, Expression]]:
        """Yield the guesses of one stage. Unless it `is_again`, skip an expression that has had them all."""
        for x in (x for x in expressions if is_again or (x, stage) not in self._tried):
            yield from ((guess, x) for guess in self._proposer.guesses(x, stage))
            if not self._budget.has_room():
                return
            self._tried.add((x, stage))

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
        for stage, share in zip(Stage, _SHARES_ANYWHERE, strict=True):
            with self._budget.share(share):
                trials = self._anywhere(expressions, stage, is_again=evidence.parting is None)
            helpful = (x for x in trials if x.agrees or x.gain > SOME_GAIN)
            # Where the reference's values are known, an edit that is right gains some of them.
            found += [x for x in helpful if evidence.frontier is None or x.is_clear or x.outcome.gained]
            if any(x.agrees or (x.is_clear and x.gain > CLEAR_GAIN) for x in found):
                break
        return found

    def _anywhere(
        self, expressions: Sequence[Expression], stage: Stage, is_again: bool = False
    ) -> list[Trial]:
        return self._by_outputs.trials(self._guesses(expressions, stage, is_again))

    def _fit_nearby(self, dial: Dial, expression: Expression) -> Change | None:
        """Fit a number so that the first wrong value becomes the reference's."""
        if (parting := self._evidence.parting) is None or expression in self._late:
            return self._fit_to_outputs(dial, expression) if self._is_small else None
        wanted, stop = parting.theirs.fingerprint, Stop(parting.ours, is_watching=True)
        sigma = np.maximum(wanted.sigma, wanted.sigma.max() / 64)
        if parting.ours.fingerprint.family != wanted.family or not sigma.any():
            return None

        def residual(value: float) -> np.ndarray | None:
            seen = self.tester.run(
                dial.set_to(value), 0, self.expressions.repeats(expression, True), stop
            ).outcome.watched
            return (seen.bins - wanted.bins) / sigma if seen and seen.family == wanted.family else None

        return self.tester.fit(dial, residual, (parting.ours.fingerprint.bins - wanted.bins) / sigma)

    def _fit_to_outputs(self, dial: Dial, expression: Expression) -> Change | None:
        scopes = self.tester.scopes(dial.set_to(dial.value), expression)[:3]
        return next(filter(None, (self.tester.fit_in(dial, *x) for x in scopes)), None)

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
