"""One attempt at a proof for each variant of the other benchmarks, and for generated mutants."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.programs.trace import Untraceable
from param_decomp.parity.proofs.prove import Proof, prove

from ..detection.family import HALF
from ..detection.programs import FAMILIES
from ..detection.rules import DOUBLE
from ..detection.scoring import inputs, is_identical
from ..random_programs.drawing import draw_mutation, draw_program, draw_rewrite
from ..random_programs.program import arguments, as_jax

# The rewrites that do more than rearrange. They were sorted after the first results were seen.
NOT_REARRANGED = {
    "rewrites by another algorithm": {
        "conjugate_gradients / fixed count",
        "kepler / Halley",
        "kepler / better start",
        "gaussian_process / LU",
        "least_squares / SVD",
        "spectra / QR first",
        "long_convolution / direct",
        "long_convolution / complex transform",
        "long_convolution / more padding",
        "spectrogram / DFT matrix",
        "fft_convolution / fftconvolve",
        "fft_convolution / rfft",
    },
    "rewrites that differ on an index out of range": {
        "message_passing / one-hot matmul",
        "cross_entropy / soft targets",
        "token_losses / one-hot",
        "chunked_loss / vocabulary",
    },
    "rewrites that take a finite fill for minus infinity": {
        "attention / jax.nn",
        "attention / blockwise",
        "decoding / scan",
        "decoding / loop",
    },
    "rewrites with constants that round otherwise": {
        "transformer_block / RoPE table in the input dtype",
        "asian_option / divide to discount",
    },
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """`group` is the row of the totals in which it counts."""

    name: str
    group: str
    is_bug: bool
    proof: Proof
    seconds: float

    def __str__(self) -> str:
        outcome = f"proved, {self.proof.chance:.0e}" if self.proof.proved else self.proof.obstacle
        return "; ".join(
            [f"{self.name} ({self.group}, {self.seconds:.2f} s): {outcome}", *self.proof.differences]
        )


def attempt(
    candidate: Callable[..., Any], reference: Callable[..., Any], args: Sequence[Any]
) -> tuple[Proof, float]:
    """Return the proof, and the CPU seconds that it took after tracing."""
    try:
        programs = [Side(fn, args, Options()).program({}) for fn in (candidate, reference)]
    except Untraceable as error:
        return Proof(False, obstacle=str(error)), 0.0
    start = time.process_time()
    return prove(*programs), time.process_time() - start


def family_trials(name: str, dtypes: Sequence[str]) -> list[Trial]:
    family, trials = FAMILIES[name], []
    groups = {
        "rewrite": "rewrites that only rearrange",
        "formula": "bugs of formula",
        "precision": "bugs of precision",
    }
    for dtype, variant in itertools.product([x for x in family.dtypes if x in dtypes], family.variants):
        candidate = functools.partial(family.program, v=variant)
        with jax.enable_x64(dtype in DOUBLE):
            args, kind = jax.device_put(inputs(family, dtype, family.scales[1], 0)), family.kind(variant)
            result = attempt(candidate, family.program, args)
            # Half precision swallows some bugs whole, such as a cast to itself. `detection` drops them too.
            if kind != "rewrite" and dtype in HALF and is_identical(candidate(*args), family.program(*args)):
                continue
        label = f"{name} / {variant}"
        group = next((reason for reason, labels in NOT_REARRANGED.items() if label in labels), groups[kind])
        trials.append(Trial(label, f"{dtype} {group}", kind != "rewrite", *result))
    return trials


def library_trials(name: str) -> list[Trial]:
    from ..libraries.pairs import PAIRS  # They need the `bench` extra.

    pair, groups = PAIRS[name], {False: "library pairs", True: "bugs in library pairs"}
    return [
        Trial(name, group, is_bug, *attempt(*pair.sides("float32", is_bug), pair.inputs("float32")))
        for is_bug, group in groups.items()
    ]


def generated_trials(seeds: Sequence[int], rewrites: bool) -> list[Trial]:
    """Try a mutant of each random program, and with `rewrites` a harmless rewrite of it too."""
    trials = []
    for seed in seeds:
        program = draw_program(seed)
        args, edits = list(arguments(program).values()), {"generated mutants": draw_mutation(program)}
        if rewrites:
            edits["generated rewrites"] = draw_rewrite(program)
        for group, edit in edits.items():
            result = attempt(as_jax(edit.program), as_jax(program), args)
            name = f"seed {seed} / {', '.join(edit.changes)}"
            trials.append(Trial(name, group, bool(edit.changed_leaves), *result))
    return trials
