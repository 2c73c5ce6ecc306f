"""`parity diff`: compare two array files or pins."""

import math
from pathlib import Path

import click

from ..views.terminal import printable


def _tolerance(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("must be a finite number, zero or more.")
    return value


@click.command("diff")
@click.argument("actual", metavar="A", type=click.Path(path_type=Path, readable=False))
@click.argument("expected", metavar="B", type=click.Path(path_type=Path, readable=False))
@click.option("--key", "keys", multiple=True, metavar="GLOB", help="Compare only these keys. Repeatable.")
@click.option("--rtol", type=float, callback=_tolerance, help="Relative tolerance, in place of the default.")
@click.option("--atol", type=float, callback=_tolerance, help="Absolute tolerance, in place of the default.")
@click.option("--allow-nan", is_flag=True, help="Let NaN agree with NaN.")
@click.option("--any-dtype", is_flag=True, help="Allow different dtypes, under the coarser one's tolerance.")
@click.option(
    "--void-dtype",
    "void_dtypes",
    multiple=True,
    metavar="DTYPE",
    help="What the arrays that NumPy saved as raw bytes are, such as bfloat16. Once for each width.",
)
def command(
    actual: Path,
    expected: Path,
    keys: tuple[str, ...],
    rtol: float | None,
    atol: float | None,
    allow_nan: bool,
    any_dtype: bool,
    void_dtypes: tuple[str, ...],
) -> None:
    """Compare A, the actual values, with B, the expected ones.

    Each may be a .npy, .npz or .safetensors file, or a pin. If B is a pin, its outputs are judged by its
    own tolerance; everything else is judged by the fixed tolerance of its dtype.
    """
    from ..files.diff import DiffOptions, diff_files

    report = diff_files(actual, expected, DiffOptions(keys, rtol, atol, allow_nan, any_dtype, void_dtypes))
    click.echo(printable(str(report)))
    click.get_current_context().exit(0 if report.ok else 1)
