"""What is kept of a pin between checks, while its file and its generator's surroundings stay the same."""

import dataclasses
import inspect
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cachetools
import jax

from ..files.disk import open_file
from ..files.pin_format import PinRecord, decode
from .case import is_x64_on

# What is kept of opened pins. Each xdist worker has its own, and already costs about as much.
_BUDGET_BYTES = 256 << 20


@dataclasses.dataclass
class OpenFile:
    """A file's content and record. `made` was built from them, and holds as long as `key` does."""

    content: bytes
    record: PinRecord
    size: int
    key: Any = None
    made: Any = None


# The most recently used files. One that is over the whole budget counts as just that, so it is kept alone.
_memory: cachetools.LRUCache[Path, OpenFile] = cachetools.LRUCache(
    _BUDGET_BYTES, getsizeof=lambda opened: min(opened.size, _BUDGET_BYTES)
)
_memory_lock = threading.Lock()


def read_file(file: Path, remedy: str) -> OpenFile:
    """Read the file as it is now. That is done each time, since a size and a timestamp can miss a change."""
    __tracebackhide__ = True
    with open_file(file, remedy) as (stream, _):
        content = stream.read()
        with _memory_lock:
            cached = _memory.get(file)
        if cached is None or cached.content != content:
            record = decode(content)
            cached = OpenFile(content, record, 2 * len(content) + _argument_bytes(record))
    with _memory_lock:
        _memory[file] = cached
    return cached


def _argument_bytes(record: PinRecord) -> int:
    """Estimate the arguments' size at four bytes an element, with inputs that the file only summarises."""
    return sum(4 * math.prod(entry.shape) for entry in record.inputs if entry.is_array)


def surroundings(function: Callable[..., Any]) -> list[object]:
    """Return what a test might change under a generator: JAX's settings, and the variables it reads."""
    function, config = inspect.unwrap(function), jax.config
    found: list[object] = [
        is_x64_on(),
        config.jax_threefry_partitionable,  # type: ignore[attr-defined]
        config.jax_default_prng_impl,  # type: ignore[attr-defined]
        config.jax_default_device,  # type: ignore[attr-defined]
        jax.sharding.get_abstract_mesh(),
    ]
    found += map(function.__globals__.get, function.__code__.co_names)
    return found + [cell.cell_contents for cell in function.__closure__ or ()]


def are_the_same(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))
