"""Is it the same formula? Both programs run wider, and their difference is scored by float32's noise.

Half precision's noise is about 1%, and would hide any smaller bug. But the noise belongs to the number format
and the bug to the formula, so the two are looked at apart.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..comparison.host import flat_float64, rms, rms_distance, to_host
from ..comparison.pairs import Pair
from ..comparison.trees import Leaves, Path
from ..noise.levels import LeafNoise
from ..noise.samples import place_of
from ..noise.wide import NoWideRun, Values, cancellations, obstacles_to_widening, run_in_float64, run_wide
from ..programs.edits import keep_outputs, round_to_float32
from ..programs.program import Program
from ..programs.trace import Untraceable
from ..reports.findings import Finding, Kind
from . import tables
from .constants import constant_arithmetic
from .decide import MOST_MAGNIFIED, MOST_MOVED_BY_CONSTANTS, is_same_formula
from .evidence import Score
from .readings import SNAPS, Attempt, OpenSites, Reading, break_ties_alike, fragile_quantisers
from .scores import score_elements
from .standard import LeafStandard, Standard


@dataclasses.dataclass(frozen=True)
class Programs:
    """The two sides of a check, each traced only when it is needed.

    `candidate` raises `Untraceable`. `reference` gives None if there is no program of it.
    """

    candidate: Callable[[], Program]
    reference: Callable[[], Program | None]


@dataclasses.dataclass(frozen=True)
class Answer:
    """One leaf of the two wide runs, the reading that they were made under, and its score."""

    score: Score
    pair: Pair
    noise: LeafNoise
    reading: Reading = dataclasses.field(default_factory=Reading)
    # Besides the reference's own values, what the candidate may give without being less precise.
    other_truths: tuple[np.ndarray, ...] = ()
    # Why the reading could have absorbed a bug.
    doubts: tuple[Finding, ...] = ()
    # False where it holds only to half precision: of a kernel's stand-in, or of values that were rounded.
    is_sharp: bool = True
    # Whether the sides were called again on wider arguments, and their traces were not run wider.
    is_from_wider_arguments: bool = False


@dataclasses.dataclass
class Answers:
    """An answer for each leaf that has one. The caveats say why another has none, and what was read how."""

    leaves: dict[Path, Answer] = dataclasses.field(default_factory=dict)
    caveats: list[Finding] = dataclasses.field(default_factory=list)


def compare_formulas(
    programs: Programs, outputs: Leaves, standard: Standard, leaves: Mapping[Path, LeafStandard]
) -> Answers:
    """Ask the question of some leaves. Half precision is widened to float32, and float32 to float64."""
    answers = Answers()
    half = {path: leaf for path, leaf in leaves.items() if leaf.is_half_precision and leaf.wide is not None}
    single = {path: leaf for path, leaf in leaves.items() if not leaf.is_half_precision}
    for group, bits in ((half, 32), (single, 64)):
        try:
            if group:
                _Question(programs, outputs, standard, answers, bits).ask(group)
        except (Untraceable, NoWideRun) as error:
            answers.caveats.append(_no_wide_run(str(error), bits))
    return answers


def _no_wide_run(reason: str, bits: int) -> Finding:
    if bits == 32:
        return Finding(Kind.NO_WIDE_RUN, side="candidate", reason=reason)
    return Finding(Kind.FORMULA_NOT_COMPARED, reason=reason)


@dataclasses.dataclass
class _Question:
    """The question for the leaves that are first run in so many `bits`. It adds to `answers`."""

    programs: Programs
    outputs: Leaves
    standard: Standard
    answers: Answers
    bits: int

    def ask(self, leaves: Mapping[Path, LeafStandard]) -> None:
        """Run the candidate as it is written, and search for a reading where that does not agree."""
        leaves = self._answerable(leaves)
        if not leaves:
            return
        candidate = keep_outputs(self.programs.candidate(), leaves)
        truths = {path: leaf.truth for path, leaf in leaves.items()}
        runs = [(self._with_untouched(run_wide(candidate, self.bits), leaves), truths)]
        found = {path: _score(path, leaf, leaf.truth_noise, runs) for path, leaf in leaves.items()}
        differing = {p: leaf for p, leaf in leaves.items() if not is_same_formula(found[p].score, leaf)}
        if self._has_another_tie_rule(candidate):
            differing = dict(leaves)
        if differing:
            found |= self._search(differing)
        if self.bits == 32 and candidate.replaced_kernels:
            self.answers.caveats.append(Finding(Kind.KERNEL_REPLACED, kernels=candidate.replaced_kernels))
            found = {path: dataclasses.replace(answer, is_sharp=False) for path, answer in found.items()}
        self.answers.leaves |= found

    def _has_another_tie_rule(self, candidate: Program) -> bool:
        """A float32 leaf is only asked about if it differs, so a tie that float64 does not meet may be why.

        In half precision any rewrite flips more values than a tie rule does.
        """
        reference = self.programs.reference() if self.bits == 64 and fragile_quantisers(candidate) else None
        if reference is None or not candidate.names.keys() <= reference.names.keys():
            return False
        return not break_ties_alike(candidate, keep_outputs(reference, candidate.names))

    def _answerable(self, leaves: Mapping[Path, LeafStandard]) -> dict[Path, LeafStandard]:
        """Leave out the leaves that the candidate cannot compute wider, and say why."""
        candidate, answerable, outside = self.programs.candidate(), {}, []
        obstacles = obstacles_to_widening(candidate)
        for path, leaf in leaves.items():
            if path in obstacles:
                self.answers.caveats.append(_no_wide_run(obstacles[path], self.bits))
            elif path in candidate.computed_paths or (path[0] == "args" and path not in candidate.names):
                answerable[path] = leaf
            elif self.bits == 32 and leaf.noise.noisy:
                outside.append(leaf.name)
        if outside:
            self.answers.caveats.append(Finding(Kind.NOT_COMPUTED_BY_JAX, names=outside))
        return answerable

    def _with_untouched(self, values: Values, leaves: Mapping[Path, LeafStandard]) -> Values:
        """Add the arguments that only the reference changes, as the candidate left them."""
        return {
            path: values[path] if path in values else to_host(self.outputs[path].value) for path in leaves
        }

    def _search(self, leaves: Mapping[Path, LeafStandard]) -> dict[Path, Answer]:
        """Answer by the first reading under which all the leaves agree, and else by the likeliest one."""
        programs = [keep_outputs(self.programs.candidate(), leaves), *self._reference(leaves)]
        try:
            # In float64 a candidate that is merely unstable in float32 agrees too.
            return self._search_in(64, programs, leaves)
        except NoWideRun:
            return self._search_in(self.bits, programs, leaves)

    def _reference(self, leaves: Mapping[Path, LeafStandard]) -> list[Program]:
        """Give the reference's program, unless it is gone or has been edited since it was pinned."""
        reference = self.programs.reference()
        if reference is None or not leaves.keys() <= reference.names.keys():
            return []
        reference = keep_outputs(reference, leaves)
        if not self.standard.is_pinned:
            return [reference]
        shapes = (var.shape for var in reference.block.outputs)
        if any(
            leaves[path].expected.shape != shape for path, shape in zip(reference.names, shapes, strict=True)
        ):
            return []
        runs = [(run_wide(reference, self.bits), {path: leaf.truth for path, leaf in leaves.items()})]
        is_unchanged = all(
            _score(p, leaf, leaf.truth_noise, runs).score.used <= 1 for p, leaf in leaves.items()
        )
        return [reference] if is_unchanged else []

    def _search_in(
        self, bits: int, programs: list[Program], leaves: Mapping[Path, LeafStandard]
    ) -> dict[Path, Answer]:
        truths = {path: leaf.truth for path, leaf in leaves.items()}
        noise = {path: leaf.truth_noise for path, leaf in leaves.items()}
        sites = OpenSites(programs, truths, noise, self.standard.wide, bits)
        likeliest: dict[Path, Answer] = {}
        for attempt in sites.search():
            found = self._try(attempt, sites, leaves)
            if all(is_same_formula(found[path].score, leaf) for path, leaf in leaves.items()):
                self.answers.caveats += attempt.notes
                found = {p: dataclasses.replace(x, doubts=attempt.doubts) for p, x in found.items()}
                return self._allow_for_constants(found, sites, attempt.reading, leaves)
            likeliest = likeliest or found
        if len(programs) == 1:
            likeliest = self._without_reference(likeliest, sites, leaves)
        agreeing = {path: x for path, x in likeliest.items() if x.score.used_without_flips <= 1}
        reading = next((answer.reading for answer in agreeing.values()), Reading())
        return likeliest | self._allow_for_constants(agreeing, sites, reading, leaves)

    def _try(
        self, attempt: Attempt, sites: OpenSites, leaves: Mapping[Path, LeafStandard]
    ) -> dict[Path, Answer]:
        """Score one reading. If the programs still differ, their quantisers meet exact ties too."""
        has_both = len(sites.programs) == 2
        snaps: list[int | None] = [None]
        if has_both and any(map(fragile_quantisers, sites.programs)):
            snaps = [*SNAPS] if self._has_another_tie_rule(sites.programs[0]) else [None, *SNAPS]
        runs: list[tuple[Values, Values]] = []
        for snap_bits in snaps:
            reading = dataclasses.replace(attempt.reading, snap_bits=snap_bits)
            ours, theirs = sites.run(reading)
            runs.append((self._with_untouched(ours, leaves), theirs))
            found = {path: _score(path, leaf, attempt.noise[path], runs) for path, leaf in leaves.items()}
            if all(answer.score.used <= 1 for answer in found.values()):
                break
        for path, answer in found.items():
            score = answer.score
            if has_both:
                is_real = sites.bits == 64 and _is_no_flip(path, attempt.noise[path], runs)
                score = Score(score.used, score.used if is_real else score.used_without_flips)
            found[path] = dataclasses.replace(answer, score=score, reading=reading)
        return found

    def _without_reference(
        self, found: dict[Path, Answer], sites: OpenSites, leaves: Mapping[Path, LeafStandard]
    ) -> dict[Path, Answer]:
        """Say what could not be read, since the reference that held it is gone."""
        if (pinned := self.standard.wide) is None or self.bits != 32:
            return found
        if tables.may_differ(sites.programs[0], pinned.tables):
            # A drawn rounding is rarely exceeded four times.
            reach = {
                path: 4 * pinned.tables.reach / leaf.truth_noise.element_limit
                for path, leaf in leaves.items()
            }
            doubts = (Finding(Kind.LOST_TABLES),)
            for path in [path for path, answer in found.items() if 1 < answer.score.used <= reach[path]]:
                found[path] = dataclasses.replace(found[path], score=Score(0.0, 0.0), doubts=doubts)
        ours, theirs = sites.constants
        lost = sorted(x.size for x in theirs.numbers if x.is_half and not (x.is_plain or ours.holds(x)))
        if lost and any(answer.score.used_without_flips > 1 for answer in found.values()):
            self.answers.caveats.append(Finding(Kind.LOST_CONSTANTS, sizes=lost))
        return found

    def _allow_for_constants(
        self,
        found: dict[Path, Answer],
        sites: OpenSites,
        reading: Reading,
        leaves: Mapping[Path, LeafStandard],
    ) -> dict[Path, Answer]:
        """Add as a truth what the candidate gives with its constants as it holds them.

        A constant's rounding is no error of its operations. In float32 that holds only for float32's own.
        """
        if not (found and reading.numbers):
            return found
        candidate = sites.programs[0] if self.bits == 32 else self._with_float32_constants(sites, reading)
        own = (run_in_float64(candidate) if candidate else None) or {}
        floats = [path for path in found if path in own and leaves[path].noise.sigma is not None]
        if self.bits == 32:
            meant = {path: found[path].pair.actual for path in floats}
            floats = [
                p for p, x in meant.items() if rms_distance(own[p], x) <= MOST_MOVED_BY_CONSTANTS * rms(x)
            ]
        else:
            # A float32 output is compared with the reference's output, whose own error is in the limit.
            with np.errstate(all="ignore"):
                own = {
                    path: np.asarray(leaves[path].truth + (own[path] - found[path].pair.actual))
                    for path in floats
                }
        return found | {path: dataclasses.replace(found[path], other_truths=(own[path],)) for path in floats}

    def _with_float32_constants(self, sites: OpenSites, reading: Reading) -> Program | None:
        """Edit the candidate to work out its constants as float32 does, unless that changes too much."""
        candidate, magnified = sites.programs[0], sites.constants[0].magnified
        if not magnified:
            return None
        arithmetic = constant_arithmetic(candidate)
        factors = cancellations(reading.apply(candidate, 64), 64) if arithmetic else {}
        places = {place_of(op): factor for op, factor in factors.items() if op in arithmetic}
        places |= {
            x.place: 1 / abs(1 - x.number.size) for x in sites.constants[0].uses if x.number in magnified
        }
        worst = max(places, key=places.__getitem__)
        if places[worst] > MOST_MAGNIFIED:
            return None
        self.answers.caveats.append(Finding(Kind.MAGNIFIED_CONSTANT, place=worst))
        others = {number: value for number, value in reading.numbers.items() if number not in magnified}
        return round_to_float32(dataclasses.replace(reading, numbers=others).apply(candidate, 64), arithmetic)


