"""A program as data, its code, and that code run in JAX or in NumPy float64."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from .stages import KINDS

DTYPES = ("float32", "float16", "bfloat16")  # From the finest to the coarsest.

Leaves = dict[str, np.ndarray]


@dataclass(frozen=True)
class Stage:
    """One operation. `variant` names a rewrite or a mutation of its kind, and `upcast` runs it in float32."""

    kind: str
    constant: float | None = None
    variant: str | None = None
    upcast: bool = False


@dataclass(frozen=True)
class Chain:
    """The stages that compute the leaf `name`, from an argument or from the earlier leaf `source`."""

    name: str
    dtype: str
    stages: tuple[Stage, ...]
    source: str | None = None
    ends_in_float32: bool = False

    @property
    def output_dtype(self) -> str:
        return "float32" if self.ends_in_float32 else self.dtype


@dataclass(frozen=True)
class Program:
    """A function that returns one leaf for each chain. `seed` draws its arguments, and `str` is its code."""

    seed: int
    shape: tuple[int, int]
    chains: tuple[Chain, ...]
    jit: bool = False

    def __str__(self) -> str:
        return _code(self)


def stages_of(program: Program) -> Iterator[tuple[Chain, int, Stage]]:
    """Yield every stage with its chain and its index there."""
    for chain in program.chains:
        for index, stage in enumerate(chain.stages):
            yield chain, index, stage


def replace_stage(program: Program, leaf: str, index: int, **changes: Any) -> Program:
    """Return the program with other values in the fields of one stage."""
    chains = {chain.name: chain for chain in program.chains}
    stages = list(chains[leaf].stages)
    stages[index] = dataclasses.replace(stages[index], **changes)
    chains[leaf] = dataclasses.replace(chains[leaf], stages=tuple(stages))
    return dataclasses.replace(program, chains=tuple(chains.values()))


def arguments(program: Program) -> Leaves:
    """Draw the inputs and weights, by name and in order. A chain's values depend on no later chain."""
    width = program.shape[1]
    arrays = {}
    for number, chain in enumerate(program.chains):
        rng = np.random.default_rng([program.seed, number])
        drawn = {} if chain.source else {f"x_{chain.name}": rng.normal(size=program.shape)}
        for index, stage in enumerate(chain.stages):
            name = f"w_{chain.name}{index}"
            match KINDS[stage.kind].weight:
                case "matrix":
                    drawn[name] = rng.normal(size=(width, width)) / np.sqrt(width)
                case "bias":
                    drawn[name] = rng.normal(scale=0.5, size=width)
                case "gain":
                    drawn[name] = rng.uniform(0.5, 1.5, size=width)
        arrays |= {name: array.astype(jnp.dtype(chain.dtype)) for name, array in drawn.items()}
    return arrays


def as_jax(program: Program) -> Callable[..., dict[str, jax.Array]]:
    """Return the program as a JAX function of its arguments."""
    names = {"jnp": jnp, "lax": jax.lax, "nn": jax.nn, "jit": jax.jit}
    return _define(_code(program), names | {dtype: jnp.dtype(dtype) for dtype in DTYPES})


def as_numpy(program: Program) -> Callable[..., Leaves]:
    """Return the program as a function that works in NumPy float64 and rounds each leaf to its dtype."""
    function = _define(_code(program), _NUMPY_NAMES)

    def rounded(*args: Any) -> Leaves:
        leaves = function(*(np.asarray(arg).astype(np.float64) for arg in args))
        return {c.name: np.asarray(leaves[c.name]).astype(jnp.dtype(c.output_dtype)) for c in program.chains}

    return rounded


def oracle(program: Program, probe: Callable[[np.ndarray], np.ndarray] = lambda x: x) -> Leaves:
    """Run the program on its arguments in NumPy float64. Each stage's result passes through `probe`."""
    function = _define(_code(program, probed=True), _NUMPY_NAMES | {"probe": probe})
    return function(*(array.astype(np.float64) for array in arguments(program).values()))


def _code(program: Program, probed: bool = False) -> str:
    lines = [line for chain in program.chains for line in _chain_lines(chain, program.shape, probed)]
    lines.append("return dict(" + ", ".join(f"{c.name}={c.name}" for c in program.chains) + ")")
    header = ["@jit"] if program.jit else []
    header.append(f"def program({', '.join(arguments(program))}):")
    return "\n".join(header + [f"    {line}" for line in lines])


def _chain_lines(chain: Chain, shape: tuple[int, int], probed: bool) -> Iterator[str]:
    if chain.source:
        yield f"x = {chain.source}.astype({chain.dtype})"
    else:
        yield f"x = x_{chain.name}  # {chain.dtype}{list(shape)}"
    for index, stage in enumerate(chain.stages):
        kind = KINDS[stage.kind]
        code = (kind.rewrites | kind.mutations)[stage.variant] if stage.variant else kind.code
        weight = f"w_{chain.name}{index}"
        if stage.upcast:
            weight += ".astype(float32)"
            yield "x = x.astype(float32)"
        yield from code.format(c=stage.constant, w=weight, n=shape[1]).splitlines()
        stays_wide = chain.ends_in_float32 and index == len(chain.stages) - 1
        if stage.upcast and not stays_wide:
            yield f"x = x.astype({chain.dtype})"
        if probed:
            yield "x = probe(x)"
    yield f"{chain.name} = x.astype(float32)" if chain.ends_in_float32 else f"{chain.name} = x"


def _define(code: str, names: dict[str, Any]) -> Callable[..., Any]:
    # Running the printed text means that a failure shows exactly what ran.
    scope = dict(names)
    exec(compile(code, "<random program>", "exec"), scope)
    return scope["program"]


def _gelu(x: np.ndarray, approximate: bool = True) -> np.ndarray:
    if approximate:
        return x * scipy.special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))
    return x * scipy.special.ndtr(x)


def _scan(step: Callable[..., Any], carry: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    outputs = []
    for row in rows:
        carry, output = step(carry, row)
        outputs.append(output)
    return carry, np.stack(outputs)


# What the code's names mean in the oracle. Every dtype is float64, so that no cast rounds.
_NUMPY_NAMES = {
    "jnp": np,
    "lax": SimpleNamespace(rsqrt=lambda x: x**-0.5, erfc=scipy.special.erfc, scan=_scan),
    "nn": SimpleNamespace(
        gelu=_gelu,
        sigmoid=scipy.special.expit,
        silu=lambda x: x * scipy.special.expit(x),
        softmax=scipy.special.softmax,
    ),
    "jit": lambda function: function,
} | dict.fromkeys(DTYPES, np.float64)
