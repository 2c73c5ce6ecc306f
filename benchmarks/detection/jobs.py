"""Spreading a benchmark's work over processes."""

import functools
import multiprocessing
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import click
import jax

Result = TypeVar("Result")

jobs_option = click.option(
    "--jobs", default=1, type=click.IntRange(1), show_default=True, help="Processes to work in."
)


def gather(work: Callable[[str], list[Result]], names: Iterable[str], jobs: int) -> list[Result]:
    """The results of `work` for every name, in order. With several jobs, `work` must be picklable."""
    job = functools.partial(_then_clear_caches, work)
    if jobs == 1:
        return [result for results in map(job, names) for result in results]
    # JAX has threads, so its process must not be forked.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return [result for results in pool.map(job, names) for result in results]


def _then_clear_caches(work: Callable[[str], list[Result]], name: str) -> list[Result]:
    results = work(name)
    # No job uses another's compiled programs, and thousands of them would fill the memory.
    jax.clear_caches()
    return results
