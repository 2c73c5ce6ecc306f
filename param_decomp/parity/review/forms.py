"""The approximate assertions that a review knows, and the tolerance that each call of one stands for.

Each form has a function with the assertion's own parameters, which returns the two sides and the tolerance.
This module is loaded before the suite, and so imports neither JAX nor NumPy.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Literal

Style = Literal["sum", "larger", "decimal", "places", "significant", "ulps"]


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """What an assertion allows, and the `keywords` that set its `rtol` and its `atol`, where it has any.

    The `style` is how the two are combined, or else what the one keyword counts.
    """

    rtol: float
    atol: float
    keywords: tuple[str, str] = ("rtol", "atol")
    style: Style = "sum"

    def allowed(self, expected_sizes: Any) -> Any:
        """Give the error that is allowed beside expected values of these sizes."""
        relative = self.rtol * expected_sizes
        return relative.clip(min=self.atol) if self.style == "larger" else relative + self.atol

    def __str__(self) -> str:
        names = self.keywords if self.style in ("sum", "larger") else ("rtol", "atol")
        given = zip(self.keywords, names, (self.rtol, self.atol), strict=True)
        return ", ".join(f"{name}={value:.3g}" for keyword, name, value in given if keyword)


Sides = list[tuple[Any, Any, Tolerance]]
"""The actual and the expected values of each leaf that one call compares."""


@dataclasses.dataclass(frozen=True)
class Form:
    """Where an assertion is defined, and how to read its arguments. A predicate answers and never raises."""

    module: str
    name: str
    read: Callable[..., Sides]
    is_predicate: bool = False


def _assert_allclose(actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, *_: Any, **__: Any) -> Sides:
    return [(actual, desired, Tolerance(float(rtol), float(atol)))]


def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any) -> Sides:
    return _assert_allclose(a, b, rtol, atol)


def _torch_allclose(input: Any, other: Any, rtol: Any = 1e-5, atol: Any = 1e-8, *_: Any, **__: Any) -> Sides:
    return _assert_allclose(input, other, rtol, atol)


def _almost_equal(actual: Any, desired: Any, decimal: int = 7, *_: Any, **__: Any) -> Sides:
    return [(actual, desired, Tolerance(0.0, 1.5 * 10.0**-decimal, ("", "decimal"), "decimal"))]


def _array_almost_equal(actual: Any, desired: Any, decimal: int = 6, *_: Any, **__: Any) -> Sides:
    return _almost_equal(actual, desired, decimal)


def _approx_equal(actual: Any, desired: Any, significant: int = 7, *_: Any, **__: Any) -> Sides:
    exponent = int(f"{(abs(float(actual)) + abs(float(desired))) / 2:e}".partition("e")[2])
    tolerance = Tolerance(0.0, 10.0 ** (exponent + 1 - significant), ("", "significant"), "significant")
    return [(actual, desired, tolerance)]


def _within_nulp(x: Any, y: Any, nulp: float = 1) -> Sides:
    # A unit in the last place is between a half and one times this, relative to the value.
    epsilon = float(sys.modules["jax"].numpy.finfo(x.dtype).eps)
    return [(x, y, Tolerance(nulp * epsilon, 0.0, ("nulp", ""), "ulps"))]


def _within_max_ulp(a: Any, b: Any, maxulp: float = 1, *_: Any, **__: Any) -> Sides:
    return _within_nulp(a, b, maxulp)


def _unittest_almost_equal(
    first: Any, second: Any, places: Any = None, msg: Any = None, delta: Any = None
) -> Sides:
    if delta is not None:
        return [(first, second, Tolerance(0.0, float(delta), ("", "delta")))]
    return [
        (
            first,
            second,
            Tolerance(0.0, 0.5 * 10.0 ** -(7 if places is None else places), ("", "places"), "places"),
        )
    ]


def _trees_all_close(*trees: Any, rtol: Any = 1e-6, atol: Any = 0.0, **_: Any) -> Sides:
    first, *others = map(sys.modules["jax"].tree.leaves, trees)
    pairs = (pair for other in others for pair in zip(first, other, strict=True))
    return [(actual, expected, Tolerance(float(rtol), float(atol))) for actual, expected in pairs]


# PyTorch's defaults for `assert_close`, by dtype, with those of any other float last.
_TORCH_DEFAULTS = {
    "bfloat16": (1.6e-2, 1e-5),
    "float16": (1e-3, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "": (1e-7, 1e-7),
}


def _torch_assert_close(actual: Any, expected: Any, *, rtol: Any = None, atol: Any = None, **_: Any) -> Sides:
    def tolerance(*pair: Any) -> Tolerance:
        dtypes = [str(getattr(x, "dtype", "")).removeprefix("torch.") for x in pair]
        default = max(_TORCH_DEFAULTS.get(dtype, _TORCH_DEFAULTS[""]) for dtype in dtypes)
        return Tolerance(*default) if rtol is None else Tolerance(float(rtol), float(atol))

    return [(*pair, tolerance(*pair)) for pair in _paired(actual, expected)]


def read_approx(actual: Any, /, expected: Any, rel: Any = None, abs: Any = None, *_: Any, **__: Any) -> Sides:
    """Read a comparison of `actual` with `pytest.approx`, which takes the other parameters."""
    rtol = rel if rel is not None else 1e-6 if abs is None else 0.0
    tolerance = Tolerance(float(rtol), float(1e-12 if abs is None else abs), ("rel", "abs"), "larger")
    return [(*pair, tolerance) for pair in _paired(actual, expected)]


def _paired(actual: Any, expected: Any) -> list[tuple[Any, Any]]:
    """Pair the leaves of mappings and of sequences of arrays. A sequence of numbers is one leaf."""
    if hasattr(expected, "keys"):
        return [pair for key in expected for pair in _paired(actual[key], expected[key])]
    if isinstance(expected, list | tuple) and not all(isinstance(x, int | float) for x in expected):
        return functools.reduce(list.__add__, map(_paired, actual, expected), [])
    return [(actual, expected)]


FORMS = (
    Form("numpy.testing", "assert_allclose", _assert_allclose),
    Form("numpy.testing", "assert_almost_equal", _almost_equal),
    Form("numpy.testing", "assert_array_almost_equal", _array_almost_equal),
    Form("numpy.testing", "assert_approx_equal", _approx_equal),
    Form("numpy.testing", "assert_array_almost_equal_nulp", _within_nulp),
    Form("numpy.testing", "assert_array_max_ulp", _within_max_ulp),
    Form("chex._src.asserts", "assert_trees_all_close", _trees_all_close),
    Form("torch.testing", "assert_close", _torch_assert_close),
    Form("unittest", "TestCase.assertAlmostEqual", _unittest_almost_equal),
    *(
        Form(module, name, _allclose, True)
        for module in ("numpy", "jax.numpy")
        for name in ("allclose", "isclose")
    ),
    Form("torch", "allclose", _torch_allclose, True),
)
