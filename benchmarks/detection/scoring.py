"""Running every variant of a family, and having each rule judge its outputs."""

import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from param_decomp import parity

from .family import HALF, Family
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
    is_bug: bool
    is_evident: bool
    is_scalar: bool
    verdicts: dict[str, str]
    used: float | None

    def __str__(self) -> str:
        return f"{self.family} / {self.variant} / {self.dtype} / scale {self.scale:g} / seed {self.seed}"


def score(family: Family, dtypes: Sequence[str], seeds: Sequence[int], ours: bool) -> Iterator[Comparison]:
    """Every comparison of `family`. A planted bug that changes no bit of the outputs is left out."""
    jitted = {
        v: jax.jit(functools.partial(family.program, v=v)) for v in ("", *family.rewrites, *family.bugs)
    }
    for dtype, scale, seed in itertools.product(dtypes, family.scales, seeds):
        with jax.enable_x64(dtype in DOUBLE):
            comparisons = list(_compare(family, jitted, dtype, scale, seed, ours))
        yield from comparisons


def inputs(family: Family, dtype: str, scale: float, seed: int) -> tuple[Any, ...]:
    """The arguments of one case, as NumPy arrays."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{family.name} {scale:g}".encode())])
    return tuple(_cast(family.arguments(rng, scale), dtype))


def _compare(
    family: Family, jitted: dict[str, Callable[..., Any]], dtype: str, scale: float, seed: int, ours: bool
) -> Iterator[Comparison]:
    host = inputs(family, dtype, scale, seed)
    args = jax.device_put(host)
    outputs = {v: jax.device_get(fn(*args)) for v, fn in jitted.items()}
    reference = outputs.pop("")
    like_reference = lambda tree: jax.tree.map(lambda x, r: np.asarray(x).astype(r.dtype), tree, reference)
    with jax.enable_x64(True):
        exact = jax.device_get(jitted[""](*_cast(host, "float64")))
    if dtype not in DOUBLE:
        with jax.disable_jit():
            outputs["eager"] = jax.device_get(family.program(*args))
        outputs["double precision"] = like_reference(exact)
    if family.port:
        # NumPy sums half precision in half precision, which no port would want.
        outputs["NumPy"] = like_reference(family.port(*_cast(host, "float32" if dtype in HALF else dtype)))
    judge = _parity(jitted[""], args) if ours else None
    kinds = [str(leaf.dtype) for leaf in jax.tree.leaves(reference)]
    for variant, got in outputs.items():
        leaves = list(zip(_wide(got), _wide(reference), _wide(exact), kinds, strict=True))
        is_bug = variant in family.bugs
        if is_bug and all(np.array_equal(leaf[0], leaf[1]) for leaf in leaves):
            continue
        verdicts = {
            n: "pass" if all(rule(*x) for x in leaves) else "fail" for n, rule in peers(dtype).items()
        }
        used = None
        if judge:
            report = judge(got)
            verdicts, used = {"parity": report.verdict} | verdicts, report.used
        is_evident, is_scalar = any(_is_evident(*x) for x in leaves), all(not x[1].ndim for x in leaves)
        yield Comparison(
            family.name, variant, dtype, scale, seed, is_bug, is_evident, is_scalar, verdicts, used
        )


def _parity(reference: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[Any], Any]:
    try:
        return parity.measure(reference, *args).compare
    except parity.Inconclusive as refusal:
        report = refusal.report
        return lambda outputs: report


def _is_evident(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    roundoff = float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.inexact) else 0
    return not rms(got - exact) <= EVIDENT * max(rms(ref - exact), roundoff * rms(exact))


def _cast(tree: Any, dtype: str) -> Any:
    real = jnp.finfo(dtype).dtype

    def cast(x: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(x):
            return x.astype(np.result_type(real, np.complex64))
        if x.dtype == np.int64:
            return x.astype(np.int32)
        return x.astype(real) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(lambda x: cast(np.asarray(x)), tree)


def _wide(tree: Any) -> list[np.ndarray]:
    return [np.asarray(x).astype(complex if np.iscomplexobj(x) else float) for x in jax.tree.leaves(tree)]
