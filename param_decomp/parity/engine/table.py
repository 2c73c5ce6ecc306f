"""The table of noise rules, and the interpreter that applies it."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from ..comparison.tolerances import is_inexact
from ..programs import jax_internals as versions
from ..programs.program import Block, Op
from ..programs.trace import NARROWED
from .decisions import DECISIONS
from .elementwise import ARITHMETIC, ELEMENTARY, FUNCTIONS
from .factorisations import FACTORISATIONS
from .facts import analyse
from .interpreter import TO_FLOAT32, Interpreter
from .lanes import Lane, clean
from .step import FLOAT32, ROUNDING, Rule, Step, roundoff_of, unit_roundoff
from .sums import SUMS, run_length

ROUNDINGS: dict[str, Rule] = ARITHMETIC | FUNCTIONS | SUMS | FACTORISATIONS

# These move, choose or relabel values, and round nothing.
EXACT = frozenset(
    """
    abs all_gather all_gather_invariant all_gather_reduced all_to_all bitcast_convert_type broadcast_in_dim
    broadcast_to clamp complex concatenate conj convert_element_type copy cummax cummin device_put
    dynamic_slice dynamic_update_slice empty empty2 gather imag iota is_finite layout_constraint max mesh_cast
    min ne neg nextafter optimization_barrier pad pbroadcast pcast pmax pmin ppermute preduced pvary real
    reduce_max reduce_min reduce_precision reduce_window_max reduce_window_min reshape reshard rev scatter
    scatter-max scatter-min select_n sharding_constraint slice sort split squeeze stack stage stop_gradient
    tile transpose unstack zeros_like new_ref empty_ref get swap freeze
    """.split()
)

# Some have no batching rule. Two batched LAPACK calls at once can wait for each other's thread for ever.
_UNBATCHED = frozenset(("pure_callback", "io_callback", "ffi_call", "ragged_dot_general", *FACTORISATIONS))

# An operation without a rule is taken for a sum of some hundreds of terms.
_UNKNOWN_ROUNDOFFS = 4.0
# A following lane may outlast lane 0 in a while loop by this many trips, which shows what one more does.
_EXTRA_TRIPS = 2


class Kind(enum.Enum):
    EXACT = enum.auto()
    ROUNDING = enum.auto()
    DECISION = enum.auto()
    UNKNOWN = enum.auto()


def kind_of(op: Op) -> Kind:
    """How an operation that is not control flow responds to rounding."""
    name = op.name
    takes_floats = any(is_inexact(var.dtype) for var in op.inputs)
    gives_floats = any(is_inexact(var.dtype) for var in op.outputs)
    if name in ("convert_element_type", "reduce_precision"):
        return _kind_of_cast(op)
    if name == "name":
        return Kind.ROUNDING if op.params["name"] == NARROWED else Kind.EXACT
    if name == "abs" or name == "sign":
        if takes_floats and op.inputs[0].dtype.kind == "c":
            return Kind.ROUNDING
        return Kind.DECISION if takes_floats and name == "sign" else Kind.EXACT
    is_nan_test = name == "ne" and op.inputs[0] is op.inputs[1]
    if name in DECISIONS and takes_floats and not is_nan_test:
        keys = op.inputs[: op.params["num_keys"]] if name == "sort" else op.inputs
        # Sorted values alone move smoothly; only what is carried along with them jumps.
        jumps = name != "sort" or (len(op.inputs) > 1 and any(is_inexact(key.dtype) for key in keys))
        return Kind.DECISION if jumps else Kind.EXACT
    if name in ROUNDINGS and gives_floats:
        return Kind.ROUNDING
    applies_function = name == "scatter" and op.params["update_jaxpr"] is not None
    if (name in EXACT and not applies_function) or not (takes_floats or gives_floats):
        return Kind.EXACT
    return Kind.UNKNOWN


def _kind_of_cast(op: Op) -> Kind:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    if not is_inexact(target):
        return Kind.DECISION if is_inexact(source) else Kind.EXACT
    if is_inexact(source):
        return Kind.ROUNDING if roundoff_of(op, math.inf) > unit_roundoff(source) else Kind.EXACT
    return Kind.ROUNDING if target in TO_FLOAT32 and source != np.bool_ else Kind.EXACT


class NoiseModel:
    """A program's operations, sorted by kind. No rounding counts as coarser than `coarsest`."""

    def __init__(self, block: Block, coarsest: float = math.inf) -> None:
        self.coarsest = coarsest
        self.kinds = {op: kind_of(op) for op in block.walk() if not op.bodies}
        self.numbers = {op: number for number, op in enumerate(self.kinds)}
        self.decisions = {op: i for i, op in enumerate(self.of_kind(Kind.DECISION))}
        self.facts = analyse(
            block,
            is_noisy=lambda op: self.kinds[op] in (Kind.ROUNDING, Kind.UNKNOWN),
            is_coarse=lambda op: (
                self.kinds[op] in (Kind.ROUNDING, Kind.UNKNOWN) and roundoff_of(op, coarsest) > FLOAT32
            ),
            is_irrational=lambda op: op.name in FUNCTIONS or op.name in FACTORISATIONS,
        )

    def of_kind(self, kind: Kind) -> list[Op]:
        return [op for op, own in self.kinds.items() if own is kind]


