"""The name of a pin's file: `generator-value-value`."""

import enum
import re
from collections.abc import Iterable

import numpy as np

from ..errors import PinError
from ..files.dtypes import as_dtype

# File systems allow 255 bytes, of which ".npz" takes four.
_LONGEST = 251


def label(value: object) -> str:
    """How a parameter's value is written in a name. `"float32"` and `jnp.float32` are written alike."""
    __tracebackhide__ = True
    if isinstance(value, enum.Enum):
        return value.name
    if (dtype := as_dtype(value)) is not None:
        return dtype.name
    if isinstance(value, tuple | list):
        return "_".join(label(part) for part in value)
    if value is None or isinstance(value, str | int | float | np.number | np.bool_):
        return str(value)
    raise PinError(
        f"A {type(value).__name__} cannot be a pin's parameter, since it has no stable name. "
        "Use strings, numbers, dtypes, enum members or tuples of them, and let the generator look it up."
    )


def file_stem(generator: str, labels: Iterable[str]) -> str:
    """One file's name on any system. Separators are escaped, so it cannot lead out of its folder."""
    __tracebackhide__ = True
    if not generator.isidentifier():
        raise PinError(f"{generator!r} cannot name a pin. Put @pin on a function made with `def`.")
    stem = "-".join([generator, *(re.sub(r"[^A-Za-z0-9_.+-]", _escaped, text) for text in labels)])
    if len(stem.encode()) > _LONGEST:
        raise PinError(f"The pin {stem[:60]}... has too long a name for a file. Shorten its parameters.")
    return stem


def _escaped(character: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in character[0].encode(errors="surrogatepass"))
