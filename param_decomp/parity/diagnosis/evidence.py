"""The `Evidence` on one candidate: its trail, how far that agrees with the reference, and where they part."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue
from ..engine.arithmetic import PLAIN, Arithmetic, noisy, wide
from ..engine.rules.widths import FLOAT32
from ..programs import moves
from ..programs.edits import set_constants
from ..programs.program import Program
from .budget import Budget
from .experiments import Laboratory, outputs_of
from .frontier import Frontier, Parting
from .goal import Goal, Outputs, distance
from .nodes import Node, descendants, site_of, walk_back
from .splices import find_parting
from .trail import Reach, Trail, trail_of

# Runs are first recorded this far, and then so many times further each time, until the fault shows.
_FIRST_REACH, _FURTHER = Reach(trips=16, elements=4e6), 6
# Without a parting, this many of the first wrong values stand for its stretch.
_FIRST_VALUES = 30
# A step that belongs before the first wrong value may stand among this many after it.
_LATER_VALUES = 16
# A relative error below this may be rounding, on inputs whose noise was not measured.
_ROUNDING_AT_MOST = 1e-3
# These can hardly be wrong in a program that runs.
_IDLE = moves.COPIES | moves.CASTS | {"broadcast_in_dim", "squeeze"}


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """There is no `frontier` if the reference gives only its outputs."""

    program: Program
    laboratory: Laboratory
    residual: np.ndarray
    frontier: Frontier | None
    parting: Parting | None

    @functools.cached_property
    def stretch(self) -> list[Node]:
        """Return the candidate's values that may hold the fault, the likeliest first."""
        return self._stretch(0)

    @functools.cached_property
    def their_stretch(self) -> list[Node]:
        return self._stretch(1)

    @functools.cached_property
    def near_values(self) -> list[Node]:
        """Order the stretch by suspicion, with the right values after which an operation may be missing."""
        if (frontier := self.frontier) is None:
            return []
        is_moved = self.parting and not frontier.is_wrong(self.parting.ours)
        onsets = [x for x in self.stretch if frontier.is_onset(x) and site_of(x) not in frontier.cleared]
        # Data that goes wrong says more than a mask or a table that the reference has in another form.
        heads = self.stretch[:1] if is_moved else [x for x in onsets if x in frontier.data][:2] or onsets[:2]
        likeliest = [x for head in heads or self.stretch[:1] for x in self._around(head, frontier)]
        if self.parting and self.parting.ours in frontier.settled:
            likeliest += self._misplaced(self.parting.ours, frontier)
        ends = [self.laboratory.trail.outputs.get(path) for path in self.laboratory.goal.failing]
        agreed = frontier.last_agreed(self.stretch) or list(filter(None, ends))
        # A right value may have come from a wrong weight, and a scalar may be right for another trip.
        weights = walk_back(
            (x for node in agreed for x in node.parents), lambda x: not x.is_computed or x.var.size == 1
        )
        # A step that is done twice looks right where it is done first.
        earlier = [x for node in agreed[:1] for parent in node.parents for x in (parent, *parent.parents)]
        # Values in another order than the reference's may have been wrong for a while.
        shuffled = walk_back(agreed[:2], lambda x: not (x.is_computed and frontier.matcher.in_place(x)))[::-1]
        earlier += [x for node in shuffled[:_FIRST_VALUES] for x in (node, *node.parents)]
        later = descendants(self.stretch[0], frontier.wrong)[:_LATER_VALUES] if self.stretch else []
        nearest = [*likeliest, *self.stretch[:4], *agreed[:2]]
        nearest += [
            x for node in filter(_changes_nothing, agreed[:2]) for x in self._misplaced(node, frontier)
        ]
        return list(
            dict.fromkeys(
                [
                    *nearest,
                    *self.stretch[:_FIRST_VALUES],
                    *later,
                    *self.stretch,
                    *agreed,
                    *earlier,
                    *weights[::-1],
                ]
            )
        )

    def _misplaced(self, node: Node, frontier: Frontier) -> list[Node]:
        """Return the masks, indices and moves behind a value that has the elements of one of the reference's.

        It does not stand for that one, so it vouches for none of them. The wrong ones come first.
        """
        behind = walk_back(
            node.parents, lambda x: not (x in frontier.settled and x in frontier.data) or _changes_nothing(x)
        )
        arrays = [x for x in reversed(behind) if x.var.size > 1 and x.name not in _IDLE]
        arrays = [x for x in arrays if not frontier.matcher.in_place(x)]
        return sorted(arrays, key=lambda x: not frontier.is_onset(x) and frontier.matcher.agrees(x))[
            :_FIRST_VALUES
        ]

    def _around(self, head: Node, frontier: Frontier) -> list[Node]:
        """Return a wrong value, the steps to it that the reference lacks, and the last right value."""
        before, shown = frontier.stretch(head)[1:], self.parting and self.parting.ours
        if self.parting and self.parting.ours in head.parents:
            before = frontier.stretch(self.parting.ours)
        strange = [
            x
            for x in before
            if x.var.size > 1 and x.name not in _IDLE and (x is shown or not frontier.matcher.in_place(x))
        ]
        is_shown = (self.parting and self.parting.ours in before) or frontier.has_counterpart(head)
        new = {x for x in strange if frontier.reads_new_table(x) or (frontier.is_wrong(x) and x.is_computed)}
        earliest = sorted(
            strange if is_shown else [], key=lambda x: (x not in new, not frontier.is_wrong(x), x.position)
        )
        lines = list(dict.fromkeys(x.op and x.op.source for x in earliest))[:2]
        first = [x for x in earliest if (x.op and x.op.source) in lines]
        return [
            *first,
            head,
            *strange[:3],
            *(frontier.last_agreed(before) or frontier.last_agreed([head]))[:1],
        ]

    @functools.cached_property
    def all_values(self) -> list[Node]:
        """Return every value that the failing outputs depend on, the likeliest first."""
        trail, frontier = self.laboratory.trail, self.frontier
        ends = (
            [trail.outputs[path] for path in self.laboratory.goal.failing] if trail.outputs else trail.nodes
        )
        first = frontier.first_values(frontier.wrong, len(frontier.wrong)) if frontier else []
        rest = [*(frontier.wrong if frontier else ()), *walk_back(ends, lambda _: True)]
        return list(dict.fromkeys([*self.near_values, *first, *rest]))

    def _stretch(self, side: int) -> list[Node]:
        if (frontier := self.frontier) is None:
            return []
        nodes = (frontier.wrong, frontier.missing)[side]
        if self.parting is None:
            first = frontier.first_values(nodes, _FIRST_VALUES) or nodes[::-1]
            return list(dict.fromkeys([*first, *(x for node in first for x in frontier.stretch(node))]))
        last = self.parting[side]
        # A right value in the wrong place was misplaced on its way there, or by the operation that reads it.
        readers = [] if frontier.is_wrong(last) else [x for x in nodes if last in x.parents]
        return list(
            dict.fromkeys(
                [*readers[:1], *frontier.stretch(last), *(x for y in readers for x in frontier.stretch(y))]
            )
        )


