"""`Case`: what a generator returns."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from ..comparison.tolerances import Options
from ..comparison.trees import open_node
from ..comparison.where import masks_of
from ..errors import PinError
from ..programs.calls import argument_leaves

_WIDE = ("float64", "complex128", "int64", "uint64")


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Case:
    """A reference and its arguments.

    `expected` pins outputs made elsewhere in place of the reference's own: values, or a function of no
    arguments that only `parity regen` calls. `store_inputs=False` keeps a summary of each input and not
    its values. The other options are those of `assert_parity`.
    """

    reference: Callable[..., Any]
    args: tuple[Any, ...]
    expected: Any
    store_inputs: bool
    options: Options

    def __init__(
        self,
        reference: Callable[..., Any],
        /,
        *args: Any,
        expected: Any = None,
        store_inputs: bool = True,
        grad: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        allow_nan: bool = False,
        where: Any = None,
        allow_less_precise: bool | float = False,
    ) -> None:
        __tracebackhide__ = True
        if not callable(reference):
            raise TypeError(
                f"Case takes the reference function first, not a {type(reference).__name__}. "
                "Write Case(forward, params, x), and not Case(forward(params, x))."
            )
        options = Options(
            bool(grad), rtol, atol, bool(allow_nan), masks_of(where, ("output",)), allow_less_precise
        )
        fields = {"reference": reference, "args": args, "expected": expected, "options": options}
        vars(self).update(fields, store_inputs=bool(store_inputs))


def has_expected_function(case: Case) -> bool:
    """Return whether `expected=` is a function. A callable pytree counts as a value."""
    return callable(case.expected) and open_node(case.expected) is None


def needs_x64(args: tuple[Any, ...]) -> bool:
    """Return whether x64 is on, or the arguments were made where it was: JAX would narrow them otherwise."""
    leaves = (leaf.value for leaf in argument_leaves(args).values())
    return is_x64_on() or any(isinstance(leaf, jax.Array) and is_wide(leaf.dtype.name) for leaf in leaves)


def is_wide(dtype_name: str) -> bool:
    """Return whether a JAX array has this dtype only under x64."""
    return dtype_name in _WIDE


def is_x64_on() -> bool:
    """Return whether `jax_enable_x64` is on, counting any context manager that is in force."""
    return bool(jax.enable_x64.value)


def x64_as(recorded: bool) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which x64 is as it was when the pin was written."""
    return contextlib.nullcontext() if recorded == is_x64_on() else jax.enable_x64(recorded)


def x64_error(name: str, recorded: bool) -> PinError:
    """Return the error for a pin that is used under the other value of `jax_enable_x64`."""
    then, now = ("on", "off") if recorded else ("off", "on")
    remedy = (
        "Turn it on in conftest.py, which `parity regen` loads too."
        if recorded
        else "Another test or an import may have left it on; there, use `with jax.enable_x64(True):`."
    )
    return PinError(f"{name} was recorded with jax_enable_x64 {then}, and it is {now} now. {remedy}")
