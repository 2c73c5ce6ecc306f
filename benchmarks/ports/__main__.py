"""`python -m benchmarks.ports`: do correct ports pass, and are their bugs caught and located?"""

import collections
import re
import tempfile

import click
import transformers

from .bugs import LAST, LATER, TUNED
from .checkpoints import CHECKPOINTS
from .scoring import Trial

SETS = {"tuned": TUNED, "later": LATER, "last": LAST}


@click.command()
@click.option("--port", "ports", multiple=True, type=click.Choice(list(CHECKPOINTS)))
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(["float32", "bfloat16"]))
@click.option("--bugs", "pattern", default="", help="Only the bugs whose set or name matches this.")
@click.option("--full", is_flag=True, help="The correct ports alone, with all their layers.")
@click.option("--pinned", is_flag=True, help="Locate by a pin's trail, without the reference.")
@click.option("--verbose", "-v", is_flag=True, help="Print each failure's place.")
def main(ports, dtypes, pattern, full, pinned, verbose):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    totals = collections.defaultdict(collections.Counter)
    for dtype in dtypes or ("float32", "bfloat16"):
        for port in ports or CHECKPOINTS:
            bugs = [(label, bug) for label, some in SETS.items() for bug in some.get(port, ())]
            bugs = [(label, bug) for label, bug in bugs if re.search(pattern, f"{label} {bug.name}")]
            with tempfile.TemporaryDirectory() as scratch:
                trial = Trial(CHECKPOINTS[port], dtype, scratch, not full, pinned)
                print(f"{port} in {dtype}: {trial.outcome().report}", flush=True)
                for label, bug in () if full else bugs:
                    report, place = trial.outcome(bug)
                    totals[label, dtype].update(["bugs", report.verdict, place])
                    print(f"  {bug.name}: {report.verdict} at {report.used:.3g}, {place}", flush=True)
                    if verbose or place in ("wrong", "none"):
                        print(re.sub(r"(?m)^", "      ", str(report.divergence)), flush=True)
    print("\n| Bugs | Planted | Caught | Right line | Right weight | Wrong | No place |\n|---|" + "--:|" * 6)
    for (label, dtype), count in totals.items():
        columns = (count[key] for key in ("bugs", "fail", "line", "weight", "wrong", "none"))
        print(f"| {label}, {dtype} | {' | '.join(map(str, columns))} |")


if __name__ == "__main__":
    main()
