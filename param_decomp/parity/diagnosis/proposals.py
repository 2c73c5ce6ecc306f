"""Which changes to try in some expressions, drawing on what the reference does near the fault."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ..comparison.tolerances import is_inexact
from .changes import Change, Dial, Namer, Rank
from .constants import can_be_fitted, constant_dials, likely_values, missing_bounds, missing_dials, scalars_of
from .evidence import Evidence
from .expressions import Expression, Expressions
from .layers import Layers
from .nodes import Node
from .slips import slips_in
from .weights import weight_slips

# This many of the reference's constants are tried for each of the candidate's, and this many of its bounds.
_THEIR_CONSTANTS, _THEIR_BOUNDS = 6, 2
_READERS = 3


class Stage(enum.Enum):
    """The ranks of change that are tried together. The commonest slips come first."""

    SETTINGS = (Rank.OPERATION, Rank.FITTED_CONSTANT, Rank.LAYOUT)
    OPERANDS = (Rank.OPERAND,)
    MISSING_STEPS = (Rank.INSERTION, Rank.STAND_IN)


class Proposer:
    """Proposes changes to one candidate. `checkpoint` holds the weights of a PyTorch reference."""

    def __init__(
        self, evidence: Evidence, expressions: Expressions, name: Namer, checkpoint: Mapping[str, np.ndarray]
    ) -> None:
        self._evidence, self._expressions, self._name = evidence, expressions, name
        self._scalars, theirs = scalars_of(evidence.program), evidence.their_stretch
        self._their_ops = [x.op for x in theirs if x.op and x.op.primitive]
        self.their_constants = self._constants_to_try()
        bounding = (x for x in theirs if x.name in ("max", "min", "clamp"))
        self._their_bounds = _constants_in(x for node in bounding for x in node.parents)[:_THEIR_BOUNDS]
        read = {use.name for node in evidence.laboratory.trail.nodes for use in node.uses}
        wanted = (use.name for node in theirs for use in node.uses)
        self._unread = {name: checkpoint[name] for name in wanted if name in checkpoint and name not in read}
        self._layers = Layers(evidence.program, checkpoint, evidence.laboratory.trail.catalogue)

    def guesses(self, expression: Expression, stage: Stage) -> Iterator[Change | Dial]:
        """Yield the changes of one stage, and the numbers to fit, while the budget lasts."""
        has_room = self._evidence.laboratory.budget.has_room
        return itertools.takewhile(lambda _: has_room(), self._guesses(expression, stage))

    def _guesses(self, expression: Expression, stage: Stage) -> Iterator[Change | Dial]:
        for dial in self._dials(expression, stage):
            if can_be_fitted(dial):
                yield dial
            # A fit finds a missing float, whatever the reference writes for it.
            is_listed = stage is Stage.SETTINGS or not is_inexact(dial.dtype)
            yield from map(dial.set_to, likely_values(dial, self.their_constants if is_listed else []))
        yield from (x for x in self._slips(expression, stage) if x.rank in stage.value)

    def _dials(self, expression: Expression, stage: Stage) -> Iterable[Dial]:
        if expression.inner_frames or stage is Stage.OPERANDS:
            return ()
        if stage is Stage.SETTINGS:
            return constant_dials(expression, self._scalars)
        return missing_dials(expression, self._name)

    def _slips(self, expression: Expression, stage: Stage) -> Iterator[Change]:
        yield from self._layers.slips_in(expression, self._expressions, list(self._unread))
        yield from slips_in(expression, self._expressions, self._name, self._their_ops)
        if expression.inner_frames:
            return
        if stage is Stage.MISSING_STEPS:
            yield from missing_bounds(expression, self._their_bounds)
            return
        evidence = self._evidence
        # One expression may read several weights in turn, as in a comprehension.
        ops = {op for x in self._expressions.repeats(expression, True)[:_READERS] for op in x.ops}
        readers = [x for x in evidence.all_values if x.op in ops and not x.is_copied]
        for reader in {x.op: x for x in reversed(readers)}.values():
            yield from weight_slips(
                reader, evidence.program, evidence.laboratory.trail, self._name, self._unread
            )

    def _constants_to_try(self) -> list[float]:
        """List the constants behind the reference's missing values, and others that the candidate lacks."""
        if (frontier := self._evidence.frontier) is None:
            return []
        held = np.array(list(self._scalars.values()), float)
        near = _constants_in(x for node in self._evidence.their_stretch for x in (node, *node.parents))
        every = (*near, *_constants_in(frontier.reference.nodes))
        new = [x for x in every if not np.isclose(x, held, rtol=1e-7, atol=0).any()]
        ordered = [*(x for x in near[:_THEIR_CONSTANTS] if x in new), *near[:3], *new]
        return list(dict.fromkeys(ordered))[:_THEIR_CONSTANTS]


def _constants_in(nodes: Iterable[Node]) -> list[float]:
    scalars = (x for x in nodes if x.is_copied and x.fingerprint.family == (1,))
    return list(dict.fromkeys(float(x.fingerprint.bins[0]) for x in scalars))
