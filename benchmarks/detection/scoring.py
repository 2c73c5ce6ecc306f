"""Running every variant of a family, and having each rule judge its outputs."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np

from param_decomp import parity
from param_decomp.parity.checks.check import judge_candidate, one_check
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options

from .family import HALF, Family, Kind
from .programs import FAMILIES
from .rules import DOUBLE, peers, rms

# A bug is evident if it moves some leaf by this many times the reference's own rounding error. The rest
# are planted all the same, but in a narrow dtype no rule could tell many of them from a rewrite.
EVIDENT = 10


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One variant on one set of inputs, and each rule's verdict on it."""

    family: str
    variant: str
    dtype: str
    scale: float
    seed: int
    kind: Kind
    is_evident: bool
    is_scalar: bool
    verdicts: dict[str, str]
    used: float | None
    weakened: tuple[str, ...]

    @property
    def is_bug(self) -> bool:
        return self.kind != "rewrite"

    def __str__(self) -> str:
        return f"{self.family} / {self.variant} / {self.dtype} / scale {self.scale:g} / seed {self.seed}"


def score(
    name: str, dtypes: Sequence[str], seeds: Sequence[int], all_scales: bool, ours: bool
) -> list[Comparison]:
    """Every comparison of a family. Parity's wrong verdicts and weakened checks are printed as they come."""
    family, results = FAMILIES[name], []
    chosen = [dtype for dtype in family.dtypes if dtype in dtypes]
    for dtype, scale, seed in itertools.product(
        chosen, family.scales if all_scales else family.scales[1:2], seeds
    ):
        with jax.enable_x64(dtype in DOUBLE):
            for result in _compare(family, dtype, scale, seed, ours):
                results.append(result)
                if ours:
                    _announce(result)
    return results


def inputs(family: Family, dtype: str, scale: float, seed: int) -> tuple[Any, ...]:
    """The arguments of one case, as NumPy arrays."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{family.name} {scale:g}".encode())])
    return tuple(cast(family.arguments(rng, scale), dtype))


def is_identical(got: Any, reference: Any) -> bool:
    """Whether a variant changes no bit of the outputs. Such a bug is left out."""
    return all(np.array_equal(a, b) for a, b in zip(_wide(got), _wide(reference), strict=True))


def _announce(result: Comparison) -> None:
    verdict = result.verdicts["parity"]
    if verdict != ("fail" if result.is_bug else "pass"):
        missed = f"missed ({result.kind}{'' if result.is_evident else ', faint'})"
        click.echo(
            f"{missed if result.is_bug else 'FALSE ALARM'}: {result}: {verdict}, used {result.used:.3g}"
        )
    if result.weakened:
        click.echo(f"weakened: {result}: {result.weakened[0]}")


def candidates(
    family: Family, reference: Callable[..., Any], host: tuple[Any, ...], dtype: str
) -> Iterator[tuple[str, Any, Any]]:
    """Yield each variant's name, its function or else its outputs, and its outputs.

    Bugs that change no bit are left out.
    """
    args = jax.device_put(host)
    expected = jax.device_get(reference(*args))
    functions = {v: jax.jit(functools.partial(family.program, v=v)) for v in family.variants}
    if dtype not in DOUBLE:
        functions["eager"] = functools.partial(_eagerly, family.program)
    for variant, fn in functions.items():
        outputs = jax.device_get(fn(*args))
        if family.kind(variant) == "rewrite" or not is_identical(outputs, expected):
            yield variant, fn, outputs
    values = {} if dtype in DOUBLE else {"double precision": _in_double_precision(reference, host)}
    if family.port:
        # NumPy sums half precision in half precision, which no port would want.
        values["NumPy"] = family.port(*cast(host, "float32" if dtype in HALF else dtype))
    for variant, tree in values.items():
        outputs = jax.tree.map(lambda x, like: np.asarray(x).astype(like.dtype), tree, expected)
        yield variant, outputs, outputs


def report_of(check: Callable[[], parity.Report]) -> parity.Report:
    """The report of a check, whether it returns that or raises it."""
    try:
        return check()
    except (parity.Mismatch, parity.Inconclusive) as error:
        return error.report


def _compare(family: Family, dtype: str, scale: float, seed: int, ours: bool) -> Iterator[Comparison]:
    host, jitted = inputs(family, dtype, scale, seed), jax.jit(family.program)
    args = jax.device_put(host)
    reference, exact = jax.device_get(jitted(*args)), _in_double_precision(jitted, host)
    check = _parity(jitted, args) if ours else None
    leaf_dtypes = [str(leaf.dtype) for leaf in jax.tree.leaves(reference)]
    for variant, candidate, got in candidates(family, jitted, host, dtype):
        leaves = list(zip(_wide(got), _wide(reference), _wide(exact), leaf_dtypes, strict=True))
        verdicts = {
            n: "pass" if all(rule(*x) for x in leaves) else "fail" for n, rule in peers(dtype).items()
        }
        used, weakened = None, ()
        if check:
            report = report_of(functools.partial(check, candidate))
            verdicts, used, weakened = {"parity": report.verdict} | verdicts, report.used, report.weakened
        is_evident, is_scalar = any(_is_evident(*x) for x in leaves), all(not x[1].ndim for x in leaves)
        kind = family.kind(variant)
        yield Comparison(
            family.name, variant, dtype, scale, seed, kind, is_evident, is_scalar, verdicts, used, weakened
        )


def _in_double_precision(program: Callable[..., Any], host: tuple[Any, ...]) -> Any:
    with jax.enable_x64(True):
        return jax.device_get(program(*cast(host, "float64")))


def _eagerly(program: Callable[..., Any], *args: Any) -> Any:
    with jax.disable_jit():
        return program(*args)


def _parity(fn: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[Any], parity.Report]:
    """Judges a function as `assert_parity` does, or its outputs. It locates nothing."""
    options = Options()
    reference = Side(fn, args, options)
    baseline = functools.cache(lambda: parity.measure(fn, *args))

    def check(candidate: Any) -> parity.Report:
        if not callable(candidate):
            return baseline().compare(candidate)
        with one_check():
            return judge_candidate(Side(candidate, args, options), reference).report

    return check


def _is_evident(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    roundoff = float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.inexact) else 0
    return not rms(got - exact) <= EVIDENT * max(rms(ref - exact), roundoff * rms(exact))


def cast(tree: Any, dtype: str) -> Any:
    """NumPy arrays with their floats in `dtype`, and their integers in int32."""
    real = jnp.finfo(dtype).dtype

    def leaf(x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return x.astype(np.result_type(real, np.complex64))
        if x.dtype == np.int64:
            return x.astype(np.int32)
        return x.astype(real) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(lambda x: leaf(np.asarray(x)), tree)


def _wide(tree: Any) -> list[np.ndarray]:
    return [np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in jax.tree.leaves(tree)]
