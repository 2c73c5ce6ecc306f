"""Run a sample of each suite plainly and under review, and then try its findings under the CPU profiles."""

import argparse
import collections
import importlib.util
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PARITY = [sys.executable, "-m", "param_decomp.parity"]
OPTIONS = ["-q", "-rA", "--tb=no", "--show-capture=no", "-p", "no:cacheprovider"]
OUTCOME = re.compile(r"^(PASSED|FAILED|ERROR|XFAIL|XPASS) (\S+::.*?)(?: - .*)?$", re.MULTILINE)


def copy_tests(suite: str, folder: Path) -> None:
    """Copy the tests of an installed package or of a folder, side by side, where a patch may change them."""
    spec = None if os.sep in suite else importlib.util.find_spec(suite)
    root = Path(spec.origin).parent if spec and spec.origin else Path(suite)
    folder.mkdir(parents=True)
    for file in root.rglob("*_test.py"):
        shutil.copy(file, folder / "_".join(file.relative_to(root).parts))


def run(folder: Path, *command: str) -> tuple[subprocess.CompletedProcess[str], float]:
    """Run a command, and give its CPU seconds too."""
    spent = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    before, variables = spent(), {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True
    ), spent() - before


def failures_under_profiles(folder: Path, tests: set[str]) -> set[str]:
    if not tests:
        return set()
    result, _ = run(folder, *PARITY, "profiles", "--run", "all", "--", "pytest", *OPTIONS, *sorted(tests))
    return {test for outcome, test in OUTCOME.findall(result.stdout) if outcome != "PASSED"}


def benchmark(suite: str, folder: Path, tests: int, with_profiles: bool) -> None:
    copy_tests(suite, folder)
    sample = [*OPTIONS, "-p", f"{__package__}.sample", f"--tests={tests}", "--continue-on-collection-errors"]
    plain, plain_seconds = run(folder, sys.executable, "-m", "pytest", *sample)
    review, seconds = run(folder, *PARITY, "review", "--json=review.json", "--diff", "--", *sample)
    before, after = set(OUTCOME.findall(plain.stdout)), set(OUTCOME.findall(review.stderr))
    found = [x for x in json.loads((folder / "review.json").read_text())["assertions"] if x["has_floats"]]
    counts = collections.Counter(x["finding"] for x in found)
    print(f"{suite}: {len(before)} tests, and these outcomes changed: {sorted(before ^ after)}")
    print(f"  {len(found) - counts['unmeasured']} of {len(found)} float assertions measured: {dict(counts)}")
    print(
        f"  {seconds / plain_seconds:.2f} times the plain run's {plain_seconds:.0f} CPU seconds", flush=True
    )
    if with_profiles:
        flaky = {x["test"] for x in found if x["finding"] == "flaky" and not x["failed"]}
        print(f"  {len(failures_under_profiles(folder, flaky))} of {len(flaky)} flaky tests fail elsewhere")
        subprocess.run(
            ["git", "apply", "--allow-empty"], cwd=folder, input=review.stdout, text=True, check=True
        )
        patched = {x["test"] for x in found if x["suggestion"]}
        print(
            f"  of {len(patched)} patched tests, these do: {sorted(failures_under_profiles(folder, patched))}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="+", help="An installed package that ships its tests, or a folder's path."
    )
    parser.add_argument("--tests", type=int, default=150, help="How many tests to draw from each.")
    parser.add_argument("--profiles", action="store_true", help="Try the flaky and the patched tests.")
    parser.add_argument("--keep", type=Path, help="Leave each suite's copy and review.json in this folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for suite in options.suites:
            benchmark(
                suite, (options.keep or Path(scratch)) / Path(suite).name, options.tests, options.profiles
            )


if __name__ == "__main__":
    main()
