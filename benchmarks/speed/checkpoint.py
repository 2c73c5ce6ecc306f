"""`measure` and `locate` on SmolLM2-135M with 32 tokens. Each has a process, to count its memory."""

import dataclasses
import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import psutil

from fixtures.transformers_logits import SMOLLM2, TEXT
from param_decomp import parity
from param_decomp.decomposition.checkpoint import load_target, tokenize
from param_decomp.decomposition.conversion import stack_target
from param_decomp.decomposition.stacked import frozen_output

from .ratios import Row, at_most, seconds


def _cost(work: str) -> tuple[float, int]:
    """Seconds, and the process's peak resident memory once the weights are loaded."""
    target = jax.block_until_ready(stack_target(load_target(SMOLLM2)))
    tokens = tokenize(SMOLLM2, f"{TEXT} {TEXT}")[:, :32]
    config = dataclasses.replace(target.config, rms_norm_eps=1.1 * target.config.rms_norm_eps)
    forward = jax.jit(frozen_output)
    wrong = jax.jit(lambda target, tokens: frozen_output(dataclasses.replace(target, config=config), tokens))

    def locate() -> None:
        divergence = parity.locate(wrong, forward, target, tokens)
        assert divergence is not None and "epsilon" in str(divergence), divergence

    runs = {
        "forward": lambda: jax.block_until_ready(forward(target, tokens)),
        "measure": lambda: parity.measure(forward, target, tokens),
        "locate": locate,
    }
    done, sizes = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    taken = seconds(runs[work])
    done.set()
    return taken, max(sizes)


def rows() -> Iterator[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        forward, measuring, locating = pool.map(_cost, ("forward", "measure", "locate"))
    yield at_most("`measure` on SmolLM2-135M", "its first jitted call", measuring[0] / forward[0], 12)
    yield at_most("Its memory", "that call's", measuring[1] / forward[1], 2, "x")
    yield at_most("`locate` on SmolLM2-135M, measuring included", "", locating[0], 120, " s")
    yield at_most("Its memory", "the forward's", locating[1] / forward[1], 2, "x")
