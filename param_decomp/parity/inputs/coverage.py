"""Watching runs of a program: which way its comparisons go, and whether its indices stay in range."""

import dataclasses
import enum
import math
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import PLAIN
from ..engine.stepwise import SeenValue, run_stepwise
from ..programs import moves
from ..programs.program import Op, Program
from ..programs.source import Source, is_librarys
from .edges import DECISIONS, Edges, Operand

_ORDERS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
# A clip is read as the comparison that is true where it changes its operand.
_CLIPS = {"max": np.less, "min": np.greater}
_MOVES = moves.LAYOUT_CHANGES | moves.LABELS | moves.SELECTS
# JAX's own functions compare too, to guard their corners. A line that spells none of these made none itself.
_WRITTEN = re.compile(r"[<>]|clip|clamp|maximum|minimum|relu|\btri[lu]\b|less|greater|window")
_WRITTEN_SIGN_TEST = re.compile(r"<\s*0\b")
# A row whose largest score is under this has every entry masked. The mildest fill in use is -10,000.
_FILL = -9e3
_WITH_LANDMARKS = {"eq", "ne", "rem", "div", "sub", *_ORDERS, *_CLIPS}
# The integers around a constant that take a test of them both ways, with the argument on the left.
_AROUND = {
    "eq": [0],
    "ne": [0],
    "lt": [-1, 0],
    "ge": [-1, 0],
    "le": [0, 1],
    "gt": [0, 1],
    "max": [-1],
    "min": [1],
}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
# A library's threshold outside this range is a guard, such as an epsilon or the largest step count.
_LEAST_SETTING, _MOST_SETTING = 1e-5, 1e9


class Undefined(enum.Enum):
    """A way in which a run leaves what its program was written for."""

    INDEX = enum.auto()  # It is out of range.
    NEGATIVE_INDEX = enum.auto()
    REPEATED_INDEX = enum.auto()  # Two writes go to one place, and XLA leaves open which wins.
    BROKEN_PROMISE = enum.auto()  # The same, where the program said that none would.
    POSITION = enum.auto()  # A label or a length is beyond the positions that it is compared with.
    MASKED_ROW = enum.auto()


class _Flow(NamedTuple):
    """A value and where it comes from."""

    value: Any
    sources: int = 0  # One bit for each of the function's own inputs.
    is_copy: bool = False  # Whether it only moves the values of one of those.
    axis: int = 0  # The length of the longest axis whose positions it is computed from.


@dataclasses.dataclass
class Comparison:
    """One comparison or clip in the source, over all its elements, trips and runs.

    `value` is the one that has come nearest to its `threshold`, and `paths` are the arguments behind it.
    """

    source: Source
    is_clip: bool
    is_integer: bool
    outcomes: set[bool] = dataclasses.field(default_factory=set)
    value: float = np.inf
    threshold: float = 0.0
    # Whether reaching the threshold is enough to change the outcome, or it must be passed.
    turns_at_threshold: bool = False
    paths: tuple[Path, ...] = ()
    axis: int = 0

    @property
    def is_one_sided(self) -> bool:
        return len(self.outcomes) == 1 and bool(np.isfinite(self.value))

    @property
    def is_written(self) -> bool:
        """Whether someone wrote it as a setting, and it is no guard inside JAX or a library."""
        is_guard = is_librarys(self.source.file) and not _LEAST_SETTING < abs(self.threshold) < _MOST_SETTING
        return bool(_WRITTEN.search(self.source.text.partition("#")[0].replace("->", ""))) and not is_guard

    @property
    def size_to_reach(self) -> int:
        """For a comparison of positions, the length at which their differences would turn it; else 0."""
        if self.paths or not (self.axis and self.is_integer):
            return 0
        return self.axis + int(abs(self.threshold - self.value)) + (not self.turns_at_threshold)

    def describe(self) -> str:
        """Say which way it went, and what would turn it."""
        words = ("never clips", "always clips") if self.is_clip else ("is always false", "is always true")
        outcome = words[True in self.outcomes]
        if self.size_to_reach:
            return f"{outcome}; an axis of {self.size_to_reach} in place of {self.axis} would reach it"
        return f"{outcome}; the nearest value is {self.value:.3g}, against {self.threshold:.3g}"


class Coverage:
    """What the watched runs of one side have shown."""

    def __init__(self) -> None:
        self.comparisons: dict[Hashable, Comparison] = {}
        # The arguments that are tested against a constant or taken from 1, as a mask would be.
        self.tested: set[Path] = set()
        # The constants for which an integer argument is searched, such as a padding token.
        self.markers: dict[tuple[Path, int], None] = {}
        # The whole numbers that meet a single number which comes from an argument, such as a period.
        self.landmarks: dict[tuple[Path, int], None] = {}
        # The first and last row of each table that an argument indexes, or class of its one-hot.
        self.end_places: dict[tuple[Path, int], None] = {}
        self.edges: Edges | None = None  # Those of the given inputs.
        self.is_watched = False

    def one_sided(self) -> Iterator[Comparison]:
        return (x for x in self.comparisons.values() if x.is_one_sided)

    def add(self, run: "WatchedRun") -> None:
        self.tested |= run.tested
        self.markers |= run.markers
        self.landmarks |= run.landmarks
        self.end_places |= run.end_places
        self.edges = self.edges or run.edges
        self.is_watched = True
        for key, new in run.comparisons:
            old = self.comparisons.setdefault(key, new)
            new.outcomes = old.outcomes = old.outcomes | new.outcomes
            if abs(new.value - new.threshold) < abs(old.value - old.threshold):
                self.comparisons[key] = new


