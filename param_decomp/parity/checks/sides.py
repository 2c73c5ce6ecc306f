"""One `Side` of a check: the only place where a user's function and arguments are called or traced.

What lies below takes the leaves and the `Program` that come from here, and never the function itself.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..accelerators import Accelerator
from ..comparison.host import Keys, Unreadable, to_host
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaf, Leaves, is_array, is_tensor
from ..devices.simulation import run_on
from ..engine.rules.table import definition_of, registered_name
from ..engine.rules.widths import HALF
from ..errors import PreconditionFailed
from ..programs.calls import Call, Function, argument_leaves, observe
from ..programs.conversion import CannotUndo, WayBack, call_convert
from ..programs.notices import Notices, collect_notices
from ..programs.program import Op, Program
from ..programs.pytorch.wrapper import from_torch, is_module
from ..programs.trace import Untraceable, trace
from ..progress import stage
from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from ..revisions.at import At
from ..revisions.objects import to_present, to_present_if_possible
from ..verdict.decide import cannot_judge

_OLD_OBJECTS = (
    "The candidate was given objects that parity.at built, in today's classes. If their attributes have "
    "changed, give the check a convert= that makes today's from them."
)


class Side:
    """A candidate or a reference, with its arguments. It is called once and traced once, if that is needed.

    `device` is the one that the check is made for, and None is the CPU.
    """

    def __init__(
        self, fn: Function, args: Sequence[Any], options: Options, device: Accelerator | None = None
    ) -> None:
        # A module that is given tensors is called as it is, since the other side must take those too.
        is_bare = is_module(fn) and not any(is_tensor(leaf.value) for leaf in argument_leaves(args).values())
        self.call = Call(from_torch(fn) if is_bare else fn, tuple(args), options.grad, options.where)
        self.options, self.device, self.notices = options, device, Notices()
        self._leaves: dict[bool, Leaves] = {}
        self._traces: dict[bool, Program | Untraceable] = {}
        self._has_old_objects = False

    @property
    def real_device(self) -> Accelerator | None:
        """The device on which its own calls run. Under simulation that is the CPU."""
        return None if self.device and self.device.is_simulated else self.device

    @property
    def has_half_precision_arguments(self) -> bool:
        return any(is_half_precision(leaf.value) for leaf in argument_leaves(self.call.args).values())

    def outputs(self) -> Leaves:
        """Give what the function returns, mutates and differentiates to."""
        __tracebackhide__ = True
        if False not in self._leaves:
            try:
                leaves = self.call_again()
            except Exception as error:  # It is the user's code.
                if self._has_old_objects:
                    error.add_note(_OLD_OBJECTS)
                raise
            # A function may return a buffer that a later call of either side writes to.
            self._leaves[False] = {p: Leaf(name, _detached(x)) for p, (name, x) in leaves.items()}
        return self._leaves[False]

    def expected(self) -> Leaves:
        """Give the same for a reference, whose outputs the masks must fit, as copies on the host."""
        __tracebackhide__ = True
        if True not in self._leaves:
            self._leaves[True] = copy_to_host(self.call_again(is_reference=True))
        return self._leaves[True]

    def call_again(self, is_reference: bool = False) -> Leaves:
        """Make a new call. Under simulation it may use dot algorithms for which a CPU has no code."""
        __tracebackhide__ = True
        try:
            with collect_notices(self.notices):
                leaves = observe(dataclasses.replace(self.call, is_reference=is_reference))
            # An enum member or a function of another revision is compared as today's of that name.
            return {path: Leaf(name, to_present_if_possible(x)) for path, (name, x) in leaves.items()}
        except CannotUndo as error:
            leaf = cannot_judge(error.finding, path=error.path, name=error.name)
            raise PreconditionFailed(Report((leaf,))) from None
        except ValueError as error:
            if self.device is self.real_device or "not supported by dot_general on CPU" not in str(error):
                raise
            if (program := self.program_or_none({})) is None:
                raise
        others: Leaves = {}
        jax.eval_shape(
            lambda: others.update((p, x) for p, x in observe(self.call).items() if p not in program.names)
        )
        return others | run_on(None, program)

    def program(self, expected: Leaves) -> Program:
        """Trace the function, for outputs like the `expected` ones. Raises `Untraceable`."""
        # Plain operators on NumPy arguments keep 64 bits whatever JAX's setting, and so must their trace.
        arrays = (leaf.value for leaf in expected.values() if isinstance(leaf.value, np.ndarray))
        x64 = any(array.dtype in (np.float64, np.complex128) for array in arrays)
        if x64 not in self._traces:
            try:
                self._traces[x64] = self._trace(x64)
            except Untraceable as error:
                self._traces[x64] = error
        if isinstance(traced := self._traces[x64], Untraceable):
            raise traced
        return traced

    def program_or_none(self, expected: Leaves) -> Program | None:
        try:
            return self.program(expected)
        except Untraceable:
            return None

    def measurable_program(self, expected: Leaves) -> Program:
        """Trace the function, and raise `Untraceable` too if the trace holds none of its arithmetic.

        NumPy or PyTorch code runs under a trace if it reads only concrete integers.
        """
        program = self.program(expected)
        arrays = sum(is_array(leaf.value) for leaf in argument_leaves(self.call.args).values())
        floats = [
            p for p, (_, x) in expected.items() if p[0] == "output" and is_inexact(getattr(x, "dtype", None))
        ]
        is_outside = program.arguments < arrays or program.names.keys().isdisjoint(floats)
        if floats and program.computed_paths.isdisjoint(floats) and is_outside:
            raise Untraceable("it computes its outputs outside JAX")
        return program

    def as_written(self) -> "Side":
        """Return this side without the `matmul_precision` setting, to trace what it asks for itself."""
        side = copy.copy(self)
        side.call, side._traces = dataclasses.replace(self.call, is_as_written=True), {}
        return side

    def with_arguments(self, args: Sequence[Any]) -> "Side":
        """Make a side of the same function on other arguments."""
        side = Side(self.call.fn, args, self.options, self.device)
        side.call = dataclasses.replace(side.call, convert=self.call.convert, way_back=self.call.way_back)
        return side

    def without_gradients(self) -> "Side":
        """Make a side of the same call that gives only what it returns and mutates."""
        side = self.with_arguments(self.call.args)
        side.call = dataclasses.replace(side.call, grad=False)
        side.options = dataclasses.replace(self.options, grad=False)
        return side

    def converted(self, convert: Function | None, expected: Callable[[], Leaves]) -> "Side":
        """Make a side whose function takes `convert(*args)`, with its results laid out as the `expected`.

        Objects that `at` has built take today's classes, or the candidate would run the reference's code.
        """
        __tracebackhide__ = True
        modernise: Callable[[Any], Any] = (lambda args: args) if isinstance(self.call.fn, At) else to_present
        if convert is None:
            with collect_notices(found := Notices()):
                args = modernise(self.call.args)
            side = self if args is self.call.args else self.with_arguments(args)
            side.notices.caveats += found.caveats
            side._has_old_objects = side is not self
            return side
        if not callable(convert):
            raise TypeError(
                "convert must be a function from the reference's arguments to the candidate's, "
                f"not {type(convert).__name__}."
            )

        def checked(*args: Any) -> tuple[Any, ...]:
            __tracebackhide__ = True
            return tuple(modernise(call_convert(convert, *args)))

        side, way_back = self.with_arguments(self.call.args), WayBack(checked, self.call.args, expected)
        side.call = dataclasses.replace(side.call, convert=checked, way_back=way_back)
        return side

    def with_cotangent_for_one(self, cotangent: float) -> "Side":
        """Return this side with another stand-in for a scalar's cotangent, as a pin's trail may have."""
        if not self.call.grad or cotangent == self.call.cotangent_for_one:
            return self
        side = copy.copy(self)
        side.call, side._traces = dataclasses.replace(self.call, cotangent_for_one=cotangent), {}
        return side

    def _trace(self, x64: bool) -> Program:
        replaced = set()

        def find_definition(op: Op) -> Callable[..., Any] | None:
            if (name := registered_name(op)) and any(var.dtype in HALF for var in (*op.inputs, *op.outputs)):
                replaced.add(name)
            return definition_of(op)

        with collect_notices(self.notices), stage("tracing"):
            program = trace(self.call, find_definition, x64=x64)
        return dataclasses.replace(program, replaced_kernels=tuple(sorted(replaced)))


def is_half_precision(leaf: Any) -> bool:
    """Whether a leaf is an array or a tensor in half precision."""
    if is_tensor(leaf):
        return bool(leaf.is_floating_point() and leaf.element_size() == 2)
    return is_array(leaf) and leaf.dtype in HALF


def _detached(leaf: Any) -> Any:
    """Copy a leaf that can be written to in place."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.detach().clone() if is_tensor(leaf) else leaf


def copy_to_host(leaves: Leaves) -> Leaves:
    """Copy a reference's leaves, so that no later donation or mutation can touch them."""
    __tracebackhide__ = True
    copies, faults = {}, []
    for path, (name, value) in leaves.items():
        try:
            host = to_host(value)
        except Unreadable as error:
            finding = Finding(Kind.UNREADABLE, side="reference's", problem=str(error))
            faults.append(LeafReport.broken(path, name, finding))
            continue
        if isinstance(host, Keys):
            host = Keys(host.data.copy(), host.impl)
        copies[path] = Leaf(name, host.copy() if isinstance(host, np.ndarray) else host)
    if faults:
        raise PreconditionFailed(Report(tuple(faults)))
    return copies
