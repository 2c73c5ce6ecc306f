"""The tapes of one function's PyTorch calls: recorded in a real run, and replayed while it is traced."""

import contextlib
import contextvars
import dataclasses
import re
from collections.abc import Iterator

import numpy as np

from ..program import Block
from .tape import Instruction, Replay, Tape

_SCOPE = re.compile(r"pytorch_(\d+)_")


class NotRecorded(Exception):
    """A function that is being traced calls PyTorch, which needs real values. It must be recorded first."""


@dataclasses.dataclass
class Recordings:
    """The tapes of one function's PyTorch calls, in order.

    `tapes` is None until the function has been recorded.
    """

    tapes: list[Tape] | None = None
    is_replaying: bool = False
    _position: int = 0
    _forward_only: bool = False
    _replayed: list[Instruction] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        self.tapes, self.is_replaying = [], False
        with _activate(self):
            yield

    @contextlib.contextmanager
    def replay(self, forward_only: bool) -> Iterator[None]:
        """Replay the tapes during one call of the function. Its PyTorch calls get them in order."""
        self.is_replaying, self._position, self._forward_only = True, 0, forward_only
        with _activate(self):
            yield

    def new_tape(self) -> Tape:
        assert self.tapes is not None
        self.tapes.append(Tape())
        return self.tapes[-1]

    def next_replay(self) -> Replay:
        if self.tapes is None:
            raise NotRecorded
        if self._position == len(self.tapes):
            raise NotImplementedError("it calls PyTorch more often when it is traced than when it is run")
        tape, self._position = self.tapes[self._position], self._position + 1
        return Replay(dataclasses.replace(tape, backward=None) if self._forward_only else tape, self._scope)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Return the weights of every model that was called, under PyTorch's names."""
        return {name: x for tape in reversed(self.tapes or ()) for name, x in tape.weights.items()}

    def label(self, block: Block) -> None:
        """Give each operation that came from a tape its place in the PyTorch model."""
        for op in block.walk() if self._replayed else ():
            if numbers := _SCOPE.findall(op.scope):
                instruction = self._replayed[int(numbers[-1])]
                op.origin, op.scope = instruction.origin, ""
                if op.name == "pure_callback":
                    op.name = instruction.name

    def _scope(self, instruction: Instruction) -> str:
        self._replayed.append(instruction)
        return f"pytorch_{len(self._replayed) - 1}_"


_current: contextvars.ContextVar[Recordings | None] = contextvars.ContextVar("recordings", default=None)


def current_recordings() -> Recordings | None:
    """Return the recordings in use.

    Outside a trace and its recording there are none, and PyTorch simply runs.
    """
    return _current.get()


@contextlib.contextmanager
def _activate(recordings: Recordings) -> Iterator[None]:
    token = _current.set(recordings)
    try:
        yield
    finally:
        _current.reset(token)
