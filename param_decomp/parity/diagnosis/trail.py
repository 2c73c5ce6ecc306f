"""A `Trail`: the record of one run, with a `Node` for every value."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import Keys, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue
from ..comparison.where import aligned_with
from ..engine.arithmetic import Arithmetic
from ..engine.facts import maxima
from ..engine.lanes import Lane, Mode, seeds
from ..engine.rules.table import is_exact_or_cast
from ..engine.rules.widths import unit_roundoff
from ..engine.stepwise import SeenValue, Trip, run_stepwise
from ..noise.samples import COARSE_GAIN, FINE_GAIN
from ..programs.calls import COTANGENT_FOR_ONE, SCALING_BACK
from ..programs.program import Program
from .budget import Budget
from .fingerprints import fingerprint_of, masks_as_infinite
from .iterations import Iteration, iterations_of
from .nodes import Node
from .uses import WeightTracker

# The noisy lanes beside lane 0. Fingerprints pool the noise of many elements, so a few are enough.
_NOISY_LANES = 4
# A node and its fingerprint's three arrays of 32 numbers take about this much.
_NODE_BYTES = 2048
# The seconds that it takes to compute and record one lane of a value, and each of its elements.
_LANE_WORK, _ELEMENT_WORK = 8e-5, 1.2e-8
# No loop is cut short before this many values, which take a tenth of a second.
_LEAST_NODES = 1000
_WEIGHT_OF_WHILE = 8


class Reach(NamedTuple):
    """How far a run is recorded: until a loop has made so many trips, or so many elements are computed."""

    trips: float = math.inf
    elements: float = math.inf


@dataclasses.dataclass(frozen=True)
class Trail:
    """The values of a run in order, and the outputs among them. One that was cut short has no outputs."""

    nodes: list[Node]
    outputs: dict[Path, Node]
    values: dict[Path, Any]
    is_coarse: bool  # Whether any of its noise is that of half precision.
    # Each `stop_gradient`, except that on the maximum which a softmax subtracts to stay in range.
    stops: list[Node]
    catalogue: Catalogue  # The weights that its nodes' uses refer to.
    held_bytes: int = 0
    is_cut_in_loop: bool = False  # Whether it was cut short for its trips, and not for its elements.
    # For a trail from a pin: its iterations, and the position before which no value is left out.
    stored_iterations: dict[Node, Iteration] | None = None
    complete_until: int | None = None
    # What its backward pass started from, where a scalar's cotangent stands for 1.
    cotangent_for_one: float = COTANGENT_FOR_ONE

    @functools.cached_property
    def iterations(self) -> dict[Node, Iteration]:
        return iterations_of(self.nodes) if self.stored_iterations is None else self.stored_iterations


class _OutOfReach(Exception):
    """A run has been recorded as far as was asked."""


def trail_of(
    program: Program,
    arithmetic: Arithmetic,
    budget: Budget,
    catalogue: Catalogue,
    for_pin: bool = False,
    reach: Reach | None = None,
) -> Trail:
    """Run a program one operation at a time, and record its values.

    In a noisy arithmetic the fingerprints carry their noise. Set `for_pin` if the trail goes into a pin, or
    is compared with one from there.
    """
    recorder = _Recorder(program, arithmetic, budget, catalogue, for_pin, reach or Reach())
    lane, noise, outputs = None, arithmetic.noise, {}
    if noise:
        # Lane 0 has no noise. The others replay its decisions, so that their values stay comparable with it.
        is_noisy = np.arange(_NOISY_LANES + 1, dtype=np.float32).clip(max=1)
        modes = np.outer(is_noisy, np.full(len(noise.decisions), Mode.REPLAY)).astype(np.int8)
        lane = Lane(seeds(0, _NOISY_LANES + 1), is_noisy * FINE_GAIN, is_noisy * COARSE_GAIN, modes)
    with contextlib.suppress(_OutOfReach):
        results = run_stepwise(program, arithmetic, lane, recorder.record, use_numpy=True)
        outputs = dict(zip(program.names, results, strict=True))
    shifts = maxima(program.block)
    return Trail(
        recorder.nodes,
        {path: output.annotation for path, output in outputs.items()},
        {path: output.value for path, output in outputs.items()},
        bool(noise and noise.facts.coarse),
        [node for node in recorder.nodes if node.name == "stop_gradient" and node.var not in shifts],
        catalogue,
        recorder.held_bytes,
        recorder.is_long,
    )


def _trips_made(trip: Trip) -> int:
    """Count a loop's trips against a `Reach`. A solver's are all alike, where a scan's layers differ."""
    return trip.number * (_WEIGHT_OF_WHILE if trip.loop.name == "while" else 1)


