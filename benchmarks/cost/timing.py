"""Timing a check and the first calls of its programs, each from a state in which nothing is compiled."""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import psutil

from param_decomp import parity
from param_decomp.parity.engine import compiled, stepwise


class Cost(NamedTuple):
    seconds: float  # Of CPU time, on all threads.
    memory: int  # The process's peak resident size.


def cold(work: Callable[[], object]) -> Cost:
    """The cost of some work in a process that has only imported what it needs."""
    jax.clear_caches()
    compiled.jit_block.cache_clear()
    stepwise.jit_op.cache_clear()
    has_ended, process = threading.Event(), psutil.Process()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not has_ended.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    work()
    has_ended.set()
    return Cost(time.process_time() - start, max(sizes))


def first_calls(sides: list[Callable[..., Any]], args: tuple[Any, ...], grad: bool = False) -> Cost:
    """With `grad`, each program's outputs and its gradients for the first argument."""

    def call(side: Callable[..., Any]) -> Any:
        if not grad:
            return side(*args)
        outputs, pullback = jax.vjp(lambda first: side(first, *args[1:]), args[0])
        return outputs, pullback(outputs)

    return cold(lambda: jax.block_until_ready([call(side) for side in sides]))


def checked(
    sides: list[Callable[..., Any]], args: tuple[Any, ...], grad: bool = False
) -> tuple[Cost, parity.Report]:
    reports = []

    def check() -> None:
        try:
            reports.append(parity.assert_parity(*sides, *args, grad=grad))
        except (parity.Mismatch, parity.Inconclusive) as failure:
            reports.append(failure.report)

    return cold(check), reports[0]


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PARITY_CACHE=folder):
        yield


def warm_up() -> None:
    """Imports, and the start of the backend, belong to neither side."""
    x = jax.numpy.linspace(1, 2, 5)
    with empty_cache():
        checked([lambda x: x * 1.1, lambda x: x * 1.2], (x,))