def _changes_nothing(node: Node) -> bool:
    """Return whether a value equals one of its operands, as when a term is all zeros."""
    return any(np.array_equal(node.fingerprint.bins, x.fingerprint.bins) for x in node.parents)


class Examiner:
    """Gathers the evidence on a candidate, and on each edit of it that is kept.

    If `is_widened`, the programs run with their narrow floats held in float32, and are compared by its noise.
    """

    def __init__(self, reference: Program | Trail | None, is_widened: bool, budget: Budget) -> None:
        self.reference, self.budget, self._is_widened = reference, budget, is_widened
        self.arithmetic: Arithmetic = wide(32) if is_widened else PLAIN
        weights = reference.weights if isinstance(reference, Program) else {}
        self._catalogue = reference.catalogue if isinstance(reference, Trail) else Catalogue.of(weights)
        self._reach, self._theirs = _FIRST_REACH, reference if isinstance(reference, Trail) else None
        self._held_bytes, self._compiled = 0, set[Any]()

    def trail_of(self, candidate: Program) -> Trail:
        """Record a candidate's run. The memory of the one before counts no longer."""
        self.budget.release(self._held_bytes)
        is_pinned = isinstance(self.reference, Trail)
        trail = trail_of(candidate, self.arithmetic, self.budget, self._catalogue, is_pinned, self._reach)
        self._held_bytes = trail.held_bytes
        return trail

    def examine(self, candidate: Program, trail: Trail, goal: Goal, residual: np.ndarray) -> Evidence:
        """Compare a candidate's trail with the reference's, recording more of both until the fault shows."""
        while True:
            if self._theirs is None and isinstance(self.reference, Program):
                self._theirs = noisy_trail(
                    self.reference, self._is_widened, self.budget, self._catalogue, reach=self._reach
                )
            frontier = Frontier(trail, self._theirs, goal.failing) if self._theirs else None
            laboratory = Laboratory(candidate, self.arithmetic, trail, frontier, goal, self.budget)
            parting = find_parting(laboratory, frontier) if frontier else None
            if parting or not self._reach_further(trail):
                break
            trail = self.trail_of(candidate)
        return Evidence(candidate, laboratory, residual, frontier, parting)

    def holds_for_other_inputs(self, candidate: Program, edited: Program) -> bool:
        """Return False if an edit no longer helps when the arguments' elements are shuffled."""
        if not isinstance(reference := self.reference, Program):
            return True
        theirs = dict(zip(reference.argument_paths, reference.inputs, strict=False))
        shuffled, rng = {}, np.random.default_rng(0)
        for path, value in zip(edited.argument_paths, edited.inputs, strict=False):
            if is_inexact(value.dtype) and path in theirs and np.array_equal(value, theirs[path]):
                shuffled[path] = rng.permutation(np.ravel(value)).reshape(np.shape(value))
        try:
            before, after, wanted = (self.outputs_on(x, shuffled) for x in (candidate, edited, reference))
            errors = [distance(x, wanted) for x in (before, after)]
        except Exception:  # A program may refuse such arguments.
            return True
        return not errors[1] > max(errors[0] / 4, _ROUNDING_AT_MOST)

    def outputs_on(self, program: Program, arguments: Mapping[Path, np.ndarray]) -> Outputs:
        """Run a program with other values for some of its arguments."""
        given = zip(program.argument_paths, program.block.inputs, strict=False)
        values = {var: arguments[path] for path, var in given if path in arguments}
        return outputs_of(set_constants(program, values), self.arithmetic, self.budget, self._compiled)

    def _reach_further(self, ours: Trail) -> bool:
        """Extend the trails that were cut short, unless that is within a loop and costs too much."""
        cut = [x for x in (ours, self._theirs) if x and not x.outputs]
        in_loop = any(x.is_cut_in_loop for x in cut)
        if not cut or not self._theirs or (in_loop and not self.budget.has_room(1 / _FURTHER)):
            return False
        trips, elements = self._reach
        self._reach = Reach(trips * _FURTHER, elements) if in_loop else Reach(trips, elements * _FURTHER)
        if not self._theirs.outputs:
            self.budget.release(self._theirs.held_bytes)
            self._theirs = None
        return True


def noisy_trail(
    reference: Program,
    is_widened: bool,
    budget: Budget,
    catalogue: Catalogue,
    for_pin: bool = False,
    reach: Reach | None = None,
) -> Trail:
    """Record a reference's trail, with float32's noise alone if it `is_widened`."""
    arithmetic = noisy(reference.block, FLOAT32 if is_widened else math.inf)
    return trail_of(reference, arithmetic, budget, catalogue, for_pin, reach)
