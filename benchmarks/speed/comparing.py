"""`assert_close` on large arrays and on many leaves."""

import contextlib
import functools
import tracemalloc
from collections.abc import Callable, Iterator

import chex
import jax
import numpy as np

from param_decomp import parity

from .ratios import Row, at_most, faster, ratio


def _quietly(check: Callable[..., object], *sides: object, **options: float) -> Callable[[], None]:
    def run() -> None:
        with contextlib.suppress(AssertionError):
            check(*sides, **options)

    return run


def _tree(leaves: int, factor: float) -> dict[str, jax.Array]:
    values = np.random.default_rng(0).standard_normal((leaves, 8, 8), np.float32) * np.float32(factor)
    return jax.device_put({f"leaf{i}": value for i, value in enumerate(values)})


def rows() -> Iterator[Row]:
    ours = functools.partial(_quietly, parity.assert_close)
    expected = np.random.default_rng(0).standard_normal(1 << 26, np.float32)
    for outcome, factor in (("passing", 1 + 1e-6), ("failing", 1.01)):
        actual = expected * np.float32(factor)
        work = f"`assert_close` on two 256 MiB arrays, {outcome}"
        theirs = _quietly(np.testing.assert_allclose, actual, expected, rtol=1e-4, atol=1e-5)
        yield faster(work, "`assert_allclose`", ratio(ours(actual, expected), theirs, rounds=3), 8)
        tracemalloc.start()
        ours(actual, expected)()
        yield at_most("Its extra memory", "", tracemalloc.get_traced_memory()[1] / 2**20, 32, " MiB")
        tracemalloc.stop()
    tenth = slice(expected.size // 10)
    growth = ratio(ours(actual, expected), ours(actual[tenth], expected[tenth]))
    yield at_most("Ten times the elements", "25.6 MiB", growth, 12)

    sides = _tree(5000, 1 + 1e-6), _tree(5000, 1)
    theirs = _quietly(chex.assert_trees_all_close, *sides, rtol=1e-4, atol=1e-5)
    yield faster("`assert_close` on 5,000 small leaves", "chex", ratio(ours(*sides), theirs), 3)
    growth = ratio(ours(*sides), ours(_tree(500, 1 + 1e-6), _tree(500, 1)))
    yield at_most("Ten times the leaves", "500 leaves", growth, 12)
