"""A `Trail`: the record of one run, made within a `Budget`.

It has a `Node` for every value, with its fingerprint and the values that it was made from. Its
`iterations` tell which trip of which loop each belongs to.
"""

import ast
import collections
import dataclasses
import functools
import linecache
import math
import time
from collections.abc import Callable, Iterable, Sequence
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
from ..engine.rules.table import is_exact, is_exact_or_cast
from ..engine.rules.widths import unit_roundoff
from ..engine.stepwise import SeenValue, Trip, run_stepwise
from ..noise.samples import COARSE_GAIN, FINE_GAIN
from ..programs.calls import COTANGENT_FOR_ONE, SCALING_BACK
from ..programs.program import Op, Program, Var
from ..programs.source import Source
from .fingerprints import Fingerprint, fingerprint_of, masks_as_infinite
from .uses import WeightTracker, WeightUse

# The noisy lanes beside lane 0. Fingerprints pool the noise of many elements, so a few are enough.
_NOISY_LANES = 4
# A node and its fingerprint's three arrays of 32 numbers take about this much.
_NODE_BYTES = 2048


class OverBudget(Exception):
    """Locating gave up. The message says which limit to raise."""


@dataclasses.dataclass
class Budget:
    """The time and memory that locating may take. Its clock starts when it is created."""

    seconds: float
    megabytes: float
    keeps_values: bool = True
    _start: float = dataclasses.field(default_factory=time.monotonic)
    _spent: float = 0.0

    def spend(self, size: int = 0) -> None:
        """Account for `size` bytes that must be held. Raise `OverBudget` if time or memory has run out."""
        self._spent += size
        if time.monotonic() - self._start > self.seconds:
            raise OverBudget(f"it took over {self.seconds:g} s; raise locate_seconds in [tool.parity]")
        if self._spent > self.megabytes * 2**20:
            raise OverBudget(f"it took over {self.megabytes:g} MB; raise locate_megabytes in [tool.parity]")

    def try_spend(self, size: int) -> bool:
        """Account for `size` optional bytes and return True, unless that passes half of the memory."""
        if not self.keeps_values or self._spent + size > self.megabytes * 2**19:
            return False
        self._spent += size
        return True


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a run. Inputs and constants have no `op`."""

    op: Op | None
    var: Var
    parents: list["Node"]
    trips: tuple[Trip, ...]
    fingerprint: Fingerprint
    is_copied: bool  # It only moves inputs and constants, as a slice of the weights does.
    position: int  # In the order of the run.
    depth: int  # The length of the longest path to it from an input.
    value: np.ndarray | None  # The value itself, while the budget has room.
    uses: tuple[WeightUse, ...] = ()  # The weights that its operation reads.
    is_weight: bool = False  # Whether it holds values of a checkpoint.

    @property
    def name(self) -> str:
        return self.op.name if self.op else "input"

    @property
    def is_exact(self) -> bool:
        return self.op is not None and is_exact(self.op)

    @property
    def is_backward(self) -> bool:
        return self.op is not None and self.op.is_backward


@dataclasses.dataclass(frozen=True)
class Trail:
    """The values of a run in order, and the outputs among them."""

    nodes: list[Node]
    outputs: dict[Path, Node]
    values: dict[Path, Any]
    is_coarse: bool  # Whether any of its noise is that of half precision.
    iterations: dict[Node, "Iteration"]
    # Each `stop_gradient`, except that on the maximum which a softmax subtracts to stay in range.
    stops: list[Node]
    catalogue: Catalogue  # The weights that its nodes' uses refer to.
    # For a trail from a pin, the position before which no value is left out.
    complete_until: int | None = None
    # What its backward pass started from, where a scalar's cotangent stands for 1.
    cotangent_for_one: float = COTANGENT_FOR_ONE


def trail_of(
    program: Program, arithmetic: Arithmetic, budget: Budget, catalogue: Catalogue, for_pin: bool = False
) -> Trail:
    """Run a program one operation at a time, and record its values.

    In a noisy arithmetic the fingerprints carry their noise. Set `for_pin` if the trail goes into a pin, or
    is compared with one from there.
    """
    nodes: list[Node] = []
    noise = arithmetic.noise
    operands = {var for op in program.block.walk() if not is_exact_or_cast(op) for var in op.inputs}
    tracker = WeightTracker(catalogue, operands)

    def record_value(seen: SeenValue) -> Node:
        if seen.op and seen.op.name == "mul" and seen.op.scope == SCALING_BACK:
            unscaled: Node = seen.parents[0]
            return unscaled
        budget.spend(_NODE_BYTES)
        op, var, host = seen.op, seen.var, to_host(seen.value)
        array = host.data if isinstance(host, Keys) else host
        is_copied = (op is None or is_exact_or_cast(op)) and all(parent.is_copied for parent in seen.parents)
        # Inputs and a scan's rows are mostly weights, which hold no mask and would take long to search.
        if op is not None and op.name != "scan":
            array = masks_as_infinite(array)
        noisy_values = seen.noisy_values if is_inexact(array.dtype) else ()
        if (mask := _mask_for(array, program.masks)) is not None:
            array = np.where(mask, array, array.dtype.type(0))
            noisy_values = [np.where(mask, x, 0) for x in noisy_values]
        is_coarse = noise is not None and var in noise.facts.coarse
        dtype = var.dtype if is_coarse else array.dtype
        unit = min(unit_roundoff(dtype), noise.coarsest if noise else math.inf) if is_inexact(dtype) else 0.0
        fingerprint = fingerprint_of(
            array, unit, noisy_values, COARSE_GAIN if is_coarse else FINE_GAIN, is_copied, for_pin
        )
        keep = not fingerprint.is_checksum and (op is None or budget.try_spend(array.nbytes))
        depth = 1 + max((parent.depth for parent in seen.parents), default=-1)
        # A view would keep the noisy lanes alive too.
        kept = (array.copy() if len(noisy_values) else array) if keep else None
        nodes.append(Node(op, var, seen.parents, seen.trips, fingerprint, is_copied, len(nodes), depth, kept))
        if catalogue.hashes and is_copied:
            nodes[-1].is_weight = tracker.note_copy(nodes[-1], op, var, host, seen.parents, fingerprint)
        elif catalogue.hashes and op and not op.bodies:
            nodes[-1].uses = tracker.uses(op, seen.parents)
        return nodes[-1]

    lane = None
    if noise:
        # Lane 0 has no noise. The others replay its decisions, so that their values stay comparable with it.
        is_noisy = np.arange(_NOISY_LANES + 1, dtype=np.float32).clip(max=1)
        modes = np.outer(is_noisy, np.full(len(noise.decisions), Mode.REPLAY)).astype(np.int8)
        lane = Lane(seeds(0, _NOISY_LANES + 1), is_noisy * FINE_GAIN, is_noisy * COARSE_GAIN, modes)
    with np.errstate(all="ignore"):
        results = run_stepwise(program, arithmetic, lane, record_value, use_numpy=True)
    outputs = dict(zip(program.names, results, strict=True))
    output_nodes = {path: output.annotation for path, output in outputs.items()}
    values = {path: output.value for path, output in outputs.items()}
    shifts = maxima(program.block)
    stops = [node for node in nodes if node.name == "stop_gradient" and node.var not in shifts]
    return Trail(
        nodes, output_nodes, values, bool(noise and noise.facts.coarse), _iterations(nodes), stops, catalogue
    )


def _mask_for(value: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the `where=` mask for a value whose leading axes are the masked ones, apart or flattened.

    The two sides may hold any garbage at padded positions, long before their outputs.
    """
    forms = (form for mask in masks if mask.size > 1 for form in (mask, mask.reshape(-1)))
    return next((mask for form in forms if (mask := aligned_with(form, value.shape)) is not None), None)


