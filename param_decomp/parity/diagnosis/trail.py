"""A `Trail`: a fingerprint of every value of a run, with the values that each was made from."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..comparison.host import Keys, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import Arithmetic
from ..engine.lanes import Lane, Mode, seeds
from ..engine.rules.rule import Kind
from ..engine.rules.table import kind_of
from ..engine.rules.widths import unit_roundoff
from ..engine.stepwise import Sighting, Trip, run_stepwise
from ..noise.samples import COARSE_GAIN, FINE_GAIN
from ..programs.program import Op, Program, Var
from .budget import Budget
from .fingerprints import Fingerprint, fingerprint, masks_as_infinite

# The noisy lanes beside the clean one. Fingerprints pool the noise of many elements, so a few are enough.
_TWINS = 4
# A node and its fingerprint's three arrays of 32 numbers take about this much.
_NODE_BYTES = 2048


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a run. Inputs and constants have no `op`."""

    op: Op | None
    var: Var
    parents: list["Node"]
    trips: tuple[Trip, ...]
    print: Fingerprint
    is_copied: bool  # It only moves inputs and constants, as a slice of the weights does.
    position: int  # In the order of the run.
    depth: int  # The length of the longest path to it from an input.
    kept: np.ndarray | None  # The value itself, while the budget has room.

    @property
    def name(self) -> str:
        return self.op.name if self.op else "input"


@dataclasses.dataclass(frozen=True)
class Trail:
    """Every value of a run in order, and the outputs among them."""

    program: Program
    nodes: list[Node]
    outputs: dict[Path, Node]
    values: dict[Path, Any]


def trail_of(program: Program, arithmetic: Arithmetic, budget: Budget) -> Trail:
    """Run a program one operation at a time. In a noisy arithmetic its fingerprints carry their noise."""
    nodes: list[Node] = []
    noise = arithmetic.noise

    def note(seen: Sighting) -> Node:
        budget.spend(_NODE_BYTES)
        op, var, host = seen.op, seen.var, to_host(seen.value)
        array = host.data if isinstance(host, Keys) else host
        only_moves = (
            op is None or bool(op.bodies) or kind_of(op) is Kind.EXACT or op.name == "convert_element_type"
        )
        is_copied = only_moves and all(parent.is_copied for parent in seen.parents)
        if op is not None and op.name != "scan":  # A scan's rows are weights, which take long to read.
            array = masks_as_infinite(array)
        twins = seen.twins if is_inexact(array.dtype) else ()
        is_coarse = noise is not None and var in noise.facts.coarse
        dtype = var.dtype if is_coarse else array.dtype
        unit = min(unit_roundoff(dtype), noise.coarsest if noise else math.inf) if is_inexact(dtype) else 0.0
        mark = fingerprint(array, unit, twins, COARSE_GAIN if is_coarse else FINE_GAIN, is_copied)
        keep = mark.family[0] > 1 and is_inexact(array.dtype) and (op is None or budget.spares(array.nbytes))
        depth = 1 + max((parent.depth for parent in seen.parents), default=-1)
        kept = (array.copy() if len(twins) else array) if keep else None  # A view would keep the twins too.
        nodes.append(Node(op, var, seen.parents, seen.trips, mark, is_copied, len(nodes), depth, kept))
        return nodes[-1]

    lane = None
    if noise:
        is_twin = np.arange(_TWINS + 1, dtype=np.float32).clip(max=1)
        modes = np.outer(is_twin, np.full(len(noise.decisions), Mode.REPLAY)).astype(np.int8)
        lane = Lane(seeds(0, _TWINS + 1), is_twin * FINE_GAIN, is_twin * COARSE_GAIN, modes)
    with np.errstate(all="ignore"):
        outputs = dict(zip(program.names, run_stepwise(program, arithmetic, lane, note), strict=True))
    marks, values = ({path: getattr(x, part) for path, x in outputs.items()} for part in ("mark", "value"))
    return Trail(program, nodes, marks, values)
