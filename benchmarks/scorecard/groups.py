"""Every check of the benchmarks, in groups that share a reference: "suite/name/dtype"."""

import functools
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import click
import jax
import numpy as np

from param_decomp import parity

from ..detection.programs import FAMILIES
from ..detection.rules import DOUBLE
from ..detection.scoring import candidates, inputs, report_of
from .scores import Score, score_of

# The seed of the figures in the manual, which the method was not tuned on.
_SEED = 10
_DTYPES = ("float32", "bfloat16")
_PORTS = ("minilm", "gpt2", "resnet", "smollm2")
# One device for each dtype, and the one that departs most from a CPU in it.
_DEVICES = {"float32": "tpu-v5e", "bfloat16": "h100"}


def all_groups() -> list[str]:
    from ..libraries.pairs import PAIRS

    families = [(name, dtype) for name, family in FAMILIES.items() for dtype in family.dtypes]
    return [
        *(f"detection/{name}/{dtype}" for name, dtype in families),
        *(f"devices/{name}/{dtype}" for name, dtype in families if dtype in _DEVICES),
        *(f"numpy/{name}/{dtype}" for name, dtype in families if dtype not in DOUBLE),
        *(f"libraries/{name}/{dtype}" for name in PAIRS for dtype in _DTYPES),
        *(f"ports/{name}/{dtype}" for name in _PORTS for dtype in _DTYPES),
    ]


def sample(groups: Sequence[str], share: float, seed: str) -> list[str]:
    """That share of each suite's groups, and at least one. Another seed gives other groups."""
    rng, chosen = random.Random(seed), []
    for suite in dict.fromkeys(group.partition("/")[0] for group in groups):
        own = [group for group in groups if group.startswith(f"{suite}/")]
        chosen += rng.sample(own, max(round(share * len(own)), 1))
    return chosen


def score_group(group: str) -> list[Score]:
    suite, name, dtype = group.split("/")
    start = time.monotonic()
    scores = [score_of(group, *check) for check in _SUITES[suite](name, dtype)]
    click.echo(f"{group}: {len(scores)} checks in {time.monotonic() - start:.1f} s", err=True)
    return scores


def _detection(name: str, dtype: str) -> Iterator[tuple[str, bool, parity.Report]]:
    family = FAMILIES[name]
    with jax.enable_x64(dtype in DOUBLE):
        host = inputs(family, dtype, family.scales[1], _SEED)
        reference, args = jax.jit(family.program), jax.device_put(host)
        baseline = functools.cache(lambda: parity.measure(reference, *args))
        for variant, candidate, _ in candidates(family, reference, host, dtype):
            if callable(candidate):
                report = report_of(lambda fn=candidate: parity.assert_parity(fn, reference, *args))
            else:
                report = report_of(lambda values=candidate: baseline().compare(values))
            yield variant, family.kind(variant) != "rewrite", report


def _behind_numpy(name: str, dtype: str) -> Iterator[tuple[str, bool, parity.Report]]:
    """The same checks, against a reference that takes and gives NumPy arrays, and so cannot be traced."""
    family = FAMILIES[name]
    host, jitted = inputs(family, dtype, family.scales[1], _SEED), jax.jit(family.program)
    args = jax.device_put(host)

    def reference(*args: object) -> object:
        return jax.tree.map(np.asarray, jitted(*jax.tree.map(np.asarray, args)))

    for variant, candidate, _ in candidates(family, jitted, host, dtype):
        if callable(candidate):
            with mock.patch.dict(os.environ, PARITY_LOCATE="off"):
                report = report_of(lambda fn=candidate: parity.assert_parity(fn, reference, *args))
            yield variant, family.kind(variant) != "rewrite", report


def _devices(name: str, dtype: str) -> Iterator[tuple[str, bool, parity.Report]]:
    """The rewrites alone. A bug fails on the CPU, and is never simulated."""
    family = FAMILIES[name]
    reference, args = jax.jit(family.program), jax.device_put(inputs(family, dtype, family.scales[1], _SEED))
    with mock.patch.dict(os.environ, PARITY_DEVICE=_DEVICES[dtype]):
        for variant in family.rewrites:
            candidate = jax.jit(functools.partial(family.program, v=variant))
            yield variant, False, report_of(lambda fn=candidate: parity.assert_parity(fn, reference, *args))


def _libraries(name: str, dtype: str) -> Iterator[tuple[str, bool, parity.Report, str]]:
    from ..libraries.pairs import PAIRS

    pair = PAIRS[name]
    for is_bug in (False, True):
        check = functools.partial(parity.assert_parity, *pair.sides(dtype, is_bug), *pair.inputs(dtype))
        side = "reference" if pair.library_is_candidate else "candidate"
        yield pair.bug if is_bug else "correct", is_bug, report_of(check), side


def _ports(name: str, dtype: str) -> Iterator[tuple[str, bool, parity.Report]]:
    # Importing transformers takes seconds, which the other suites should not pay.
    import transformers

    from ..ports.bugs import LAST, LATER, TUNED
    from ..ports.checkpoints import CHECKPOINTS
    from ..ports.scoring import Trial

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(CHECKPOINTS[name], dtype, scratch)
        yield "correct", False, trial.outcome().report
        for bug in (bug for bugs in (TUNED, LATER, LAST) for bug in bugs.get(name, ())):
            yield bug.name, True, trial.outcome(bug).report


_SUITES = {
    "detection": _detection,
    "numpy": _behind_numpy,
    "devices": _devices,
    "libraries": _libraries,
    "ports": _ports,
}
