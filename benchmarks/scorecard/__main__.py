"""Show what a change has moved in the benchmarks: `python -m benchmarks.scorecard`."""

import dataclasses
import fnmatch
import os
import sys
from pathlib import Path
from unittest import mock

import click

from ..detection.jobs import gather, jobs_option
from .groups import all_groups, sample, score_group
from .scores import Change, changes, read, write

STORED = Path(__file__).with_name("scores.csv")


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--sample", "share", type=click.FloatRange(0, 1), help="Run only this share of each suite.")
@click.option("--seed", default="0", help="Any text, such as a commit's hash, that chooses the sample.")
@click.option("--verdicts-only", is_flag=True, help="Locate no failure, which is most of the time.")
@click.option("--update", is_flag=True, help="Store the new scores.")
@click.option("--file", default=STORED, type=click.Path(path_type=Path), help="Default: the project's own.")
@jobs_option
def main(
    patterns: tuple[str, ...],
    share: float | None,
    seed: str,
    verdicts_only: bool,
    update: bool,
    file: Path,
    jobs: int,
) -> None:
    """Run the groups that match PATTERNS, such as "libraries/*", and list the checks that moved.

    Exits with 1 if a verdict is no longer right, or the checks are not the stored ones. Lines and shares
    are only listed, since they can differ from one CPU to the next.
    """
    groups = [g for g in all_groups() if any(fnmatch.fnmatch(g, pattern) for pattern in patterns or "*")]
    if not groups:
        raise click.UsageError("No group matches. They are named suite/name/dtype, as in the stored file.")
    groups = groups if share is None else sample(groups, share, seed)
    stored = read(file) if file.exists() else []
    if verdicts_only:
        if update:
            raise click.UsageError("--update stores lines too, so it cannot go with --verdicts-only.")
        stored = [dataclasses.replace(score, line="") for score in stored]
    # The ports take longest, so they start first.
    with mock.patch.dict(os.environ, {"PARITY_LOCATE": "off"} if verdicts_only else {}):
        measured = gather(score_group, groups[::-1], jobs)
    moved = changes((score for score in stored if score.group in groups), measured)
    for change, lines in moved.items():
        click.echo("\n  ".join([f"\n{len(lines)} {change.value}:", *lines]))
    click.echo(f"\n{len(measured)} checks in {len(groups)} groups; {sum(map(len, moved.values()))} moved.")
    if update:
        write(file, [*(score for score in stored if score.group not in groups), *measured])
    sys.exit(not update and not moved.keys().isdisjoint((Change.WRONG, Change.MISSING, Change.NEW)))


if __name__ == "__main__":
    main()
