"""Reading a pin's file, and remembering what was made from it for as long as its bytes stay the same."""

import collections
import dataclasses
import math
import threading
from pathlib import Path
from typing import Any

from ..files.disk import reading
from ..files.pin_format import Record, decode

# What is kept besides the latest pin. Each xdist worker has its own, and already costs about as much.
_BUDGET_BYTES = 256 << 20


@dataclasses.dataclass
class Remembered:
    """A file's content and record. `made` was built from them, and holds as long as `key` does."""

    content: bytes
    record: Record
    size: int
    key: Any = None
    made: Any = None


class _Memory:
    """The most recently used files, within a budget."""

    def __init__(self) -> None:
        self.files: collections.OrderedDict[Path, Remembered] = collections.OrderedDict()
        self.size = 0
        self.lock = threading.Lock()

    def keep(self, file: Path, remembered: Remembered) -> None:
        with self.lock:
            old = self.files.pop(file, None)
            self.size -= old.size if old else 0
            while self.size > _BUDGET_BYTES:
                self.size -= self.files.popitem(last=False)[1].size
            self.files[file] = remembered
            self.size += remembered.size


_memory = _Memory()


def remember(file: Path, remedy: str) -> Remembered:
    """The file as it is now. Its bytes are read each time, since a size and a timestamp can miss a change."""
    __tracebackhide__ = True
    with reading(file, remedy) as (stream, _):
        content = stream.read()
        remembered = _memory.files.get(file)
        if remembered is None or remembered.content != content:
            record = decode(content)
            remembered = Remembered(content, record, 2 * len(content) + _argument_bytes(record))
    _memory.keep(file, remembered)
    return remembered


def read_pin(file: Path, remedy: str = "Restore it from version control.") -> Record:
    """The record in a pin's file, for one use."""
    __tracebackhide__ = True
    with reading(file, remedy) as (stream, _):
        return decode(stream.read())


def _argument_bytes(record: Record) -> int:
    """An estimate at four bytes an element, which also counts inputs that the file only summarises."""
    return sum(4 * math.prod(entry.shape) for entry in record.inputs if entry.is_array)
