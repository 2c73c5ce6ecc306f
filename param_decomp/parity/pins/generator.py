"""`@pin`, which makes a function a generator: the names of its pins, and the `.check` that it gains."""

import dataclasses
import enum
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np

from ..errors import PinError
from ..files.entries import as_dtype
from ..reports.report import Report
from ..settings import suggestion
from .case import Case
from .opened import check_pin
from .pin import Pin

_RESERVED = ("rtol", "atol", "allow_less_precise")
# File systems allow 255 bytes, of which ".npz" takes four.
_LONGEST = 251
# A module's pins are listed under this name in the module itself. The list therefore holds a generator
# whose name a later one has taken, and is gone when the module is.
_REGISTRY = "__parity_pins__"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Generator:
    """A function that returns a `Case`, with one pin for each combination of its parameters' labels."""

    _name: str
    _labels: Mapping[str, list[str]]
    _pins: Mapping[tuple[str, ...], Pin]

    def check(
        self,
        candidate: Callable[..., Any],
        /,
        *,
        convert: Callable[..., Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        allow_less_precise: bool | float | None = None,
        **parameters: Any,
    ) -> Report:
        """Run the candidate on the stored inputs, and raise unless it gives the pinned outputs.

        A pin that its generator no longer describes is a `PinError`. Keywords choose among a parametrised
        generator's pins. `rtol` and `atol` replace the measured tolerance for this check, and
        `allow_less_precise` replaces that of the `Case`.

        `convert` gives the candidate's arguments from the pinned ones, as in `assert_parity`. Once the
        generator has moved to the candidate's tree, it takes the stored inputs as nested dicts and lists.
        """
        __tracebackhide__ = True
        if "convert" in self._labels:  # The keyword chooses a pin of a generator that has such a parameter.
            parameters, convert = parameters | {"convert": convert}, None
        opened = self._choose_pin(parameters).open(convert=convert)
        return check_pin(opened, candidate, rtol, atol, allow_less_precise, convert)

    def __repr__(self) -> str:
        return f"<pin {self._name}>"

    def _choose_pin(self, parameters: Mapping[str, Any]) -> Pin:
        __tracebackhide__ = True
        for key in parameters:
            if key in ("grad", "allow_nan") and key not in self._labels:
                raise PinError(
                    f"{key} is recorded in the pin {self._name}, so give it to Case and not to check."
                )
            if key not in self._labels:
                hint = suggestion(key, [*self._labels, *_RESERVED])
                raise PinError(f"The generator {self._name} has no parameter {key!r}. {hint}")
        for key, labels in self._labels.items():
            choices = f"Choose from: {', '.join(labels)}."
            if key not in parameters:
                raise PinError(
                    f"{self._name} has a pin for each {key}; write .check(candidate, {key}=...). {choices}"
                )
            if label(parameters[key]) not in labels:
                raise PinError(f"{self._name} has no pin for {key}={parameters[key]!r}. {choices}")
        return self._pins[tuple(label(parameters[key]) for key in self._labels)]


@overload
def pin(function: Callable[[], Case], /) -> Generator: ...
@overload
def pin(**parameters: Iterable[Any]) -> Callable[[Callable[..., Case]], Generator]: ...
def pin(function: Any = None, /, **parameters: Iterable[Any]) -> Any:
    """Make a function that returns a `Case` the generator of `pins/<module>/<name>.npz`.

    `@pin(dtype=["float32", "bfloat16"])` makes one pin per value, which the function takes by keyword.
    `parity regen` writes the files, and `.check(candidate)` holds a candidate to one.
    """
    __tracebackhide__ = True
    values = {key: _values_by_label(key, given) for key, given in parameters.items()}
    if function is not None:
        return _make_generator(function, values)

    def decorate(function: Callable[..., Case]) -> Generator:
        __tracebackhide__ = True
        return _make_generator(function, values)

    return decorate


def _values_by_label(key: str, given: Any) -> dict[str, Any]:
    __tracebackhide__ = True
    if key in _RESERVED:
        raise PinError(
            f"{key} cannot be a parameter of @pin. To set a tolerance, give it to Case or to check."
        )
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes | type)
    listed = list(given) if is_listed else []
    if not listed:
        raise PinError(
            f"@pin takes a list of values for each parameter, such as {key}=[a, b], not {given!r}."
        )
    values = {label(value): value for value in listed}
    if len(values) < len(listed):
        raise PinError(f"Two values of @pin's {key} have one name, among {listed!r}.")
    return values


