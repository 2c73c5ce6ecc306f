"""The simulation against real devices: `python -m benchmarks.devices --help`."""

import os
import subprocess
import sys
from pathlib import Path

import click
import jax
import numpy as np

from param_decomp.parity.accelerators import accelerators
from param_decomp.parity.engine.products import FORMATS, NumberFormat, Product, block_sum
from param_decomp.parity.settings import MATMUL_PRECISION, settings

# Run in a child, so that this process holds none of the GPU's memory while the tests run.
_NAME_THE_DEVICE = """
from param_decomp.parity.engine.host import real_device
if device := real_device():
    print(device.name, device.taken_for or device.name, sep="\\n")
"""


@click.group()
def main() -> None:
    """Hold the simulation to real devices."""


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def bits(file: Path) -> None:
    """Count the recorded products whose bits the tensor-core model gives.

    FILE is an .npz with float32 arrays under DEVICE/FORMAT/: rows `a` and `b`, and `c` and `d`, where the
    real device gave d = a · b + c in one block. Khattak and Mikaitis publish such measurements with their
    MATLAB-tensor-core.
    """
    recorded, wrong = np.load(file), 0
    for group in sorted({key.rpartition("/")[0] for key in recorded}):
        device, name = group.split("/")
        own = FORMATS["TF32"] if name == "tf32" else NumberFormat.of(name)
        block = dict(accelerators(settings())[device].blocks)["float8" if "float8" in name else name]
        a, b, c, d = (recorded[f"{group}/{key}"] for key in "abcd")
        ours = jax.jit(block_sum, static_argnums=3)(a.T, b.T, c, Product((own, own), block=block))
        same = np.count_nonzero(np.asarray(ours).view(np.uint32) == d.view(np.uint32))
        wrong += len(d) - same
        click.echo(f"{group}: {same} of {len(d)}")
    sys.exit(bool(wrong))


@main.command()
@click.argument("arguments", nargs=-1, metavar="[-- PYTEST_ARGS]")
def beside_gpu(arguments: tuple[str, ...]) -> None:
    """Run the flagship suite on this machine's GPU and on its simulation, under two precisions."""
    found = subprocess.run(
        [sys.executable, "-c", _NAME_THE_DEVICE], stdout=subprocess.PIPE, text=True, check=True
    )
    if not found.stdout.strip():
        raise click.ClickException("JAX finds no GPU. It needs the hardware, and JAX's plugin for it.")
    real, twin = found.stdout.splitlines()
    statuses = []
    for precision in ("highest", "default"):
        click.secho(f"native is a real {real}; matmul_precision is {precision}", bold=True)
        words = ["check", "--profile", "native", "--profile", twin, "--json", f".cache/gpu-{precision}.json"]
        command = [sys.executable, "-m", "param_decomp.parity", *words, "--", *arguments]
        statuses.append(subprocess.run(command, env={**os.environ, MATMUL_PRECISION: precision}).returncode)
    sys.exit(max(statuses))


if __name__ == "__main__":
    main()
