"""Print the speed table: `python -m benchmarks.speed [PART]...`."""

import importlib

import click

_PARTS = ("comparing", "pins", "refactors")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
def main(parts: tuple[str, ...]) -> None:
    """Run on an idle machine."""
    click.echo("| Work | Beside | Measured | Goal |\n|---|---|---|---|")
    for part in parts or _PARTS:
        for row in importlib.import_module(f"{__package__}.{part}").rows():
            goal = row.goal if row.holds else f"{row.goal}: missed"
            click.echo(f"| {row.work} | {row.beside} | {row.measured} | {goal} |")


if __name__ == "__main__":
    main()