def walk_back(starts: Iterable[Node], through: Callable[[Node], bool]) -> list[Node]:
    """Return the computed values that `starts` reach by walking back while `through` holds, in run order."""
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        node = stack.pop()
        if node.op is not None and node not in found and through(node):
            found.add(node)
            stack += node.parents
    return sorted(found, key=lambda node: node.position)


class Iteration(NamedTuple):
    """Trip `number` of `total`, from 0."""

    loop: Source | None
    number: int
    total: int


def _iterations(nodes: list[Node]) -> dict[Node, Iteration]:
    """Return each value's trip of the outermost scan or while loop, or else of the outermost Python loop."""
    counts: dict[Op, int] = {}
    for node in nodes:
        if node.trips:
            loop, number = node.trips[0]
            # A while loop's last test belongs to a trip that never runs.
            counts[loop] = max(counts.get(loop, 0), number + (loop.name == "scan"))
    unrolled: dict[tuple[Source, bool], list[Op]] = collections.defaultdict(list)
    for op in dict.fromkeys(node.op for node in nodes if node.op and not node.trips):
        if header := next(filter(None, map(_loop_around, reversed(op.stack))), None):
            unrolled[header, op.is_backward].append(op)
    trips: dict[Op, Iteration] = {}
    for (header, backward), ops in unrolled.items():
        trips |= _python_trips(header, ops[::-1] if backward else ops)

    found: dict[Node, Iteration] = {}
    for node in nodes:
        if node.trips:
            loop, number = node.trips[0]
            found[node] = Iteration(loop.source, number, counts[loop])
        elif node.op in trips:
            found[node] = trips[node.op]
    return found