def compared_elements(value: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Return a computed value as it is compared: a mask's fill is minus infinity, and padding is zero."""
    return _without_padding(masks_as_infinite(value), masks)


class _Recorder:
    """The watcher of a run, which makes a node of each value."""

    def __init__(
        self,
        program: Program,
        arithmetic: Arithmetic,
        budget: Budget,
        catalogue: Catalogue,
        for_pin: bool,
        reach: Reach,
    ) -> None:
        self.nodes: list[Node] = []
        self.held_bytes = self._elements = 0
        self.is_long = False
        self._masks, self._noise, self._budget = program.masks, arithmetic.noise, budget
        self._for_pin, self._reach = for_pin, reach
        operands = {var for op in program.block.walk() if not is_exact_or_cast(op) for var in op.inputs}
        self._tracker = WeightTracker(catalogue, operands) if catalogue.hashes else None

    def record(self, seen: SeenValue) -> Node:
        op, var, parents = seen.op, seen.var, seen.parents
        if op and op.name == "mul" and op.scope == SCALING_BACK:
            unscaled: Node = parents[0]
            return unscaled
        is_copied = (op is None or is_exact_or_cast(op)) and all(parent.is_copied for parent in parents)
        self._account_for(seen, is_copied)
        host = to_host(seen.value)
        array = host.data if isinstance(host, Keys) else host
        # Inputs and a scan's rows are mostly weights, which hold no mask and would take long to search.
        is_searched = op is not None and op.name != "scan"
        elements = (compared_elements if is_searched else _without_padding)(array, self._masks)
        lanes = seen.noisy_values if is_inexact(array.dtype) else ()
        noisy_values = [_without_padding(lane, self._masks) for lane in lanes]
        noise, unit = self._noise, 0.0
        is_coarse = noise is not None and var in noise.facts.coarse
        if is_inexact(dtype := var.dtype if is_coarse else array.dtype):
            unit = min(unit_roundoff(dtype), noise.coarsest if noise else math.inf)
        gain = COARSE_GAIN if is_coarse else FINE_GAIN
        fingerprint = fingerprint_of(elements, unit, noisy_values, gain, is_copied, self._for_pin)
        depth = 1 + max((parent.depth for parent in parents), default=-1)
        node = Node(op, var, parents, seen.trips, fingerprint, is_copied, len(self.nodes), depth)
        # A view of an input takes no memory of its own.
        size = 0 if op is None or (is_copied and not array.flags.owndata) else array.nbytes
        if self._budget.try_spend(size):
            self.held_bytes += size
            # A view would keep the noisy lanes alive too.
            node.value = array.copy() if noisy_values else seen.value
            node.elements = node.value if elements is seen.value else elements
        if self._tracker and is_copied:
            self._tracker.note_copy(node, op, var, host, parents, fingerprint)
        elif self._tracker and op and not op.bodies:
            node.uses = self._tracker.uses(op, parents)
        self.nodes.append(node)
        return node

    def _account_for(self, seen: SeenValue, is_copied: bool) -> None:
        size = 0 if is_copied else seen.var.size
        self._elements += size
        self.is_long = len(self.nodes) > _LEAST_NODES and any(
            _trips_made(x) >= self._reach.trips for x in seen.trips
        )
        if self.is_long or self._elements > self._reach.elements:
            raise _OutOfReach
        self.held_bytes += _NODE_BYTES
        self._budget.spend(_NODE_BYTES)
        self._budget.work += (1 + len(seen.noisy_values)) * (_LANE_WORK + _ELEMENT_WORK * size)


def _without_padding(value: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    """Apply the `where=` mask to a value whose leading axes are the masked ones, apart or flattened.

    The two sides may hold any garbage at padded positions, long before their outputs.
    """
    for form in (form for mask in masks if mask.size > 1 for form in (mask, mask.reshape(-1))):
        if (aligned := aligned_with(form, value.shape)) is not None:
            return np.where(aligned, value, value.dtype.type(0))
    return value
