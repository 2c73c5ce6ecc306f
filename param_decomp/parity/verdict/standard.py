"""A `Standard`: the expected outputs, and how far rounding alone could move each of them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..accelerators import Accelerator
from ..comparison.trees import Leaf, Leaves, Path
from ..noise.levels import LeafNoise, Noise
from ..reports.findings import Finding, Kind


class TableSummary(NamedTuple):
    """The half-precision arrays that a program closes over. Their rounding moves it by `reach` sigmas."""

    digest: int = 0
    size: int = 0
    norm: float = 0.0
    reach: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class WideResult:
    """What a reference gives for its half-precision leaves when it runs in float32, with float32's noise.

    In a pin it outlives the reference, and so keeps the size and dtype of each scalar constant, and a
    summary of the arrays.
    """

    values: Mapping[Path, np.ndarray]
    noise: Noise
    constants: tuple[tuple[float, str], ...] = ()
    tables: TableSummary = dataclasses.field(default_factory=TableSummary)


@dataclasses.dataclass(frozen=True, eq=False)
class LeafStandard:
    """All that the verdict on one measured leaf may know of the reference."""

    name: str
    expected: np.ndarray
    noise: LeafNoise
    # For a leaf in half precision, where the reference could be run wider.
    wide: np.ndarray | None = None
    wide_noise: LeafNoise | None = None

    @property
    def is_half_precision(self) -> bool:
        """Whether half precision, or a device that is as coarse, goes into this leaf."""
        return self.noise.is_coarse

    @property
    def truth(self) -> np.ndarray:
        """The best value that is known: the wide result, or else the output itself."""
        return self.expected if self.wide is None else self.wide

    @property
    def truth_noise(self) -> LeafNoise:
        return self.wide_noise or self.noise


@dataclasses.dataclass(frozen=True, eq=False)
class Standard:
    """What a candidate is held to. It comes from a live reference, a pin, values or a device.

    A leaf without noise is held to the fixed tolerances.
    """

    expected: Leaves
    noise: Noise | None = None
    wide: WideResult | None = None
    caveats: tuple[Finding, ...] = ()
    # For a rough standard, how many noisy runs it took, and whether it left any decision untried.
    rough_samples: int | None = None
    has_untried_decisions: bool = False
    # The leaves whose noise is what the problem justifies, since the reference's operations give none.
    justified: frozenset[Path] = frozenset()
    # Those among them of which no trace of the reference shows the operations.
    opaque: frozenset[Path] = frozenset()
    # Whether it was recorded earlier, so that the reference may have changed since.
    is_pinned: bool = False
    # The accelerator whose errors are in the noise, and by what factor they have loosened the limit.
    device: Accelerator | None = None
    looser: float = 1.0
    # What a pin keeps of the reference's intermediate values, to locate by once that cannot run.
    trail: bytes = b""

    def leaf(self, path: Path) -> LeafStandard | None:
        """Gather one leaf's standard. Returns None unless the leaf is an array with measured noise."""
        noise = self.noise.leaves.get(path) if self.noise else None
        if noise is None or path not in self.expected or not noise.fits(self.expected[path].value):
            return None
        name, expected = self.expected[path]
        if self.wide and path in self.wide.values:
            return LeafStandard(name, expected, noise, self.wide.values[path], self.wide.noise.leaves[path])
        return LeafStandard(name, expected, noise)

    def widen(
        self, noise: Mapping[Path, LeafNoise], wide_noise: Mapping[Path, LeafNoise] | None = None
    ) -> "Standard":
        """Raise each element's noise to at least the given one. A standard is loosened in no other way."""
        wide = self.wide
        if wide and wide_noise:
            wide = dataclasses.replace(wide, noise=_at_least(wide.noise, wide_noise))
        return dataclasses.replace(self, noise=_at_least(self.noise or Noise({}), noise), wide=wide)

    def with_caveats(self, *caveats: Finding) -> "Standard":
        return dataclasses.replace(self, caveats=(*self.caveats, *caveats))

    def only(self, paths: Iterable[Path]) -> "Standard":
        """Keep some of the leaves."""
        return dataclasses.replace(self, expected={p: self.expected[p] for p in paths if p in self.expected})

    def for_wide_runs(self, values: Mapping[Path, Any] | None = None) -> "Standard":
        """Make the standard for a run in float32 or better. Some `values` may take the truths' place."""
        expected, leaves = dict(self.expected), {}
        for path in self.expected:
            if leaf := self.leaf(path):
                expected[path] = Leaf(leaf.name, (values or {}).get(path, leaf.truth))
                leaves[path] = leaf.truth_noise
        return Standard(expected, self.noise and Noise(leaves))

    def noise_notes(self) -> list[Finding]:
        """List what the noise leaves unchecked."""
        unknown = self.noise.unknown_ops if self.noise else ()
        notes = [
            Finding(Kind.UNKNOWN_OPERATION, place=op.place, has_program=op.has_program) for op in unknown
        ]
        for leaf in filter(None, map(self.leaf, self.expected)):
            if leaf.truth_noise.standing == "vanishing":
                notes.append(Finding(Kind.VANISHING_LEAF, name=leaf.name))
            elif leaf.truth_noise.standing == "healthy" and leaf.truth_noise.unchecked:
                notes.append(
                    Finding(Kind.UNCHECKED_ELEMENTS, name=leaf.name, count=leaf.truth_noise.unchecked)
                )
        return notes

    def noise_warnings(self) -> list[Finding]:
        """List what whoever pins this standard should mend: swamped leaves, and decisions near a tie."""
        warnings, reached = [], dict[str, list[str]]()
        for leaf in filter(None, map(self.leaf, self.expected)):
            if leaf.truth_noise.standing == "swamped":
                warnings.append(Finding(Kind.SWAMPED_LEAF, name=leaf.name))
            # A pin of format 1 does not give the kinds of its decisions.
            if "branch" in (leaf.truth_noise.causes or ["branch"]):
                for line in leaf.truth_noise.decisions:
                    reached.setdefault(line, []).append(leaf.name)
        fragile = (Finding(Kind.FRAGILE_DECISION, names=names, line=line) for line, names in reached.items())
        return [*warnings, *fragile]


def _at_least(noise: Noise, floors: Mapping[Path, LeafNoise]) -> Noise:
    leaves = {p: leaf.at_least(floors[p]) if p in floors else leaf for p, leaf in noise.leaves.items()}
    return dataclasses.replace(noise, leaves={**floors, **leaves})