def _python_trips(header: Source, ops: list[Op]) -> dict[Op, Iteration]:
    """Infer which trip of a Python loop each operation belongs to.

    Tracing leaves no sign of such a loop, but most expressions in it run once on each trip.
    """

    def place(op: Op) -> list[tuple[int, int]]:
        return [(line.line, line.offset) for line in reversed(op.stack)]

    expressions: dict[object, list[Op]] = collections.defaultdict(list)
    for op in ops:
        expressions[op.name, *place(op)].append(op)
    repeats = collections.Counter(len(uses) for uses in expressions.values())
    # The number of trips is the commonest count of repeats, unless an inner loop makes that a multiple of
    # it. So the least count is taken that divides it and is at least a quarter as common.
    common = [n for n, often in repeats.items() if n > 1 and often >= max(repeats.values()) / 4]
    if not common:
        return {}
    most = max(common, key=lambda n: (repeats[n], -n))
    count = min(n for n in common if most % n == 0)
    numbers = {
        op: i * count // len(uses)
        for uses in expressions.values()
        if len(uses) % count == 0
        for i, op in enumerate(uses)
    }
    # An expression that runs on some trips only belongs with the one before it, unless the loop went round.
    last: Op | None = None
    for op in ops:
        if op in numbers:
            last = op
        else:
            numbers[op] = min(numbers[last] + (place(op) < place(last)), count - 1) if last else 0
    return {op: Iteration(header, number, count) for op, number in numbers.items()}


def _loop_around(line: Source) -> Source | None:
    for first, last in _loop_spans("".join(linecache.getlines(line.file))):
        if first <= line.line <= last:
            return Source(line.file, first, linecache.getline(line.file, first).strip())
    return None


@functools.lru_cache(maxsize=32)
def _loop_spans(code: str) -> list[tuple[int, int]]:
    """Return the first and last lines of each loop statement, outermost first."""
    try:
        statements = ast.walk(ast.parse(code))
    except (SyntaxError, ValueError):
        return []
    return [(s.lineno, s.end_lineno or s.lineno) for s in statements if isinstance(s, ast.For | ast.While)]
