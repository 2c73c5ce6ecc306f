"""The tapes of one function's PyTorch calls: recorded in a real run, and played while it is traced."""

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
class Deck:
    """`tapes` is None until the function has been recorded."""

    tapes: list[Tape] | None = None
    is_playing: bool = False
    _position: int = 0
    _forward_only: bool = False
    _played: list[Instruction] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.tapes, self.is_playing = [], False
        with _loaded(self):
            yield

    @contextlib.contextmanager
    def playing(self, forward_only: bool) -> Iterator[None]:
        """A context for one call of the function, whose PyTorch calls get their tapes in order."""
        self.is_playing, self._position, self._forward_only = True, 0, forward_only
        with _loaded(self):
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
        """The weights of every model that was called, under PyTorch's names."""
        return {name: x for tape in reversed(self.tapes or ()) for name, x in tape.weights.items()}

    def label(self, block: Block) -> None:
        """Give each operation that came from a tape its place in the PyTorch model."""
        for op in block.walk() if self._played else ():
            if numbers := _SCOPE.findall(op.scope):
                instruction = self._played[int(numbers[-1])]
                op.origin, op.scope = instruction.origin, ""
                if op.name == "pure_callback":
                    op.name = instruction.name

    def _scope(self, instruction: Instruction) -> str:
        self._played.append(instruction)
        return f"pytorch_{len(self._played) - 1}_"


_present: contextvars.ContextVar[Deck | None] = contextvars.ContextVar("deck", default=None)


def present_deck() -> Deck | None:
    """None outside a trace and its recording, where PyTorch simply runs."""
    return _present.get()


@contextlib.contextmanager
def _loaded(deck: Deck) -> Iterator[None]:
    token = _present.set(deck)
    try:
        yield
    finally:
        _present.reset(token)
