"""One `Side` of a check: the only place where a user's function and arguments are called or traced.

What lies below takes the leaves and the `Program` that come from here, and never the function itself.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..comparison.host import Keys, Unreadable, to_host
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves, is_tensor
from ..engine.rules.table import definition_of, registered_name
from ..engine.rules.widths import HALF
from ..errors import Mismatch
from ..programs.calls import Call, Function, argument_leaves, observe
from ..programs.notices import Notices, heard_by
from ..programs.program import Op, Program
from ..programs.pytorch.wrapper import from_torch, is_module
from ..programs.trace import Untraceable, trace
from ..progress import stage
from ..reports.report import LeafReport, Report


class Side:
    """A candidate or a reference, with its arguments. It is traced once, and only if that is needed."""

    def __init__(self, fn: Function, args: Sequence[Any], options: Options) -> None:
        # A module that is given tensors is called as it is, since the other side must take those too.
        is_bare = is_module(fn) and not any(is_tensor(leaf.value) for leaf in argument_leaves(args).values())
        self.call = Call(_wrapped(fn) if is_bare else fn, tuple(args), options.grad, options.where)
        self.notices = Notices()
        self._firsts: dict[bool, Leaves] = {}
        self._traces: dict[bool, Program | Untraceable] = {}
        # Those in half precision whose place a registered function has taken in the trace.
        self.kernels: set[str] = set()

    def first(self, is_reference: bool = False) -> Leaves:
        """The leaves of `expected` or of `run`, from one call however often they are asked for."""
        __tracebackhide__ = True
        if is_reference not in self._firsts:
            self._firsts[is_reference] = self.expected() if is_reference else self.run()
        return self._firsts[is_reference]

    def run(self) -> Leaves:
        """What a new call returns, mutates and differentiates to."""
        __tracebackhide__ = True
        with heard_by(self.notices):
            return observe(self.call)

    def expected(self) -> Leaves:
        """The same for a reference, whose outputs the masks must fit, as copies on the host."""
        __tracebackhide__ = True
        with heard_by(self.notices):
            return kept(observe(dataclasses.replace(self.call, is_reference=True)))

    def program(self, expected: Leaves) -> Program:
        """The traced function, for outputs like the `expected` ones. Raises `Untraceable`."""
        # Plain operators on NumPy arguments keep 64 bits whatever JAX's setting, and so must their trace.
        arrays = (leaf.value for leaf in expected.values() if isinstance(leaf.value, np.ndarray))
        x64 = any(array.dtype in (np.float64, np.complex128) for array in arrays)
        if x64 not in self._traces:
            try:
                with heard_by(self.notices), stage("tracing"):
                    self._traces[x64] = trace(self.call, self._definition_of, x64=x64)
            except Untraceable as error:
                self._traces[x64] = error
        if isinstance(traced := self._traces[x64], Untraceable):
            raise traced
        return traced

    def as_written(self) -> "Side":
        """This side without the `matmul_precision` setting, so that its trace shows what it asks for."""
        side = copy.copy(self)
        side.call, side._traces = dataclasses.replace(self.call, is_as_written=True), {}
        return side

    def program_or_none(self, expected: Leaves) -> Program | None:
        try:
            return self.program(expected)
        except Untraceable:
            return None

    def _definition_of(self, op: Op) -> Callable[..., Any] | None:
        if (name := registered_name(op)) and any(var.dtype in HALF for var in (*op.inputs, *op.outputs)):
            self.kernels.add(name)
        return definition_of(op)


def _wrapped(module: Function) -> Function:
    """A PyTorch module on JAX arrays. One that is written to take NumPy arrays still gets them."""
    program = from_torch(module)

    def call(*args: Any) -> Any:
        __tracebackhide__ = True
        try:
            return program(*args)
        except (TypeError, AttributeError):
            with contextlib.suppress(Exception):  # It is the user's code, and the first error says more.
                return module(*args)
            raise

    return call


def kept(leaves: Leaves) -> Leaves:
    """Host copies of a reference's leaves, which no later donation or mutation can touch."""
    __tracebackhide__ = True
    copies, faults = {}, []
    for path, (name, value) in leaves.items():
        try:
            host = to_host(value)
        except Unreadable as error:
            faults.append(LeafReport.broken(path, name, f"the reference's leaf {error}"))
            continue
        if isinstance(host, Keys):
            host = Keys(host.data.copy(), host.impl)
        copies[path] = Leaf(name, host.copy() if isinstance(host, np.ndarray) else host)
    if faults:
        raise Mismatch(Report(tuple(faults)))
    return copies
