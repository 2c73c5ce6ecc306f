"""The whole numbers that a function's code holds. A Python `int` meets them where no trace can see it."""

import contextlib
import functools
import types
from collections.abc import Iterator

# So many calls and closures are followed, which reaches the settings of an optax schedule.
_DEPTH = 3


def whole_numbers_in(thing: object, depth: int = _DEPTH) -> Iterator[int]:
    """Yield those in a function's literals, defaults, closure and globals, and in functions there."""
    if type(thing) is int or (type(thing) is float and thing.is_integer()):
        yield int(thing)
    elif isinstance(thing, types.CodeType):
        for constant in thing.co_consts:
            yield from whole_numbers_in(constant, depth)
    elif isinstance(thing, functools.partial):
        for part in (thing.func, *thing.args, *thing.keywords.values()):
            yield from whole_numbers_in(part, depth)
    elif depth and isinstance(thing, tuple | list | dict):
        for part in list(thing)[:8]:
            yield from whole_numbers_in(part, depth - 1)
    elif depth and isinstance(thing, types.FunctionType):
        parts = [thing.__code__, *(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
        parts += [thing.__globals__.get(name) for name in thing.__code__.co_names]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has not been assigned.
                parts.append(cell.cell_contents)
        for part in parts:
            yield from whole_numbers_in(part, depth - 1)
