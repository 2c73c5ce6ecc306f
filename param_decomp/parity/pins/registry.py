"""Each module's list of the pins that it defines.

The list lives in the module itself. It therefore holds a generator whose name a later one has taken,
and is gone when the module is. This file does not import JAX, which a conftest.py may yet configure.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pin import Pin

_KEY = "__parity_pins__"


def register(namespace: dict[str, Any], pins: Iterable["Pin"]) -> None:
    """Add pins to a module's list, and mark those that would share a file."""
    spec = namespace.get("__spec__")
    if _KEY not in namespace or namespace[_KEY][0] is not spec:  # Reloading keeps all but the spec.
        namespace[_KEY] = spec, {}
    known: dict[str, Pin] = namespace[_KEY][1]
    for pin in pins:
        first = known.setdefault(pin.name.casefold(), pin)
        if first is not pin:
            first.rival, pin.rival = pin.line, first.line


def registered(namespace: Mapping[str, Any]) -> list["Pin"]:
    """A module's pins, in the order of their definition."""
    return list(namespace[_KEY][1].values()) if _KEY in namespace else []