class NoisyInterpreter(Interpreter):
    """One lane of a noisy run. It must run under a `vmap` over `Lane`."""

    def __init__(self, model: NoiseModel, lane: Lane) -> None:
        super().__init__(TO_FLOAT32)
        self.model, self.lane = model, lane

    def apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        kind = self.model.kinds[op]
        compute = functools.partial(self.compute, op)
        if kind is Kind.UNKNOWN or op.name in _UNBATCHED:
            compute = _lane_by_lane(compute)
        if kind is Kind.EXACT or not all(var.size for var in (*op.inputs, *op.outputs)):
            return compute(operands)
        step = Step(
            op,
            operands,
            compute,
            self.model.facts,
            self.lane,
            salt=(self.model.numbers[op] + 1) * 0x9E3779B9 | 1,
            unit=roundoff_of(op, self.model.coarsest),
            follows=self.lane.follows[self.model.decisions[op]] if kind is Kind.DECISION else False,
        )
        rule = {Kind.ROUNDING: ROUNDINGS, Kind.DECISION: DECISIONS}.get(kind, {}).get(op.name, _cautious)
        return rule(step)

    def run_scan(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        # A carry that only gains its lanes inside the body would have vmap go over the body twice.
        for i, var in enumerate(op.bodies[0].inputs[: op.carried]):
            if var in self.model.facts.noisy and is_inexact(var.dtype):
                operands[i] = jnp.where(self.lane.seed > 0, operands[i], operands[i])
        return super().run_scan(op, operands)

    def keeps_going(self, predicate: Any, trips: Any) -> Any:
        return predicate & (clean(predicate) | (trips < clean(trips) + _EXTRA_TRIPS))


def describe_unknown(op: Op, place: str) -> str:
    """A sentence on an operation that has no rule."""
    inside = ", and the program inside it was not followed" if versions.sub_programs(op.eqn) else ""
    return f"an operation has no noise rule, so it was given a cautious default{inside}: {place}"


def typical_roundoffs(op: Op) -> tuple[float, float]:
    """A rough size for an operation's error: in roundoffs of each element, and of the mean element."""
    if op.name in SUMS or op.name in FACTORISATIONS:
        wide_accumulator = (
            op.name in ("dot_general", "conv_general_dilated") and op.outputs[0].dtype in TO_FLOAT32
        )
        run = 0.0 if wide_accumulator else run_length(op)
        return ROUNDING * math.sqrt(run / 3 + 1), ROUNDING * math.sqrt(run / 6)
    if op.name in ARITHMETIC:
        return ROUNDING, 0.0
    return (ELEMENTARY if op.name in FUNCTIONS else _UNKNOWN_ROUNDOFFS), 0.0


def _lane_by_lane(compute: Any) -> Any:
    return lambda operands: sequential_vmap(lambda *xs: compute(xs))(*operands) if operands else compute(())


def _cautious(step: Step) -> Sequence[Any]:
    def shake(value: Any, stream: int) -> Any:
        if not is_inexact(getattr(value, "dtype", None)):
            return value
        axes = range(jnp.ndim(value))
        value = step.shake(value, _UNKNOWN_ROUNDOFFS, unit=step.held_unit, axes=axes, stream=stream)
        return step.shake(value, stream=stream + 1) if step.unit > FLOAT32 and not stream else value

    # Operands are shaken too, in case the operation cancels; whole numbers may be indices or flags.
    operands = [
        jnp.where(x == jnp.round(x), x, shake(x, 2 + i)) if is_inexact(getattr(x, "dtype", None)) else x
        for i, x in enumerate(step.operands)
    ]
    return [shake(result, 0) for result in step.compute(operands)]
