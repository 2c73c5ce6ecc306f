"""A pair of a library's own code and a user's rewrite of it, and the trials that are run on a pair."""

import dataclasses
import functools
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from param_decomp import parity

from ..detection.family import Random, widened
from ..detection.scoring import cast
from ..locating import right_lines

# Correct rewrites agree to this share of a leaf's largest value in float32: about a hundred roundings.
AGREEMENT = 1e-5


@dataclasses.dataclass(frozen=True)
class Pair:
    """`rewrite(*args)` equals `library(*args)`, and `rewrite(*args, v=bug)` does not.

    `arguments(rng)` gives NumPy arrays, whose floats are rounded to each dtype in turn. `needs_float32`
    says why the library cannot compute in bfloat16, if so. Both sides then compute in float32, and only
    their inputs and results are stored in bfloat16.
    """

    library: Callable[..., Any]
    rewrite: Callable[..., Any]
    arguments: Callable[[Random], tuple[Any, ...]]
    bug: str
    needs_float32: str = ""
    library_is_candidate: bool = False

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    def inputs(self, dtype: str) -> tuple[Any, ...]:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return jax.device_put(cast(self.arguments(rng), dtype))

    def sides(self, dtype: str, is_bug: bool) -> list[Callable[..., Any]]:
        """The candidate and the reference."""
        sides = [functools.partial(self.rewrite, v=self.bug if is_bug else ""), self.library]
        if self.needs_float32:
            sides = [functools.partial(_in_float32, side, dtype) for side in sides]
        return [jax.jit(side) for side in (sides[::-1] if self.library_is_candidate else sides)]


@dataclasses.dataclass(frozen=True)
class Trial:
    """What `assert_parity` said of one variant. `line` is "right", "wrong" or "none"."""

    pair: str
    dtype: str
    is_bug: bool
    verdict: str
    line: str
    seconds: float
    is_weakened: bool
    detail: str

    def __str__(self) -> str:
        variant = "bug" if self.is_bug else "correct"
        return (
            f"{self.pair:26} {self.dtype:8} {variant:7} {self.verdict:12} line: {self.line:5} "
            f"{self.seconds:5.1f} s  {self.detail}"
        )


def trial(pair: Pair, dtype: str, is_bug: bool) -> Trial:
    args, sides, start = pair.inputs(dtype), pair.sides(dtype, is_bug), time.process_time()
    try:
        report = parity.assert_parity(*sides, *args)
    except (parity.Mismatch, parity.Inconclusive) as failure:
        report = failure.report
    except Exception as error:  # This runs third-party code, and a crash on it is one of the results.
        detail = f"{type(error).__name__}: {error}".splitlines()[0]
        return Trial(pair.name, dtype, is_bug, "crash", "none", time.process_time() - start, False, detail)
    seconds = time.process_time() - start
    line, details = "none", [f"used {report.used:.3g}"]
    # The bug is always in the rewrite, so the line that counts is on the rewrite's side.
    found = report.divergence
    place = found and (found.reference if pair.library_is_candidate else found.candidate)
    if place and place.file:
        computed = _widened(args) if pair.needs_float32 else args
        is_right = is_bug and (place.file, place.line) in right_lines(pair.rewrite, pair.bug, computed)
        line = "right" if is_right else "wrong"
        details.append(f"{place.short_file}:{place.line}")
    details += [f"weakened: {reason}" for reason in report.weakened]
    return Trial(
        pair.name, dtype, is_bug, report.verdict, line, seconds, bool(report.weakened), "; ".join(details)
    )


def difference(pair: Pair, dtype: str, is_bug: bool) -> float:
    """The largest difference of the two sides as a share of its leaf's largest value, by NumPy alone."""
    args = pair.inputs(dtype)
    candidate, reference = (jax.device_get(side(*args)) for side in pair.sides(dtype, is_bug))

    def share(got: np.ndarray, expected: np.ndarray) -> float:
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"{pair.name}: {jax.typeof(got)} stands for {jax.typeof(expected)}.")
        got, expected = got.astype(float), expected.astype(float)
        return np.abs(got - expected).max() / np.abs(expected).max()

    return float(np.max(jax.tree.leaves(jax.tree.map(share, candidate, reference))))


def totals(trials: list[Trial]) -> str:
    lines = [
        "| Dtype | False alarms | Bugs caught | Line right | Wrong | None | Crashes | Weakened | CPU s |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for dtype in (*dict.fromkeys(t.dtype for t in trials), "all"):
        group = [t for t in trials if dtype in (t.dtype, "all")]
        correct, bugs = [t for t in group if not t.is_bug], [t for t in group if t.is_bug]
        caught = [t for t in bugs if t.verdict == "fail"]
        cells = (
            dtype,
            f"{sum(t.verdict in ('fail', 'inconclusive') for t in correct)} of {len(correct)}",
            f"{len(caught)} of {len(bugs)}",
            *(sum(t.line == line for t in caught) for line in ("right", "wrong", "none")),
            sum(t.verdict == "crash" for t in group),
            sum(t.is_weakened for t in group),
            round(sum(t.seconds for t in group)),
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _widened(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return jax.tree.map(lambda x: widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, args)


def _in_float32(fn: Callable[..., Any], dtype: str, *args: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype), fn(*_widened(args)))
