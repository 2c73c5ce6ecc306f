"""Would a baseline notice a bug? Plant one fault at a time, and find the smallest that each line shows."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.host import Keys, to_host
from ..comparison.trees import Path
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.faults import Fault, Faults, Form
from ..engine.stepwise import TooManySteps, run_stepwise
from ..programs import moves
from ..programs.edits import replace_ops
from ..programs.program import Op, Primitive, Program
from ..programs.source import Source

_SIZES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_FIXED_SIZES = {Form.ROUNDED: 2.0**-8, Form.DROPPED: 1.0}
_MOVES = moves.LAYOUT_CHANGES | moves.LABELS | moves.SELECTS | moves.JOINS
# A wrong counter can keep a while loop from ending, so a run with one stops after this many operations.
_MOST_STEPS = 100_000

Outputs = dict[Path, Any]


@dataclasses.dataclass(frozen=True)
class LineAudit:
    """What a check sees of one line."""

    source: Source
    smallest: str | None  # The smallest fault that is caught.
    idle: tuple[str, ...]  # Terms, comparisons and clips that these inputs never exercise.

    @property
    def is_blind(self) -> bool:
        return self.smallest is None or bool(self.idle)


class Audit:
    """A program compiled once with every fault. `catches` says whether some outputs fail the check.

    `one_sided` says, by line, which comparisons and clips go only one way.
    """

    def __init__(
        self,
        program: Program,
        bits: int,
        catches: Callable[[Outputs], bool],
        one_sided: Mapping[Source, Sequence[str]],
    ) -> None:
        self._paths, self._catches = list(program.names), catches
        self._faults = Faults(program.block)
        self.lines: dict[Source, list[Fault]] = collections.defaultdict(list)
        for fault in self._faults.numbers:
            assert fault.op.source is not None
            self.lines[fault.op.source].append(fault)
        self._run = CompiledRun(program, Arithmetic(bits, faults=self._faults))
        self.faultless = self._outputs(None, 0.0)
        self._one_sided, self._exact = one_sided, dict[Source, str | None]()
        # On a line that computes floats, a fault in those is the finer test.
        for op in reversed(list(filter(_computes_exactly, program.block.walk()))):
            if op.source and not self.lines[op.source] and not self._exact.get(op.source):
                self._exact[op.source] = self._exact_fault(program, op, bits)

    def __iter__(self) -> Iterator[LineAudit]:
        for source in sorted(self.lines):
            faults = self.lines[source]
            idle = self._idle_terms(faults) or tuple(self._one_sided.get(source, ()))
            yield LineAudit(source, self._smallest(faults) or self._exact.get(source), idle)

    def _exact_fault(self, program: Program, op: Op, bits: int) -> str | None:
        """Return a fault in a mask or an integer that is caught, if there is one."""
        has_while = any(x.name == "while" for x in program.block.walk())
        for words, faulty in _with_exact_faults(program, op):
            most = _MOST_STEPS if has_while else np.inf
            with contextlib.suppress(TooManySteps):
                results = run_stepwise(faulty, Arithmetic(bits), use_numpy=True, max_steps=most)
                if not self._catches(
                    dict(zip(self._paths, (to_host(x.value) for x in results), strict=True))
                ):
                    continue
            return words
        return None

    def _outputs(self, fault: Fault | None, size: float) -> Outputs:
        results = self._run(self._faults.switches(fault, size))
        return dict(zip(self._paths, map(to_host, results), strict=True))

    def _smallest(self, faults: Sequence[Fault]) -> str | None:
        best, found = np.inf, None
        for fault in faults:
            sizes = (_FIXED_SIZES[fault.form],) if fault.form in _FIXED_SIZES else _SIZES
            for size in (size for size in sizes if size < best):
                if not self._catches(self._outputs(fault, size)):
                    break
                amount = "" if fault.form in _FIXED_SIZES else f" by {size:g}"
                best, found = size, f"{fault.op.name}: {fault.form.value}{amount}"
        return found

    def _idle_terms(self, faults: Sequence[Fault]) -> tuple[str, ...]:
        """List the terms whose removal changes no bit, on every trip and from every caller."""
        terms: dict[tuple[int, str, int], list[Fault]] = collections.defaultdict(list)
        for fault in faults:
            if fault.form is Form.DROPPED and fault.op.source:
                terms[fault.op.source.offset, fault.op.name, fault.operand].append(fault)
        idle = [name for (_, name, _), uses in terms.items() if all(map(self._changes_nothing, uses))]
        words = {"mul": "a factor is all ones", "select_n": "one branch of a where is never taken"}
        return tuple(dict.fromkeys(words.get(name, "a term is all zeros") for name in idle))

    def _changes_nothing(self, fault: Fault) -> bool:
        pairs = zip(self._outputs(fault, 1.0).values(), self.faultless.values(), strict=True)
        return all(isinstance(a, Keys) or ((a == b) | (a != a) & (b != b)).all() for a, b in pairs)


@dataclasses.dataclass(frozen=True)
class _Wrong:
    """A primitive whose first result is off by `step`, or inverted."""

    primitive: Primitive
    step: int

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return self.primitive.context()

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        first, *rest = self.primitive(operands, params)
        return [jnp.logical_not(first) if first.dtype == bool else first + self.step, *rest]


def _computes_exactly(op: Op) -> bool:
    """Whether an operation computes a mask or signed integers. Unsigned ones are mostly random bits."""
    dtype = op.outputs[0].dtype if op.outputs else None
    return isinstance(dtype, np.dtype) and dtype.kind in "bi" and not op.bodies and op.name not in _MOVES


def _with_exact_faults(program: Program, op: Op) -> Iterator[tuple[str, Program]]:
    """Yield each fault of one operation in words, with the program that has it."""
    is_mask = op.outputs[0].dtype == bool
    for step in (0,) if is_mask else (1, -1):
        faulty = dataclasses.replace(op, primitive=_Wrong(op.primitive, step))
        words = "mask inverted" if is_mask else "integer off by one"
        yield f"{op.name}: {words}", replace_ops(program, {op: [faulty]})
