"""The replay against PyTorch's own samples of its operators: `python -m benchmarks.torch_operators`.

Each operator of PyTorch's `op_db` is recorded and replayed on a few of its samples, which are spread over its
list. The replay's results are held to PyTorch's. Name operators to run only those.
"""

import collections
import functools
import itertools
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree

from param_decomp import parity
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.host import to_host
from param_decomp.parity.comparison.tolerances import Options, is_inexact
from param_decomp.parity.engine.arithmetic import PLAIN
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.programs.pytorch.tensors import is_float, tensors_in, to_tensor
from param_decomp.parity.programs.trace import Untraceable, first_line

from .detection.jobs import gather, jobs_option

OPERATORS = {
    f"{op.name}.{op.variant_test_name}".rstrip("."): op
    for op in op_db
    if "empty" not in op.name  # Their results are whatever was in memory.
}
OUTCOMES = ("in JAX", "partly in PyTorch", "declined", "differs", "crashes", "no sample")


class Column(NamedTuple):
    dtype: torch.dtype
    grad: bool
    samples: int
    tolerance: float  # As a share of the result's largest element, or of 1 if that is larger.


COLUMNS = {
    "float32": Column(torch.float32, False, 3, 1e-4),
    "gradients": Column(torch.float32, True, 1, 1e-4),
    "bfloat16": Column(torch.bfloat16, False, 1, 2**-6),
    "int64": Column(torch.int64, False, 1, 1e-4),
}
# Some operators have hundreds of samples, and making them would be most of the work.
_MOST_SAMPLES = 40
# The words in which `from_torch` says that it does not follow a call.
_REFUSALS = re.compile("NotImplementedError|Dropout is on|PyTorch gave integers")


class Result(NamedTuple):
    operator: str
    column: str
    sample: int
    outcome: str
    reason: str


def as_function(op: Any, sample: Any) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """A function of the sample's dense tensors that calls the operator, and those tensors as arrays."""
    leaves, tree = _pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.layout == torch.strided]

    def function(*tensors: torch.Tensor) -> Any:
        given = {i: x.to(leaves[i].dtype) for i, x in zip(places, tensors, strict=True)}
        first, args, kwargs = _pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], tree)
        return op(first, *args, **kwargs)

    return function, [to_host(leaves[i]) for i in places]


def run_in_pytorch(function: Callable[..., Any], arrays: list[np.ndarray], grad: bool) -> None:
    tensors = [x.requires_grad_(grad and is_float(x)).clone() for x in map(to_tensor, arrays)]
    outputs = [y for y in tensors_in(function(*tensors)) if y.requires_grad]
    if grad:
        sum(y.abs().sum() for y in outputs).backward()


def replay(op: Any, sample: Any, column: Column) -> tuple[str, str]:
    """The outcome for one sample, and the reason for it."""
    function, arrays = as_function(op, sample)
    try:
        run_in_pytorch(function, arrays, column.grad)
    except Exception as error:  # Such as a gradient that PyTorch lacks.
        return "no sample", first_line(error)
    side = Side(parity.from_torch(function), tuple(arrays), Options(column.grad))
    try:
        expected = side.expected()
        program = side.program(expected)
        results = CompiledRun(program, PLAIN)()
    except (Untraceable, ValueError) as error:
        return "declined" if _REFUSALS.search(str(error)) else "crashes", first_line(error)
    except Exception as error:
        return "crashes", first_line(error)
    for path, actual in zip(program.names, results, strict=True):
        if not is_close(np.asarray(actual), np.asarray(expected[path].value), column.tolerance):
            return "differs", expected[path].name
    unfollowed = {op.name for op in program.block.walk() if "." in op.name}
    return "partly in PyTorch" if unfollowed else "in JAX", " ".join(sorted(unfollowed))


def is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_inexact(expected.dtype):
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(complex), expected.astype(complex)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def sweep(name: str, shift: int) -> list[Result]:
    op, results = OPERATORS[name], []
    warnings.simplefilter("ignore")
    for title, column in COLUMNS.items():
        if not op.supports_dtype(column.dtype, "cpu") or (column.grad and not op.supports_autograd):
            continue
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", column.dtype), _MOST_SAMPLES))
        middles = (len(samples) * (2 * i + 1) // (2 * column.samples) for i in range(column.samples))
        for i in sorted({(middle + shift) % len(samples) for middle in middles if samples}):
            results.append(Result(name, title, i, *replay(op, samples[i], column)))
    return results


@click.command(help=__doc__)
@click.argument("operators", nargs=-1, type=click.Choice(list(OPERATORS)), metavar="[OPERATOR]...")
@click.option("--shift", default=0, show_default=True, help="Take the samples this many places further on.")
@jobs_option
def main(operators: tuple[str, ...], shift: int, jobs: int) -> None:
    results = gather(functools.partial(sweep, shift=shift), operators or OPERATORS, jobs)
    for result in results:
        if result.outcome not in OUTCOMES[:2]:
            print(*result, sep=" | ")
    counts = collections.Counter((result.column, result.outcome) for result in results)
    print(f"\n{len({result.operator for result in results})} operators of PyTorch {torch.__version__}\n")
    print("| Samples |", " | ".join(OUTCOMES), "|")
    print("|---|" + "--:|" * len(OUTCOMES))
    for title in COLUMNS:
        print(f"| {title} |", " | ".join(str(counts[title, outcome]) for outcome in OUTCOMES), "|")


if __name__ == "__main__":
    main()
