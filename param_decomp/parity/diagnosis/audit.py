"""Would a baseline notice a bug? Plant one fault at a time, and find the smallest that each line shows."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..comparison.host import Keys, to_host
from ..comparison.trees import Path
from ..engine.arithmetic import Arithmetic
from ..engine.compiled import CompiledRun
from ..engine.faults import Fault, Faults, Form
from ..programs.program import Program
from ..programs.source import Source

_SIZES = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_FIXED_SIZES = {Form.ROUNDED: 2.0**-8, Form.DROPPED: 1.0}

Outputs = dict[Path, Any]


@dataclasses.dataclass(frozen=True)
class LineAudit:
    """What a check sees of one line."""

    source: Source
    smallest: str | None  # The smallest fault that is caught.
    idle: tuple[str, ...]  # Terms that these inputs never exercise.

    @property
    def is_blind(self) -> bool:
        return self.smallest is None or bool(self.idle)


class Audit:
    """A program compiled once with every fault. `catches` says whether some outputs fail the check."""

    def __init__(self, program: Program, bits: int, catches: Callable[[Outputs], bool]) -> None:
        self._paths, self._catches = list(program.names), catches
        self._faults = Faults(program.block)
        self.lines: dict[Source, list[Fault]] = collections.defaultdict(list)
        for fault in self._faults.numbers:
            assert fault.op.source is not None
            self.lines[fault.op.source].append(fault)
        self._run = CompiledRun(program, Arithmetic(bits, faults=self._faults))
        self.faultless = self._outputs(None, 0.0)

    def __iter__(self) -> Iterator[LineAudit]:
        for source in sorted(self.lines):
            yield LineAudit(source, self._smallest(self.lines[source]), self._idle_terms(self.lines[source]))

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
