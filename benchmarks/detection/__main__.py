"""Run the detection benchmark: `python -m benchmarks.detection`."""

import functools
import sys

import click

from param_decomp.parity.accelerators import distinct_accelerators, simulated_device
from param_decomp.parity.settings import settings

from .devices import device_table, score_devices
from .family import COMPLEX, FULL, HALF
from .jobs import gather, jobs_option
from .programs import FAMILIES
from .scoring import EVIDENT, Comparison, score

_DTYPES = (*HALF, *FULL, *COMPLEX)


@click.command()
@click.option("--family", "names", multiple=True, type=click.Choice(list(FAMILIES)), help="Default: all.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(_DTYPES), help="Default: all.")
@click.option("--seeds", default=3, type=click.IntRange(1), show_default=True, help="Seeds for each scale.")
@click.option("--first-seed", default=0, type=click.IntRange(0), show_default=True)
@click.option("--scales", default="all", type=click.Choice(["all", "middle"]), show_default=True)
@click.option("--peers-only", is_flag=True, help="Score only the other tools' rules.")
@click.option(
    "--device", "devices", multiple=True, help="Score parity under this simulated device, or `all`."
)
@click.option("--rewrites-only", is_flag=True, help="With --device: leave out the bugs.")
@jobs_option
def main(
    names: tuple[str, ...],
    dtypes: tuple[str, ...],
    seeds: int,
    first_seed: int,
    scales: str,
    peers_only: bool,
    devices: tuple[str, ...],
    rewrites_only: bool,
    jobs: int,
) -> None:
    """Print each wrong verdict of parity's, then a table of all rules. Exits with 1 on a false alarm."""
    cases = {
        "dtypes": dtypes or _DTYPES,
        "seeds": range(first_seed, first_seed + seeds),
        "all_scales": scales == "all",
    }
    if devices:
        chosen = [
            simulated_device(name, settings())
            for name in (distinct_accelerators(settings()) if "all" in devices else devices)
        ]
        work = functools.partial(score_devices, devices=chosen, bugs=not rewrites_only, **cases)
        outcomes = gather(work, names or FAMILIES, jobs)
        click.echo(device_table(outcomes))
        sys.exit(any(not outcome.is_bug and outcome.verdict != "pass" for outcome in outcomes))
    work = functools.partial(score, ours=not peers_only, **cases)
    results = gather(work, names or FAMILIES, jobs)
    if not results:
        raise click.UsageError("None of these families runs in these dtypes.")
    click.echo(_table(results))
    sys.exit(any(not r.is_bug and r.verdicts.get("parity", "pass") != "pass" for r in results))


def _table(results: list[Comparison]) -> str:
    rules = list(dict.fromkeys(rule for result in results for rule in result.verdicts))
    groups = {dtype: [r for r in results if r.dtype == dtype] for dtype in _DTYPES}
    groups |= {
        "half precision, formula bugs": [r for r in results if r.dtype in HALF and r.kind == "formula"],
        "half precision, precision bugs": [r for r in results if r.dtype in HALF and r.kind == "precision"],
        "scalar outputs": [r for r in results if r.is_scalar],
        "all": results,
    }
    lines = [
        "",
        "| Cases | Rule | False alarms | Bugs caught | Evident bugs caught | Weakened checks |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for label, group in groups.items():
        for rule in rules:
            if judged := [r for r in group if rule in r.verdicts]:
                alarms = [r.verdicts[rule] != "pass" for r in judged if not r.is_bug]
                caught = [r.verdicts[rule] == "fail" for r in judged if r.is_bug]
                evident = [r.verdicts[rule] == "fail" for r in judged if r.is_bug and r.is_evident]
                weakened = _share([bool(r.weakened) for r in judged]) if rule == "parity" else "-"
                cells = (label, rule, _share(alarms), _share(caught), _share(evident), weakened)
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + (
        f"\n\nFamilies: {len({r.family for r in results})}; their variants are model-labelled. Inconclusive "
        "counts as a false alarm on a rewrite, and as a miss on a bug. An evident bug moves a leaf by over "
        f"{EVIDENT} times the reference's own rounding error."
    )


def _share(flags: list[bool]) -> str:
    return f"{sum(flags):,} of {len(flags):,} ({sum(flags) / len(flags):.1%})" if flags else "none"


if __name__ == "__main__":
    main()