class WatchedRun:
    """One run. `bounded` holds the integer arguments that it wraps or clips, and so expects at any size."""

    def __init__(self, program: Program) -> None:
        self._paths = program.argument_paths
        self._bits = {var: 1 << i for i, var in enumerate(program.block.inputs[: program.arguments])}
        self.outputs: dict[Path, Any] = {}
        self.comparisons: list[tuple[Hashable, Comparison]] = []
        self.tested: set[Path] = set()
        self.markers: dict[tuple[Path, int], None] = {}
        self.landmarks: dict[tuple[Path, int], None] = {}
        self.end_places: dict[tuple[Path, int], None] = {}
        self.bounded: set[Path] = set()
        self.edges = Edges()
        self.is_differentiated = False
        self.steps = 0
        self._undefined: set[tuple[Undefined, Source | None]] = set()
        self._beyond_positions: set[tuple[Path, Source | None]] = set()

    @property
    def undefined(self) -> set[tuple[Undefined, Source | None]]:
        """What was undefined, at which lines."""
        lines = {line for path, line in self._beyond_positions if path not in self.bounded}
        return self._undefined | {(Undefined.POSITION, line) for line in lines}

    def watch(self, seen: SeenValue) -> _Flow:
        op, parents = seen.op, seen.parents
        if op is None:
            return _Flow(seen.value, self._bits.get(seen.var, 0), seen.var in self._bits)
        self.steps += 1
        self.is_differentiated |= "jvp(" in op.scope
        sources, axis = 0, seen.var.shape[op.params["dimension"]] if op.name == "iota" else 0
        for parent in parents:
            sources, axis = sources | parent.sources, max(axis, parent.axis)
        if len(parents) == len(op.inputs) and not op.bodies:
            self._inspect(op, parents, seen.value)
        is_move = op.name in _MOVES or (op.name == "scan" and len(parents) == 1)
        return _Flow(seen.value, sources, is_move and bool(parents) and parents[0].is_copy, axis)

    def _inspect(self, op: Op, operands: list[_Flow], result: Any) -> None:
        name = op.name
        if name in _ORDERS or name in _CLIPS:
            self._compare(op, name, *operands)
        elif name == "clamp":
            self._compare(op, "max", operands[1], operands[0])
            self._compare(op, "min", operands[1], operands[2])
        elif name == "reduce_max":
            if is_inexact(result.dtype) and (result.astype(np.float64) <= _FILL).any():
                self._undefined.add((Undefined.MASKED_ROW, op.source))
        elif name.startswith(("gather", "scatter", "dynamic_")) and not _is_in_range(op, operands):
            self._undefined.add((Undefined.INDEX, op.source))
        elif name == "gather" and len(paths := self._paths_of(operands[1].sources)) == 1:
            for axis in op.params["dimension_numbers"].start_index_map[-1:]:
                last = op.inputs[0].shape[axis] - op.params["slice_sizes"][axis]
                self.end_places |= {(paths[0], last): None, (paths[0], 0): None}
        elif name == "scatter" and _has_repeats(op, operands[1].value):
            what = Undefined.BROKEN_PROMISE if op.params["unique_indices"] else Undefined.REPEATED_INDEX
            self._undefined.add((what, op.source))
        elif name == "convert_element_type" and result.dtype == bool and operands[0].is_copy:
            self.tested.update(self._paths_of(operands[0].sources))
        if name in DECISIONS and any(x.sources for x in operands):
            self.edges.inspect(
                op, [Operand(np.asarray(x.value), self._paths_of(x.sources), x.is_copy) for x in operands]
            )
        if name in _WITH_LANDMARKS:
            for (one, other), test in ((operands, name), (operands[::-1], _MIRRORED.get(name, name))):
                if one.sources and not other.sources and isinstance(other.value, np.ndarray):
                    self._meet(op, test, one, other)

    def _meet(self, op: Op, name: str, live: _Flow, fixed: _Flow) -> None:
        """Learn from a value that meets a constant, or positions. `name` has the value on the left."""
        values, kind = fixed.value, fixed.value.dtype.kind
        if not (values.size and np.size(live.value)) or kind == "c":
            return
        paths, first = self._paths_of(live.sources), float(values.flat[0])
        if name in ("rem", "min") and kind in "iu":
            self.bounded.update(paths)
        if fixed.axis or not (values == values.flat[0]).all():
            is_test = live.is_copy and kind in "iu" and name in ("eq", "ne", *_ORDERS) and values.min() == 0
            if is_test and name == "eq":
                self.end_places |= {(paths[0], int(values.max())): None, (paths[0], 0): None}
            # A length may be one more than the last position.
            if is_test and np.max(live.value) > int(values.max()) + (name in ("gt", "le")):
                self._beyond_positions.add((paths[0], op.source))
            return
        text = line.text if (line := op.find_library_line() or op.source) else ""
        if kind == "i" and name == "lt" and first == 0 and not _WRITTEN_SIGN_TEST.search(text):
            if np.min(live.value) < 0:  # JAX wraps a negative index.
                self._undefined.add((Undefined.NEGATIVE_INDEX, op.source))
            return
        if np.size(live.value) == 1 and math.isfinite(first) and first.is_integer():
            self.landmarks |= dict.fromkeys((path, int(first)) for path in paths if 1 < first < 2**30)
        if live.is_copy and (name in ("eq", "ne", *_ORDERS) or (name == "sub" and first == 1)):
            self.tested.update(paths)
        if live.is_copy and kind in "iu" and (name in ("eq", "ne") or _WRITTEN.search(text)):
            self.markers |= dict.fromkeys((paths[0], int(first) + step) for step in _AROUND.get(name, ()))

    def _compare(self, op: Op, name: str, left: _Flow, right: _Flow) -> None:
        dtype, source = op.inputs[0].dtype, op.find_library_line() or op.source
        is_real = isinstance(dtype, np.dtype) and dtype.kind != "c" and dtype.kind != "b"
        is_live = any(x.sources or x.axis for x in (left, right))
        if not (source and is_real and is_live and op.outputs[0].size):
            return
        if np.shape(left.value) != np.shape(right.value) and op.inputs[0].shape == op.inputs[-1].shape:
            return  # The shards of a shard_map.
        is_integer, test = dtype.kind in "iu", _ORDERS.get(name) or _CLIPS[name]
        is_swapped = (bool(left.sources), left.axis) < (bool(right.sources), right.axis)
        a, b = np.broadcast_arrays(np.asarray(left.value, np.float64), np.asarray(right.value, np.float64))
        if is_integer and name == "lt" and not b.any():
            return  # JAX's test for a negative index.
        outcomes = test(b, a) if is_swapped and name in _CLIPS else test(a, b)
        found = Comparison(source, name in _CLIPS, is_integer, {bool(outcomes.any()), bool(outcomes.all())})
        distance = np.abs(a - b)
        nearest = int(np.argmin(np.where(np.isnan(distance), np.inf, distance)))
        if len(found.outcomes) == 1 and np.isfinite(distance.flat[nearest]):
            pair = float(a.flat[nearest]), float(b.flat[nearest])
            found.value, found.threshold = pair[::-1] if is_swapped else pair
            found.turns_at_threshold = bool(test(0, 0)) not in found.outcomes
            found.paths, found.axis = self._paths_of(left.sources | right.sources), max(left.axis, right.axis)
        self.comparisons.append(((source, source.offset, name), found))

    def _paths_of(self, sources: int) -> tuple[Path, ...]:
        return tuple(path for i, path in enumerate(self._paths) if sources >> i & 1)


