"""Hashes of a traced program. There is none for one that runs outside code, which may change unseen."""

import hashlib
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..comparison.host import Keys, to_host
from ..engine.rules.rule import Kind
from ..engine.rules.table import RULES, kind_of
from ..noise.samples import place_of
from ..programs.program import Block, Program, Var

# The text of an object that says nothing of its content, and of an array that is cut short.
_OPAQUE = re.compile(r" at 0x|, \.\.\.,|\n *\.\.\.,")

_run_digests: weakref.WeakKeyDictionary[Program, str | None] = weakref.WeakKeyDictionary()


def run_digest(program: Program) -> str | None:
    """Hash a program, all its inputs, and the lines of its decisions and loops, which findings quote."""
    if program not in _run_digests:
        _run_digests[program] = _digest(program, program.inputs, with_places=True)
    return _run_digests[program]


def code_digest(program: Program) -> str | None:
    """Hash a program's operations and constants, without its arguments' values or any line number."""
    return _digest(program, program.inputs[program.arguments :], with_places=False)


def _digest(program: Program, values: Sequence[Any], with_places: bool) -> str | None:
    is_known = all(
        op.bodies or (op.name in RULES and kind_of(op) is not Kind.UNKNOWN) for op in program.block.walk()
    )
    text = "\n".join(_lines(program.block, {}, with_places))
    if not is_known or _OPAQUE.search(text):
        return None
    total = hashlib.sha256(f"{text} {program.names} {program.arguments} {program.x64}".encode())
    for value in values:
        host = to_host(value)
        array = np.ascontiguousarray(host.data if isinstance(host, Keys) else host)
        total.update(f"{array.dtype} {getattr(value, 'sharding', None)}".encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _lines(block: Block, numbers: dict[Var, int], with_places: bool) -> Iterator[str]:
    def describe(variables: list[Var]) -> list[object]:
        return [
            (
                numbers.setdefault(var, len(numbers)),
                var.type,
                None if var.literal is None else np.asarray(var.literal).tobytes().hex(),
            )
            for var in variables
        ]

    yield f"({describe(block.inputs)}"
    for op in block.ops:
        is_quoted = with_places and (op.bodies or kind_of(op) in (Kind.DECISION, Kind.QUANTISER))
        line = place_of(op).encode().hex() if is_quoted else ""
        yield f"{op.name} {op.params} {op.primitive!r} {op.carried} {line}"
        yield f"{describe(op.inputs)} {describe(op.outputs)}"
        for body in op.bodies:
            yield from _lines(body, numbers, with_places)
    yield f"{describe(block.outputs)})"