def _make_generator(function: Any, values: Mapping[str, Mapping[str, Any]]) -> Generator:
    __tracebackhide__ = True
    inner = inspect.unwrap(function) if callable(function) else function
    if not inspect.isfunction(inner):
        raise PinError(f"@pin goes on a function that returns a Case, not on {function!r}.")
    if "__file__" not in inner.__globals__:
        raise PinError(f"Define the generator {inner.__name__} in a file, since its pin is kept beside that.")
    module = Path(inner.__globals__["__file__"]).resolve()
    called = getattr(function, "__name__", inner.__name__)
    if called.startswith("test_"):
        raise PinError(
            f"@pin makes {called} a generator, which pytest would never run. Drop the test_ from its name, "
            "and write a test that calls its .check(candidate)."
        )
    pins = {}
    for labels in itertools.product(*values.values()):
        stem = file_stem(called, labels)
        file = module.parent / "pins" / module.stem / f"{stem}.npz"
        parameters = {key: values[key][text] for key, text in zip(values, labels, strict=True)}
        pins[labels] = Pin(f"{module.stem}/{stem}", file, function, parameters, inner.__code__.co_firstlineno)
    if len({pin.name.casefold() for pin in pins.values()}) < len(pins):
        raise PinError(
            f"Two pins of {called} would share one file: their values are joined by '-', and macOS and "
            "Windows ignore case. Spell the values further apart."
        )
    try:
        inspect.signature(function).bind(**values)
    except TypeError as error:
        raise PinError(
            f"The generator {called} must take exactly the parameters of its @pin ({error}). "
            "It cannot take pytest fixtures or self, since `parity regen` calls it outside any test."
        ) from None
    _register(inner.__globals__, pins.values())
    return Generator(f"{module.stem}/{called}", {key: list(values[key]) for key in values}, pins)


def label(value: object) -> str:
    """Format a parameter's value for a pin's name. `"float32"` and `jnp.float32` are written alike."""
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
    """Return a file name that is valid on any system.

    Separators are escaped, so it cannot lead out of its folder.
    """
    __tracebackhide__ = True
    if not generator.isidentifier():
        raise PinError(f"{generator!r} cannot name a pin. Put @pin on a function made with `def`.")
    stem = "-".join([generator, *(re.sub(r"[^A-Za-z0-9_.+-]", _escape, text) for text in labels)])
    if len(stem.encode()) > _LONGEST:
        raise PinError(f"The pin {stem[:60]}... has too long a name for a file. Shorten its parameters.")
    return stem


def _escape(character: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in character[0].encode(errors="surrogatepass"))


def _register(namespace: dict[str, Any], pins: Iterable[Pin]) -> None:
    """Add pins to a module's list. Two that would share a file each get the other's line as their `rival`."""
    spec = namespace.get("__spec__")
    if _REGISTRY not in namespace or namespace[_REGISTRY][0] is not spec:  # Reloading keeps all but the spec.
        namespace[_REGISTRY] = spec, {}
    known: dict[str, Pin] = namespace[_REGISTRY][1]
    for pin in pins:
        first = known.setdefault(pin.name.casefold(), pin)
        if first is not pin:
            first.rival, pin.rival = pin.line, first.line


def registered_pins(namespace: Mapping[str, Any]) -> list[Pin]:
    """Return a module's pins, in the order of their definition."""
    return list(namespace[_REGISTRY][1].values()) if _REGISTRY in namespace else []
