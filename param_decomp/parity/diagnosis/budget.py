"""What a diagnosis may spend.

The settings bound its time and memory. Within those, its work is counted by estimates, so that it takes the
same path on every machine and under any load.
"""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator

from ..engine.costs import costs_of
from ..programs.program import Program

# A diagnosis may work for as long as it takes to compile and run both programs this many times.
_FIRST_CALLS = 5.0
# Tiny programs get this many seconds all the same, since nobody waits for so little.
_LEAST_WORK = 1.5


class OverBudget(Exception):
    """Locating gave up. The message says which limit to raise."""


@dataclasses.dataclass
class Budget:
    """The time and memory that locating may take. Its clock starts when it is created."""

    seconds: float
    megabytes: float
    keeps_values: bool = True
    # Both are estimated seconds: what is allowed for optional work, and what has been done.
    allowance: float = math.inf
    work: float = 0.0
    _start: float = dataclasses.field(default_factory=time.monotonic)
    _spent: float = 0.0

    def allow_for(self, *programs: Program) -> None:
        """Set the allowance from the programs' first calls. One that is alone has the share of two."""
        mean = sum(costs_of(program.block).compiled for program in programs) / len(programs)
        self.allowance = max(2 * _FIRST_CALLS * mean, 2 * _LEAST_WORK / len(programs))

    def has_room(self, share: float = 1.0) -> bool:
        """Return whether the work is still under that share of the allowance, and time is left."""
        return self.work < share * self.allowance and time.monotonic() - self._start < share * self.seconds

    @contextlib.contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Allow only a share of the work that is left, so that later steps get their turn."""
        whole = self.allowance
        self.allowance = min(whole, self.work + share * (whole - self.work))
        try:
            yield
        finally:
            self.allowance = whole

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

    def release(self, size: int) -> None:
        """Take back bytes that are no longer held."""
        self._spent -= size
