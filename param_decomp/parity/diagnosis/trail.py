"""Running a program one operation at a time, loops unrolled, and noting a fingerprint of every value."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.host import Keys, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.interpreter import Interpreter, mapped
from ..engine.step import roundoff_of
from ..engine.table import Kind, kind_of, typical_roundoffs
from ..programs import jax_internals as versions
from ..programs.program import Block, Op, Var
from ..programs.trace import Traced
from .budget import Budget
from .fingerprints import Fingerprint, fingerprint, masks_as_infinite, signs

# The reference runs beside this many twins with noise. The measured rules would need a compilation for
# each operation, so the twins get a plainer noise on the host, large enough to survive rounding.
_TWINS, _GAIN = 3, 3.0
_NODE_BYTES = 2048


class Trip(NamedTuple):
    """One trip of a scan or a while loop."""

    loop: Op
    number: int


@dataclasses.dataclass(eq=False)
class Node:
    """One value of a run. Inputs and constants have no `op`."""

    op: Op | None
    parents: list["Node"]
    trips: tuple[Trip, ...]
    print: Fingerprint
    dtype: Any
    position: int
    depth: int
    kept: np.ndarray | None

    @property
    def name(self) -> str:
        return self.op.name if self.op else "input"


@dataclasses.dataclass(frozen=True)
class Recording:
    """Every value of a run in order, and the outputs among them."""

    nodes: list[Node]
    outputs: dict[Path, Node]
    values: dict[Path, Any]


class _Cell(NamedTuple):
    value: Any
    twins: list[Any]
    node: Node
    rows: "Sequence[Node]" = ()  # For a scan's stacked outputs, the value that each row came from.


def record(traced: Traced, budget: Budget, noisy: bool) -> Recording:
    """Run a program. With `noisy`, its fingerprints carry their rounding noise."""
    with traced.context(), np.errstate(all="ignore"):
        recorder = _Recorder(budget, _TWINS if noisy else 0)
        inputs = zip(traced.inputs, traced.block.inputs, strict=True)
        cells = recorder.run(traced.block, [recorder.cell(None, [], _host(x, v), []) for x, v in inputs])
    outputs = dict(zip(traced.names, cells, strict=True))
    return Recording(
        recorder.nodes,
        {p: cell.node for p, cell in outputs.items()},
        {p: c.value for p, c in outputs.items()},
    )


def _host(value: Any, var: Var | None = None) -> Any:
    if not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype):
        return value  # Typed keys stay with JAX.
    return np.asarray(value, var and var.dtype)


class _Recorder(Interpreter):
    """Its values are `_Cell`s."""

    def __init__(self, budget: Budget, twins: int) -> None:
        super().__init__()
        self.budget, self.twins = budget, twins
        self.nodes: list[Node] = []
        self.trips: tuple[Trip, ...] = ()

    def cell(self, op: Op | None, parents: Sequence[Node], value: Any, twins: list[Any]) -> _Cell:
        self.budget.spend(_NODE_BYTES)
        host = to_host(value)
        array = host.data if isinstance(host, Keys) else host
        if op is not None and op.name != "scan":  # A scan's rows are weights, which take long to read.
            array = masks_as_infinite(array)
        mark = fingerprint(array, twins if is_inexact(value.dtype) else [], _GAIN)
        keep = mark.family[0] > 1 and is_inexact(array.dtype)
        node = Node(
            op,
            list(parents),
            self.trips,
            mark,
            value.dtype,
            len(self.nodes),
            1 + max((parent.depth for parent in parents), default=-1),
            array if keep and (op is None or self.budget.spares(array.nbytes)) else None,
        )
        self.nodes.append(node)
        return _Cell(value, twins, node)

    def read(self, var: Var) -> Any:
        if var not in self.values:
            self.values[var] = self.cell(None, [], super().read(var), [])
        return self.values[var]

    def apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        results, twins = self._evaluate(lambda values: self.compute(op, values), operands, op)
        parents = [operand.node for operand in operands]
        return [self.cell(op, parents, *pair) for pair in zip(results, twins, strict=True)]

    def _evaluate(
        self, function: Callable[[list[Any]], Sequence[Any]], operands: list[_Cell], op: Op | None
    ) -> tuple[list[Any], list[list[Any]]]:
        """The results, and the twins of each."""
        results = [_host(result) for result in function([operand.value for operand in operands])]
        kind = kind_of(op) if op else Kind.EXACT
        runs: list[list[Any]] = []
        if kind is not Kind.DECISION and any(operand.twins for operand in operands):
            for i in range(self.twins):
                given = [operand.twins[i] if operand.twins else operand.value for operand in operands]
                runs.append([_host(result) for result in function(given)])
        if op is not None and kind in (Kind.ROUNDING, Kind.UNKNOWN):
            runs = [
                [self._shaken(op, y, i) for y in run] for i, run in enumerate(runs or [results] * self.twins)
            ]
        return results, [[run[i] for run in runs] for i in range(len(results))]

    def _shaken(self, op: Op, value: Any, twin: int) -> Any:
        if not is_inexact(value.dtype) or not value.size:
            return value
        wide = value.astype(np.result_type(value.dtype if value.dtype.kind in "fc" else "f4", np.float32))
        size = np.abs(wide)
        inexact = np.isfinite(wide) & (wide != np.round(wide))
        own, shared = typical_roundoffs(op)
        if shared and inexact.any():
            size = size + shared / own * np.mean(size, where=inexact)
        draws = signs(value.size, (len(self.nodes) * 7919 + twin * 104729) % 131071).reshape(value.shape)
        noise = np.where(inexact, size * draws * (_GAIN * own * roundoff_of(op, math.inf)), 0)
        return np.asarray(wide + noise).astype(value.dtype)

    def _trip(self, op: Op, number: int, block: Block, inputs: Sequence[_Cell]) -> list[Any]:
        with self._within(op, number):
            return self.run(block, inputs)

    @contextlib.contextmanager
    def _within(self, op: Op, number: int) -> Iterator[None]:
        outside, self.trips = self.trips, (*self.trips, Trip(op, number))
        yield
        self.trips = outside

    def run_scan(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        carry, rows = operands[: op.carried], {}
        for number in range(op.params["length"])[:: -1 if op.params["reverse"] else 1]:
            xs = [self._row(op, stacked, number) for stacked in operands[op.carried :]]
            results = self._trip(op, number, op.bodies[0], [*carry, *xs])
            carry, rows[number] = results[: op.carried], results[op.carried :]
        columns = [[rows[number][i] for number in sorted(rows)] for i in range(len(op.outputs) - op.carried)]
        return [
            *carry,
            *(self._stacked(op, *pair) for pair in zip(columns, op.outputs[op.carried :], strict=True)),
        ]

    def _row(self, op: Op, stacked: _Cell, number: int) -> _Cell:
        value, twins = _host(stacked.value[number]), [_host(twin[number]) for twin in stacked.twins]
        if stacked.rows:
            return _Cell(value, twins, stacked.rows[number])
        return self.cell(op, [stacked.node], value, twins)

    def _stacked(self, op: Op, cells: list[_Cell], var: Var) -> _Cell:
        if not cells:
            return self.cell(op, [], _host(jnp.zeros(var.shape, var.dtype)), [])
        stack = np.stack if isinstance(var.dtype, np.dtype) else jnp.stack
        count = max(len(cell.twins) for cell in cells)
        twins = [stack([cell.twins[i] if cell.twins else cell.value for cell in cells]) for i in range(count)]
        nodes = [cell.node for cell in cells]
        return self.cell(op, nodes, stack([cell.value for cell in cells]), twins)._replace(rows=nodes)

    def run_while(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        test, body = op.bodies
        number = 0
        while (active := self._trip(op, number, test, operands)[0].value).any():
            results = self._trip(op, number, body, operands)
            if not active.all():
                results = [
                    self._held(op, number, active, *pair) for pair in zip(results, operands, strict=True)
                ]
            operands, number = results, number + 1
        return operands

    def _held(self, op: Op, number: int, active: np.ndarray, new: _Cell, old: _Cell) -> _Cell:
        """A vmapped loop has a predicate for each row, and finished rows stand still."""
        rows = active.reshape(active.shape + (1,) * (new.value.ndim - active.ndim))
        (value,), (twins,) = self._evaluate(lambda pair: [jnp.where(rows, *pair)], [new, old], None)
        with self._within(op, number):
            return self.cell(op, [new.node, old.node], value, twins)

    def run_cond(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        return self.run(op.bodies[int(np.clip(operands[0].value, 0, len(op.bodies) - 1))], [])

    def run_shard_map(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """Runs as a whole. Each result inside comes out too: all its shards, or one if they agree."""
        body = op.bodies[0]
        inner = [(each, var) for each in body.ops for var in each.outputs if isinstance(var.dtype, np.dtype)]
        exposed = Block([*body.inputs, *body.free], body.ops, [*body.outputs, *(var for _, var in inner)])
        count = len(op.outputs)
        across = jax.sharding.PartitionSpec(tuple(sorted(versions.manual_axes(op.params))))

        @jax.jit
        def run(values: list[Any]) -> list[Any]:
            def shard(shards: Sequence[Any]) -> list[Any]:
                results = Interpreter().run(exposed, [*shards, *values[len(operands) :]])
                return [*results[:count], *(result[None] for result in results[count:])]

            specs = [*op.params["out_specs"], *[across] * len(inner)]
            return mapped(op, shard, values[: len(operands)], specs)

        outer = [*operands, *(self.read(var) for var in body.free)]
        results, twins = self._evaluate(run, outer, None)
        nodes = {var: cell.node for var, cell in zip(exposed.inputs, outer, strict=True)}
        for (each, var), value, others in zip(inner, results[count:], twins[count:], strict=True):
            shown = slice(1) if (value == value[:1]).all() else slice(None)
            parents = [nodes[read] for read in each.reads if read in nodes]
            nodes[var] = self.cell(each, parents, value[shown], [twin[shown] for twin in others]).node
        return [
            self.cell(op, [nodes[var]] if var in nodes else [], value, others)
            for var, value, others in zip(body.outputs, results, twins, strict=False)
        ]
