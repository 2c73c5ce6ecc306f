"""A `Baseline`: what a reference gave, and how far rounding alone could move it."""

import dataclasses
from typing import Any

import msgspec

from ..accelerators import Accelerator
from ..comparison.close import all_nan_notes, compare_leaves, judge_fixed, with_blanks_named
from ..comparison.pairs import Pair, pairs
from ..comparison.tolerances import Options, is_inexact
from ..comparison.trees import Leaves
from ..programs.calls import output_leaves
from ..reports.ledger import record
from ..reports.report import LeafReport, Report
from .boundaries import look_like_flips
from .levels import Noise, TableSummary
from .verdicts import judge_measured


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Baseline:
    """A reference's outputs and their rounding noise. `measure` makes one, and `compare` judges by it."""

    expected: Leaves
    noise: Noise | None
    notes: tuple[str, ...] = ()
    weakened: tuple[str, ...] = ()  # Why it is a weaker standard than usual, if it is.
    # For a reference in half precision: its result when run in float32, with float32's noise.
    wide: "Baseline | None" = None
    # A wide result that is pinned outlives its reference, and so keeps what is needed of its constants: the
    # size and dtype of each scalar, and a summary of the arrays.
    constants: tuple[tuple[float, str], ...] = ()
    tables: TableSummary = dataclasses.field(default_factory=TableSummary)
    # The accelerator whose errors are in the noise, and by what factor they have loosened a recorded limit.
    device: Accelerator | None = None
    looser: float = 1.0
    # Of a pin: what it keeps of the reference's intermediate values, to locate by once that cannot run.
    trail: bytes = b""

    def compare(self, outputs: Any, *, allow_nan: bool = False) -> Report:
        """The `Report` on what another program returned for the same arguments."""
        expected = {path: leaf for path, leaf in self.expected.items() if path[0] == "output"}
        is_coarse = self.noise is not None and self.noise.is_coarse
        weakened = (only_coarsely("values cannot be run wider, as a function can"),) if is_coarse else ()
        baseline = dataclasses.replace(self, expected=expected, weakened=(*self.weakened, *weakened))
        actual = output_leaves(outputs)
        report = without_flips(judge_leaves(actual, baseline, allow_nan), actual, baseline)
        return record(with_blanks_named(report, expected))

    def __repr__(self) -> str:
        noise = self.noise or Noise({}, 0.0)
        leaves = (f"{leaf.name}: noise {noise.describe(path)}" for path, leaf in self.expected.items())
        return f"<Baseline {'; '.join(leaves)}>"


def only_coarsely(reason: str) -> str:
    """The sentence for a half-precision check that could not ask whether the formula is the same."""
    return f"{reason}; only half precision's noise judged it, in which a bug of a percent or two can hide"


def without_flips(report: Report, actual: Leaves, baseline: Baseline) -> Report:
    """Pass the leaves whose errors look like a quantiser's flips, where no second program can tell."""
    doubtful = {leaf.path for leaf in report.leaves if leaf.verdict == "inconclusive" and leaf.used > 1}
    if not doubtful or (noise := baseline.noise) is None:
        return report
    excused = {
        pair.path: pair.name
        for pair in pairs({p: actual[p] for p in doubtful}, {p: baseline.expected[p] for p in doubtful})
        if isinstance(pair, Pair)
        and look_like_flips(pair, noise.leaves[pair.path], noise.element_limit, bool(noise.is_coarse))
    }
    passed = {"verdict": "pass", "used": 0.0, "findings": (), "error_map": None}
    leaves = (msgspec.structs.replace(x, **passed) if x.path in excused else x for x in report.leaves)
    reasons = (
        f"{name} differs where rounding can take a value across a quantiser's boundary, and was not "
        "checked further there"
        for name in excused.values()
    )
    return dataclasses.replace(report, leaves=tuple(leaves), weakened=(*report.weakened, *reasons))


def verdict(actual: Leaves, baseline: Baseline, options: Options) -> Report:
    """Judge leaves that are already computed."""
    if not options.is_fixed:
        return judge_leaves(actual, baseline, options.allow_nan)
    tolerances = {"rtol": options.rtol, "atol": options.atol}
    return compare_leaves(actual, baseline.expected, allow_nan=options.allow_nan, **tolerances)


def judge_leaves(actual: Leaves, baseline: Baseline, allow_nan: bool) -> Report:
    """Judge by the noise, and by the fixed tolerances for any leaf that has none."""
    noise = baseline.noise or Noise({}, 0.0)
    reports: list[LeafReport] = []
    rest: list[Pair | LeafReport] = []
    for pair in pairs(actual, baseline.expected):
        if isinstance(pair, Pair) and (own := noise.leaves.get(pair.path)) and own.fits(pair.expected):
            reports.append(judge_measured(pair, own, noise.element_limit, allow_nan))
        else:
            rest.append(pair)
    notes = [*baseline.notes, *noise.notes, *(all_nan_notes(baseline.expected) if allow_nan else ())]
    unmeasured = {
        pair.path: pair.name for pair in rest if isinstance(pair, Pair) and is_inexact(pair.expected.dtype)
    }
    fixed, faint = judge_fixed(rest, None, None, allow_nan)
    warnings = [f"{name} lies wholly under the fixed atol, so even a wrong sign would pass" for name in faint]
    if in_place := [
        name for path, name in unmeasured.items() if path[:1] == ("args",) and baseline.noise is not None
    ]:
        warnings.append(
            f"JAX cannot follow an update in place, so only the fixed tolerances hold {', '.join(in_place)}; "
            "return the new value to have it measured"
        )
    weakened = list(baseline.weakened)
    if unmeasured and baseline.noise is not None:
        weakened.append(
            f"judged by the fixed tolerances, having no measured noise: {', '.join(unmeasured.values())}"
        )
    return Report((*reports, *fixed), tuple(notes), tuple(warnings), weakened=tuple(weakened))