def _score(path: Path, leaf: LeafStandard, noise: LeafNoise, runs: Sequence[tuple[Values, Values]]) -> Answer:
    """Score one leaf of the two sides' runs. Each element is taken from the run in which it agrees best."""
    with np.errstate(all="ignore"):
        ours, theirs = ([np.asarray(run[side][path], leaf.truth.dtype) for run in runs] for side in (0, 1))
        actual, expected = ours[0], theirs[0]
        if len(runs) > 1:
            off = np.nan_to_num(
                np.abs(flat_float64(np.stack(ours)) - flat_float64(np.stack(theirs))), nan=np.inf
            )
            best = off.reshape(len(runs), *actual.shape).argmin(0)
            actual, expected = np.asarray(np.choose(best, ours)), np.asarray(np.choose(best, theirs))
    pair = Pair(path, leaf.name, actual, expected)
    return Answer(score_elements(pair, noise, allow_nan=True), pair, noise)


def _is_no_flip(path: Path, noise: LeafNoise, runs: Sequence[tuple[Values, Values]]) -> bool:
    """In float64, rounding cannot stop a solver, or flip a quantiser alike on each grid."""
    if "branch" in noise.causes or not noise.causes:
        return False
    with np.errstate(all="ignore"):
        off = [flat_float64(ours[path]) - flat_float64(theirs[path]) for ours, theirs in runs]
    return len(off) == 1 or rms(off[-1] - off[-2]) <= rms(off[-1]) / 2
