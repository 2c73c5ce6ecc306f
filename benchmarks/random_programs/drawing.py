"""Drawing a program, a rewrite and a mutation from a seed. Only the oracle decides what is kept."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from .program import DTYPES, Chain, Leaves, Program, Stage, oracle, replace_stage, stages_of
from .stages import KINDS

SHAPES = ((4, 8), (6, 12))
EQUAL = 1e-12  # Of a leaf's root mean square: well over float64's rounding, and well under float32's.
CHANGED = 1e-4  # Of a leaf's root mean square: about a thousand roundings in float32.

_MAX_AMPLIFICATION = 5  # Eight stages that each pass errors on unchanged give about 3.
_MIN_RMS, _MAX_VALUE = 0.02, 30  # Typical squares stay normal in float16, and every cube stays finite.

Item = TypeVar("Item")


@dataclass(frozen=True)
class Edit:
    """A rewrite or a mutation: the new program, what was done, and each leaf's relative movement."""

    program: Program
    changes: tuple[str, ...]
    movement: dict[str, float]

    @property
    def changed_leaves(self) -> set[str]:
        """The leaves that must fail."""
        return {name for name, moved in self.movement.items() if moved >= CHANGED}

    @property
    def equal_leaves(self) -> set[str]:
        """The leaves that must pass. One that is neither equal nor changed may have any verdict."""
        return {name for name, moved in self.movement.items() if moved <= EQUAL}


def draw_program(seed: int) -> Program:
    """Draw a well-conditioned program of 3 to 8 stages and 1 to 3 leaves."""
    rng = np.random.default_rng([seed, 0, 1])
    stages, leaves = int(rng.integers(3, 9)), int(rng.integers(1, 4))
    while True:
        chains: list[Chain] = []
        lengths = 1 + rng.multinomial(stages - leaves, [1 / leaves] * leaves)
        for name, length in zip("abc", lengths, strict=False):
            chains.append(_draw_chain(rng, name, length, chains))
        program = Program(seed, _pick(rng, SHAPES), tuple(chains))
        if is_well_conditioned(program):
            return program


def draw_rewrite(program: Program) -> Edit:
    """Draw one or several harmless rewrites, and assert with the oracle that they change nothing."""
    rng = np.random.default_rng([program.seed, 0, 2])
    stages = list(stages_of(program))
    rewritten, changes = program, []
    for position in sorted(rng.permutation(len(stages))[: _pick(rng, (1, 2, 3, len(stages)))]):
        chain, index, stage = stages[position]
        if chain.dtype != "float32" and not stage.upcast and rng.random() < 0.2:
            rewritten = replace_stage(rewritten, chain.name, index, upcast=True)
            changes.append("in float32")
        else:
            variant = _pick(rng, list(KINDS[stage.kind].rewrites))
            rewritten = replace_stage(rewritten, chain.name, index, variant=variant)
            changes.append(f"{stage.kind}: {variant}")
    if rng.random() < 0.25:
        rewritten = dataclasses.replace(rewritten, jit=True)
        changes.append("jit")
    edit = Edit(rewritten, tuple(changes), _movement(oracle(rewritten), oracle(program)))
    assert edit.equal_leaves == set(edit.movement), f"This rewrite is not equal: {edit}"
    return edit


def draw_mutation(program: Program) -> Edit:
    """Draw a change to one stage that moves some leaf by at least `CHANGED`."""
    rng = np.random.default_rng([program.seed, 0, 3])
    options, expected = list(mutations(program)), oracle(program)
    for position in rng.permutation(len(options)):
        change, mutated = options[position]
        edit = Edit(mutated, (change,), _movement(oracle(mutated), expected))
        if edit.changed_leaves:
            return edit
    raise ValueError(f"No mutation changes this program:\n{program}")


def mutations(program: Program) -> Iterator[tuple[str, Program]]:
    """Yield every named mutation, but none that moves a half-precision constant within its rounding."""
    for chain, index, stage in stages_of(program):
        kind = KINDS[stage.kind]
        for variant in kind.mutations:
            yield f"{stage.kind}: {variant}", replace_stage(program, chain.name, index, variant=variant)
        spacing = float(jnp.finfo("float32" if stage.upcast else chain.dtype).eps)
        for name, factor in kind.constant_mutations.items():
            if abs(factor - 1) > spacing:
                constant = float(f"{stage.constant * factor:.6g}")
                yield f"{stage.kind}: {name}", replace_stage(program, chain.name, index, constant=constant)


def is_well_conditioned(program: Program) -> bool:
    """Say whether every stage's values are of moderate size, and no leaf magnifies their errors much."""
    rng = np.random.default_rng(0)
    error, values = 1e-8, []

    def perturb(x: np.ndarray) -> np.ndarray:
        values.append(x)
        return x * (1 + error * rng.normal(size=np.shape(x)))

    exact = oracle(program)
    runs = [oracle(program, perturb) for _ in range(3)]
    if not all(_rms(x) >= _MIN_RMS and np.abs(x).max() <= _MAX_VALUE for x in values):
        return False
    return all(max(_movement(run, exact).values()) <= _MAX_AMPLIFICATION * error for run in runs)


def _draw_chain(rng: np.random.Generator, name: str, length: int, earlier: list[Chain]) -> Chain:
    dtype = _pick(rng, DTYPES)
    is_half = dtype != "float32"
    stages = []
    for index in range(length):
        reduces = index == length - 1 and rng.random() < 0.25
        kinds = [key for key, kind in KINDS.items() if kind.reduces == reduces]
        # Real models are richer in products than in anything else.
        kind = "matmul" if not reduces and rng.random() < 0.1 else _pick(rng, kinds)
        constant = _pick(rng, KINDS[kind].constants or (None,))
        stages.append(Stage(kind, constant, upcast=is_half and rng.random() < 0.15))
    sources = [chain.name for chain in earlier if not KINDS[chain.stages[-1].kind].reduces]
    source = _pick(rng, sources) if sources and rng.random() < 0.3 else None
    return Chain(name, dtype, tuple(stages), source, ends_in_float32=is_half and rng.random() < 0.2)


def _pick(rng: np.random.Generator, items: Sequence[Item]) -> Item:
    return items[rng.integers(len(items))]


def _movement(actual: Leaves, expected: Leaves) -> dict[str, float]:
    return {name: _rms(actual[name] - leaf) / _rms(leaf) for name, leaf in expected.items()}


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x))))
