"""Checking pins."""

import runpy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from param_decomp.parity.pins.generator import registered_pins
from param_decomp.parity.regen.outcomes import RegenOptions, regenerate

from .ratios import Row, at_most, ratio

_GENERATORS = """
import jax
import jax.numpy as jnp

from benchmarks.speed.transformer import small_transformer
from param_decomp import parity
from param_decomp.decomposition.stacked import frozen_output

forward = jax.jit(frozen_output)
sine = jax.jit(jnp.sin)
args = small_transformer()


@parity.pin
def transformer():
    return parity.Case(forward, *args)


@parity.pin(number=range(500))
def many(number):
    return parity.Case(sine, jnp.arange(64.0) + number)
"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "generators.py").write_text(_GENERATORS)
        module = runpy.run_path(str(folder / "generators.py"))
        for pin in registered_pins(module):
            regenerate(pin, RegenOptions(), folder)
        forward, (leaves, structure) = module["forward"], jax.tree.flatten(module["args"])
        np.savez(folder / "golden.npz", *leaves, logits=forward(*module["args"]))

        def by_hand() -> None:
            with np.load(folder / "golden.npz") as golden:
                args = structure.unflatten([golden[f"arr_{i}"] for i in range(len(leaves))])
                np.testing.assert_allclose(forward(*args), golden["logits"], rtol=1e-4, atol=1e-5)

        def outputs_only() -> None:
            with np.load(folder / "golden.npz") as golden:
                np.testing.assert_allclose(forward(*module["args"]), golden["logits"], rtol=1e-4, atol=1e-5)

        def check_many(count: int) -> None:
            for number in range(count):
                module["many"].check(module["sine"], number=number)

        check = lambda: module["transformer"].check(forward)
        beside = "the call, `np.load` and `assert_allclose`"
        yield at_most("A warm pin check", beside, ratio(check, by_hand, rounds=200), 1.2)
        yield at_most("The same", "those, loading no inputs", ratio(check, outputs_only, rounds=200), 1.2)
        yield at_most(
            "Ten times the pins", "50 pins", ratio(lambda: check_many(500), lambda: check_many(50)), 12
        )
