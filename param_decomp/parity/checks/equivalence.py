"""From a pass on the given inputs to all inputs: try a proof, and search for a counterexample."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..comparison.trees import Leaves, Path, is_array, is_tensor
from ..errors import PreconditionFailed
from ..inputs import search
from ..inputs.arguments import kept_paths, named_leaves, variable_arguments, with_values
from ..inputs.changes import Space, Variation
from ..inputs.literals import whole_numbers_in
from ..inputs.plan import long_sizes, planned_variations
from ..inputs.shapes import Shapes, parse_shapes
from ..programs.rearrangement import holds_numbers
from ..programs.trace import first_line
from ..progress import advance, stage
from ..proofs.prove import Proof, prove
from ..reports.findings import Finding, Kind
from ..reports.ledger import suspend_recording
from ..reports.report import LeafReport, Report
from ..settings import settings
from .check import judge_candidate
from .explanation import explain
from .runner import Runner
from .screen import MakeSides, Screen
from .sides import Side
from .unreached import fixed_sizes, lone_upcasts, one_sided_comparisons

# Of the `search_calls` first calls, this share is the search's. The check and the proof take the rest.
_SEARCH_SHARE = 0.5
# A full check of varied inputs costs about this many first calls, as does shrinking at most.
_FULL_CHECK, _SHRINKING = 1.5, 4.0
# The first call of a tiny program takes this many seconds at least, whatever its operations say.
_LEAST_FIRST_CALL = 0.15
# A difference of this share of a leaf is checked at once. Fainter ones wait, in case a plainer one comes.
_PLAIN_GAP = 1e-3
# The next of the long sizes is expected to cost this many times as much as the last.
_LONGER = 4


class Scope(NamedTuple):
    """What may vary: the named leaves of the arguments, those to leave alone, and the sizes."""

    args: tuple[Any, ...]
    leaves: Leaves
    kept: set[Path]
    shapes: Shapes


def scope_of(
    args: tuple[Any, ...], functions: tuple[Callable[..., Any], ...], shapes: Any = None, keep: Any = ()
) -> Scope:
    """Read `shapes=` and `keep=`, and raise if they do not fit the arguments."""
    __tracebackhide__ = True
    leaves = named_leaves(args, *functions)
    kept, sizes = kept_paths(leaves, keep), parse_shapes(shapes, leaves, len(args))
    resized = {path: leaves[path] for path in sizes.axes}
    for path in resized.keys() - variable_arguments(resized, kept, ()).keys():
        reason = "keep names it too" if path in kept else "it is empty or holds no real numbers"
        raise ValueError(f"shapes cannot resize {leaves[path].name}, since {reason}.")
    return Scope(args, leaves, kept, sizes)


def explore(passed: Report, sides: tuple[Side, Side], make_sides: MakeSides, scope: Scope) -> Report:
    """Go on from a pass. Returns the report of a counterexample, or the pass with what was learnt."""
    __tracebackhide__ = True
    with stage("searching", is_limited=False), suspend_recording(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Those of the user's code, on inputs that they did not choose.
        runners = [Runner(side, sides[1]) for side in sides]
        with stage("proving"):
            proof = _prove(runners, scope)
        tested = runners[0].coverage.tested | runners[1].coverage.tested
        space = Space(variable_arguments(scope.leaves, scope.kept, tested), scope.shapes)
        for runner, side in zip(runners, sides, strict=True):
            for path in (x.path for x in space.arguments.values() if type(x.given) is int):
                runner.coverage.landmarks |= {
                    (path, x): None for x in whole_numbers_in(side.call.fn) if x > 1
                }
        screen = Screen(runners, make_sides, scope.args, space, sides)
        hunt = _Search(runners, screen, space, make_sides, scope.args)
        if (failure := hunt.run(_database_key(passed.name, sides, scope))) is not None:
            return dataclasses.replace(failure, name=passed.name)
        notes = [
            *_notes_on(proof, scope),
            Finding(Kind.SEARCHED, count=len(screen.counted), rejected=screen.rejected, left=hunt.left),
            *fixed_sizes(space, screen),
            *one_sided_comparisons(runners),
            *lone_upcasts(runners, make_sides, scope.args, space),
        ]
    return dataclasses.replace(passed.with_caveats(*notes), proved=proof.proved)


class _Failure(NamedTuple):
    variation: Variation
    args: tuple[Any, ...]
    explain: Callable[[], Report]


class _Search:
    """One search. Its work is counted by estimates, so it tries the same inputs on every machine."""

    def __init__(
        self,
        runners: list[Runner],
        screen: Screen,
        space: Space,
        make_sides: MakeSides,
        args: tuple[Any, ...],
    ) -> None:
        self._runners, self._screen, self._space = runners, screen, space
        self._make_sides, self._args = make_sides, args
        self._first_call = max(sum(x.first_call for x in runners), _LEAST_FIRST_CALL)
        self._allowance, self._full_checks = _SEARCH_SHARE * settings().search_calls, 0
        self.left = 0  # The planned inputs that the allowance did not reach.

    @property
    def _spent(self) -> float:
        return sum(x.work for x in self._runners) / self._first_call + _FULL_CHECK * self._full_checks

    def run(self, key: bytes) -> Report | None:
        """Return the report of a shrunk and located counterexample, if there is one."""
        failure = next(
            filter(None, (self._check(x) for x in search.stored(key) if self._screen.gap(x))), None
        )
        if failure is None and (found := next(filter(None, map(self._check, self._suspects())), None)):
            failure = self._shrink(found)
        search.store(key, failure.variation if failure else None)
        if failure is None:
            return None
        finding = Finding(Kind.COUNTEREXAMPLE, changes=self._space.describe(failure.variation))
        return dataclasses.replace(failure.explain().with_caveats(finding), counterexample=failure.args)

    def _suspects(self) -> Iterator[Variation]:
        """Yield the variations on which the sides seem to differ, for as long as the allowance lasts."""
        faint = []
        for variation in self._affordable_plan():
            if (gap := self._screen.gap(variation)) >= _PLAIN_GAP:
                yield variation
            elif gap:
                faint.append(variation)
        # The plainest of these is always checked, so that no pass leaves every sign of a fault unread.
        for number, variation in enumerate(sorted(faint, key=self._screen.gap, reverse=True)):
            if number and self._spent > self._allowance:
                self.left += len(faint) - number
                break
            yield variation

    def _affordable_plan(self) -> Iterator[Variation]:
        """Yield each variation of the plan once, and count those that the allowance does not reach."""
        coverage, seen = [x.coverage for x in self._runners], set[Variation]([()])
        for variations in planned_variations(self._space, coverage, self._screen.counted.__contains__):
            for variation in (x for x in variations if x not in seen):
                seen.add(variation)
                advance(min(self._spent / self._allowance, 1), 1)
                if self._spent > self._allowance:
                    self.left += 1
                else:
                    yield variation
        for sizes in long_sizes(self._space):
            cost = 0.0
            for number, variation in enumerate(sizes):
                if (before := self._spent) + _LONGER * cost > self._allowance:
                    self.left += len(sizes) - number
                    break
                self._screen.gap(variation)
                cost = self._spent - before
                # A candidate may have a longest length, and one that says so hides nothing.
                if variation in self._screen.raised:
                    self._screen.reject(variation)
                if variation not in self._screen.counted:
                    break
                yield variation

    def _check(self, variation: Variation) -> _Failure | None:
        """Make a full check of the real functions. Only an outright failure is a counterexample."""
        self._full_checks += 1
        args = with_values(self._args, self._space.values(variation))
        try:
            ours, theirs = self._make_sides(args)
            theirs.expected()
        except Exception:  # It is the user's code, which need not take every input.
            return None
        try:
            ours.outputs()
        except PreconditionFailed:
            return None
        except Exception as error:  # The reference takes these inputs, so this is a difference.
            leaf = LeafReport.broken((), "the candidate", Finding(Kind.RAISES, error=first_line(error)))
            return _Failure(variation, args, lambda: Report((leaf,)))
        try:
            judgement = judge_candidate(ours, theirs)
        except PreconditionFailed:
            self._screen.reject(variation)
            return None
        if judgement.report.verdict == "inconclusive":
            if leaves := tuple(self._screen.leaves_beyond_ties(variation, ours, theirs)):
                return _Failure(variation, args, lambda: Report(leaves))
            self._screen.reject(variation)
        if judgement.report.verdict != "fail":
            return None
        return _Failure(variation, args, lambda: explain(judgement, ours, theirs))

    @stage("shrinking")
    def _shrink(self, failure: _Failure) -> _Failure:
        """Shrink by the screen alone, and keep the difference plain enough for its line to be found."""
        least, most_spent = (
            min(self._screen.gap(failure.variation), 10 * _PLAIN_GAP),
            self._spent + _SHRINKING,
        )

        def still_differs(variation: Variation) -> bool:
            is_affordable = self._spent < most_spent or self._screen.has_tried(variation)
            return is_affordable and self._screen.gap(variation) >= least

        smaller = search.shrink(self._space, failure.variation, still_differs)
        return (smaller != failure.variation and self._check(smaller)) or failure


def _prove(runners: list[Runner], scope: Scope) -> Proof:
    """A proof is of the traced programs, so it is tried only if those hold for every input."""
    arrays = {
        path: leaf.name
        for path, leaf in scope.leaves.items()
        if is_tensor(leaf.value) or (is_array(leaf.value) and holds_numbers(leaf.value))
    }
    programs = []
    for role, runner in zip(("candidate", "reference"), runners, strict=True):
        if runner.program is None:
            return Proof(False, obstacle=f"JAX cannot trace the {role} ({runner.obstacle})")
        if runner.is_pytorch:
            return Proof(False, obstacle=f"the {role} is PyTorch code, which may branch on its inputs")
        if fixed := [name for path, name in arrays.items() if path not in runner.program.argument_paths]:
            return Proof(False, obstacle=f"the {role} can be traced only with {fixed[0]} held at its values")
        programs.append(runner.program)
    return prove(*programs)


def _notes_on(proof: Proof, scope: Scope) -> Iterator[Finding]:
    if proof.proved:
        numbers = [x.name for x in scope.leaves.values() if type(x.value) in (bool, int, float, complex)]
        yield Finding(Kind.PROVED, chance=proof.chance, names=numbers)
    else:
        yield Finding(Kind.NOT_PROVED, obstacle=proof.obstacle, differences=list(proof.differences))


def _database_key(name: str | None, sides: tuple[Side, Side], scope: Scope) -> bytes:
    """Name a check by its test, functions and arguments, none of which a mend of the code changes."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    functions = [getattr(x.call.fn, "__qualname__", type(x.call.fn).__qualname__) for x in sides]
    shapes = [(x.name, tuple(getattr(x.value, "shape", ()))) for x in scope.leaves.values()]
    return repr(("parity", test, name, functions, shapes)).encode()
