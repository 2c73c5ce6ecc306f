"""Checks with `convert=` and `at`, beside the same checks without them."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from param_decomp import parity

from .ratios import Row, at_most, ratio

_UNIT = "x the CPU time"
_MODEL = """
import jax
import jax.numpy as jnp


def block(x, layer):
    return x + jax.nn.gelu(x @ layer["up"]) @ layer["down"]


def looped(layers, x):
    for layer in layers:
        x = block(x, layer)
    return jnp.square(x).mean()


def scanned(layers, x):
    return jnp.square(jax.lax.scan(lambda x, layer: (block(x, layer), None), x, layers)[0]).mean()


def step(loss):
    return jax.jit(lambda layers, x: jax.tree.map(lambda w, g: w - g, layers, jax.grad(loss)(layers, x)))


old_loss, new_loss, old_step, new_step = jax.jit(looped), jax.jit(scanned), step(looped), step(scanned)
"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("refactored.py").write_text(_MODEL)
        identity = ("-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgSign=false")
        for words in (["init"], ["add", "."], ["commit", "--message", "A model"]):
            subprocess.run(["git", *identity, *words], check=True, capture_output=True)
        with (
            mock.patch.object(sys, "path", [folder, *sys.path]),
            mock.patch.dict(os.environ, PARITY_CACHE="off"),
        ):
            for width in (64, 512):
                yield from _rows(importlib.import_module("refactored"), width)


def _rows(model: Any, width: int) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    draw = lambda *shape: jax.device_put(rng.normal(size=shape).astype("float32") / shape[0] ** 0.5)
    args = [{"up": draw(width, 4 * width), "down": draw(4 * width, width)} for _ in range(4)], draw(32, width)
    stacking = lambda layers, x: (parity.stack(layers), x)
    loss_by_hand = lambda *args: model.new_loss(*stacking(*args))
    step_by_hand = lambda *args: parity.unstack(model.new_step(*stacking(*args)))

    def check(candidate: Any, reference: Any, **options: Any) -> object:
        return parity.assert_parity(candidate, reference, *args, **options)

    pairs: dict[tuple[str, str], tuple[Callable[[], object], ...]] = {
        ("`convert=` on a loss and its gradients", "stacking inside the candidate"): (
            lambda: check(model.new_loss, model.old_loss, convert=stacking, grad=True),
            lambda: check(loss_by_hand, model.old_loss, grad=True),
        ),
        ("`convert=` on a step that returns its weights", "stacking and unstacking inside the candidate"): (
            lambda: check(model.new_step, model.old_step, convert=stacking),
            lambda: check(step_by_hand, model.old_step),
        ),
        ("`at` on a loss and its gradients", "the same code, imported"): (
            lambda: check(loss_by_hand, parity.at("HEAD", "refactored:old_loss"), grad=True),
            lambda: check(loss_by_hand, model.old_loss, grad=True),
        ),
    }
    for (work, beside), sides in pairs.items():
        cold = [functools.partial(_with_nothing_compiled, side) for side in sides]
        yield at_most(
            f"{work}, width {width}, nothing compiled",
            beside,
            ratio(cold[0], cold[1], 2, time.process_time),
            1.2,
            _UNIT,
        )
        yield at_most("The same, warm", "that", ratio(sides[0], sides[1], 5, time.process_time), 1.2, _UNIT)


def _with_nothing_compiled(check: Callable[[], object]) -> None:
    jax.clear_caches()  # type: ignore[no-untyped-call]
    check()
