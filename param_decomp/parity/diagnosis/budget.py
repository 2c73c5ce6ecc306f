"""The time and memory that locating may use."""

import dataclasses
import time


class OverBudget(Exception):
    """Locating gave up. The message says which limit to raise."""


@dataclasses.dataclass
class Budget:
    """Counts down from its creation."""

    seconds: float
    megabytes: float
    _start: float = dataclasses.field(default_factory=time.monotonic)
    _spent: float = 0.0

    def spend(self, size: int = 0) -> None:
        """Account for `size` bytes that must be held."""
        self._spent += size
        if time.monotonic() - self._start > self.seconds:
            raise OverBudget(f"it took over {self.seconds:g} s; raise locate_seconds in [tool.parity]")
        if self._spent > self.megabytes * 2**20:
            raise OverBudget(f"it took over {self.megabytes:g} MB; raise locate_megabytes in [tool.parity]")

    def spares(self, size: int) -> bool:
        """Account for `size` bytes that only sharpen the answer, while half of the memory is left."""
        if self._spent + size > self.megabytes * 2**19:
            return False
        self._spent += size
        return True