def watch_run(program: Program, max_steps: float) -> WatchedRun:
    """Run a program. What it showed counts only once it is added to a `Coverage`."""
    run = WatchedRun(program)
    outputs = run_stepwise(program, PLAIN, watch=run.watch, use_numpy=True, max_steps=max_steps)
    run.outputs = dict(zip(program.names, (x.value for x in outputs), strict=True))
    return run


def _has_repeats(op: Op, indices: np.ndarray) -> bool:
    """Whether a scatter writes twice to one place, in one entry of its batch."""
    batch, places = (
        op.params["dimension_numbers"].scatter_indices_batching_dims,
        np.indices(indices.shape[:-1]),
    )
    rows = np.concatenate([indices, *(places[axis][..., None] for axis in batch)], -1)
    rows = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    return len(rows) > 1 and len(np.unique(rows, axis=0)) < len(rows)


def _is_in_range(op: Op, operands: list[_Flow]) -> bool:
    """Whether an indexing operation stays inside its operand, where JAX would clamp, fill or drop."""
    shape = np.array(op.inputs[0].shape, int)
    if op.name.startswith("dynamic_"):
        is_update = op.name == "dynamic_update_slice"
        window = op.inputs[1].shape if is_update else op.params["slice_sizes"]
        starts = np.array([np.max(x.value) for x in operands[1 + is_update :]], int)
        return bool(((starts >= 0) & (starts <= shape - window)).all())
    numbers, starts = op.params["dimension_numbers"], operands[1].value
    if op.name == "gather":
        last = (shape - op.params["slice_sizes"])[list(numbers.start_index_map)]
    else:
        last = (shape - 1)[list(numbers.scatter_dims_to_operand_dims)]
    return bool(((starts >= 0) & (starts <= last)).all())
