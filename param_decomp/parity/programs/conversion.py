"""`convert=`: giving a candidate its own arguments, and bringing its results into the reference's layout.

A mutated argument goes back the way that it came. A returned array, such as a weight, its gradient or
Adam's moment of it, goes back as the argument does whose shape it has and whose path it ends like.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ..comparison.host import Keys
from ..comparison.likeness import ending_like, is_update_of, plain_path, shared_ending
from ..comparison.pairs import are_same
from ..comparison.trees import Leaf, Leaves, Path, flatten
from ..reports.findings import Finding, Kind
from .notices import notices
from .rearrangement import Bundle, Convert, Obstacle, Rearrangement, find_rearrangement, holds_numbers

_FINDINGS = {
    Obstacle.COMPUTED: lambda name: Finding(Kind.CONVERT_COMPUTES, name=name),
    Obstacle.DROPS_ELEMENTS: lambda name: Finding(Kind.CONVERT_DROPS, name=name),
    Obstacle.COPIES_DIFFER: lambda name: Finding(Kind.CONVERT_COPIES, name=name),
    Obstacle.RESHAPED: lambda name: Finding(Kind.CONVERTED_LEAF_RESHAPED, name=name),
}


class CannotUndo(Exception):
    """A result of the candidate has no way back into the reference's layout."""

    def __init__(self, path: Path, name: str, finding: Finding) -> None:
        super().__init__(name)
        self.path, self.name, self.finding = path, name, finding


class _Roots(NamedTuple):
    """A tree among the results, and the trees among the reference's and the candidate's arguments like it."""

    result: Path
    original: Path
    converted: Path


@dataclasses.dataclass(frozen=True)
class _Placement:
    """A bundle among the results: the candidate's leaves, and the path for each leaf of the reference."""

    bundle: Bundle
    roots: _Roots
    reads: tuple[Path, ...]
    writes: Mapping[Path, Path]

    @property
    def changes_nothing(self) -> bool:
        return self.bundle.places is None and self.reads == tuple(self.writes.values())


def call_convert(convert: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Call a user's `convert`, and raise `TypeError` unless it gives arguments."""
    __tracebackhide__ = True
    try:
        converted = convert(*args)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "convert leaves JAX, so nothing can be traced or differentiated through it. Move the values with "
            "jax.numpy, or with parity.stack and parity.unstack."
        ) from error
    # A named tuple is more likely one state than all the arguments.
    if type(converted) is not tuple:
        found = "None" if converted is None else f"a {type(converted).__name__}"
        raise TypeError(
            f"convert must return all of the candidate's arguments as a tuple, and it returned {found}. "
            "Write convert=lambda params, x: (stacked(params), x), or (stacked(params),) for one argument."
        )
    return converted


class WayBack:
    """The way back from `convert(*args)`. `expected` gives the reference's results on `args`."""

    def __init__(self, convert: Convert, args: tuple[Any, ...], expected: Callable[[], Leaves]) -> None:
        self._convert, self._args, self._find_expected = convert, args, expected
        self._placements: dict[object, list[_Placement]] = {}

    def undo(
        self, outputs: Leaves, mutations: Leaves, before: Leaves, after: Leaves
    ) -> tuple[Leaves, Leaves]:
        """Map back what a candidate returned and mutated. It had the leaves `before`, and left `after`.

        Raises `CannotUndo`.
        """
        __tracebackhide__ = True
        shapes = {_shape(leaf) for leaf in before.values()} - {None}
        unsure = [p for p, x in outputs.items() if not self._fits(p, x) or _shape(x) in shapes - {()}]
        if not (unsure or mutations):
            return outputs, mutations
        placed = self._place_mutations(mutations, after)
        # State that `convert` makes anew, as an optimiser's, is laid out like the weights all the same.
        anew = {p: x for p, x in after.items() if self._obstacles.get(p) is Obstacle.MADE_ANEW}
        key = tuple((path, _shape(leaf)) for path, leaf in (outputs | anew).items())
        if key not in self._placements:
            self._placements[key] = self._place_results(outputs | anew, before)
        results = outputs | mutations
        placed += [x for x in self._placements[key] if not results.keys().isdisjoint(x.reads)]

        undone: Leaves = {}
        for placement in placed:
            undone |= self._undo_one(placement, after | outputs)
        taken = {path for placement in placed for path in placement.reads}
        left = {path: leaf for path, leaf in results.items() if path not in taken}
        for roots in dict.fromkeys(placement.roots for placement in placed):
            undone |= self._take_other_leaves(roots, left, before)
        self._account_for(left, placed, before)
        # A leaf that stands where another is mapped to must not be hidden by it.
        leaves = undone | {(*p, "unconverted") if p in undone else p: x for p, x in left.items()}
        return (
            {path: leaf for path, leaf in leaves.items() if path[0] == "output"},
            {path: leaf for path, leaf in leaves.items() if path[0] == "args" and self._counts(path, leaf)},
        )

    @functools.cached_property
    def _expected(self) -> Leaves:
        return self._find_expected()

    @functools.cached_property
    def _expected_paths(self) -> dict[Path, Path]:
        return {plain_path(path): path for path in self._expected}

    @functools.cached_property
    def _original(self) -> Leaves:
        return flatten(self._args, ("args",), "args")

    @functools.cached_property
    def _rearrangement(self) -> Rearrangement:
        __tracebackhide__ = True
        try:
            return find_rearrangement(self._convert, self._args)
        except Exception as error:  # It is the user's code, and it has taken the real arguments.
            error.add_note(
                "To learn where convert puts each element, it is also called on other values of the same "
                "shapes and dtypes. It must not depend on them."
            )
            raise

    @property
    def _obstacles(self) -> Mapping[Path, Obstacle]:
        return self._rearrangement.obstacles

    def _fits(self, path: Path, leaf: Leaf) -> bool:
        """Whether the reference has a result of this path and shape."""
        return path in self._expected and _shape(self._expected[path]) == _shape(leaf)

    def _counts(self, path: Path, leaf: Leaf) -> bool:
        """Under a trace every variable of `nnx.jit` looks mutated, so the reference says which are."""
        return path in self._expected or not isinstance(leaf.value, jax.core.Tracer)

    def _place_mutations(self, mutations: Leaves, after: Leaves) -> list[_Placement]:
        __tracebackhide__ = True
        bundles, placed = self._rearrangement.bundles, []
        for bundle in dict.fromkeys(
            bundles[p] for p in mutations if p in bundles and p not in self._obstacles
        ):
            for path, shape in bundle.converted.items():
                if bundle.places is not None and (path not in after or _shape(after[path]) != shape):
                    name = mutations[path].name
                    raise CannotUndo(path, name, _FINDINGS[Obstacle.RESHAPED](name))
            if after.keys() >= bundle.converted.keys():
                writes = {path: path for path in (*bundle.original, *bundle.aliases)}
                placed.append(_Placement(bundle, _Roots((), (), ()), tuple(bundle.converted), writes))
        return placed

    def _place_results(self, results: Leaves, converted: Leaves) -> list[_Placement]:
        found, paths = list[_Placement](), {plain_path(path): path for path in results}
        taken: set[Path] = set()
        for path, leaders in self._leaders(results, converted).items():
            bundles = [(x, self._rearrangement.bundles[x]) for x in leaders if x not in self._obstacles]
            tries = (
                x for leader, bundle in bundles for x in self._tries(path, leader, bundle, results, paths)
            )
            if path not in taken and (
                placement := next((x for x in tries if taken.isdisjoint(x.reads)), None)
            ):
                found.append(placement)
                taken.update(placement.reads)
        return self._without_coincidences(found)

    def _leaders(self, results: Leaves, converted: Leaves) -> dict[Path, list[Path]]:
        """List for each array the converted arguments of its shape whose paths end most like its own."""
        by_shape = collections.defaultdict[tuple[int, ...], list[Path]](list)
        for path, leaf in converted.items():
            if (shape := _shape(leaf)) is not None and 0 not in shape:
                by_shape[shape] += [] if self._obstacles.get(path) is Obstacle.MADE_ANEW else [path]
        leaders = {}
        for path, leaf in results.items():
            shape = _shape(leaf)
            scores = {x: len(ending_like(path, x)) for x in (by_shape[shape] if shape is not None else ())}
            best = max(scores.values(), default=0)
            # Among equals, an argument that is returned at its own position comes first.
            leaders[path] = sorted(
                (x for x in scores if scores[x] == best),
                key=lambda x: -len(shared_ending(plain_path(path), plain_path(x))),
            )
        return leaders

    def _tries(
        self, path: Path, leader: Path, bundle: Bundle, results: Leaves, paths: Mapping[Path, Path]
    ) -> Iterator[_Placement]:
        """Yield the ways in which a whole bundle lies among both sides' results, with `leader` at `path`."""
        path, leader = plain_path(path), plain_path(leader)
        originals = {**bundle.original, **{x: bundle.original[first] for x, first in bundle.aliases.items()}}
        for ours in _common_roots(bundle.converted):
            root = path[: len(path) - len(leader) + len(ours)]
            if not root or root + leader[len(ours) :] != path:
                continue
            reads = [paths.get(root + plain_path(x)[len(ours) :], ()) for x in bundle.converted]
            if [_shape(results[x]) if x else None for x in reads] != list(bundle.converted.values()):
                continue
            for theirs in _common_roots(originals):
                plain = {x: root + plain_path(x)[len(theirs) :] for x in originals}
                # The masks of `where=` may have taken some of them away.
                known = {x: self._expected_paths[p] for x, p in plain.items() if p in self._expected_paths}
                if known and all(_shape(self._expected[p]) == originals[x] for x, p in known.items()):
                    first, full = next(iter(known.items()))
                    writes = {x: known.get(x, p + full[len(plain[first]) :]) for x, p in plain.items()}
                    yield _Placement(bundle, _Roots(root, theirs, ours), tuple(reads), writes)

    def _without_coincidences(self, found: list[_Placement]) -> list[_Placement]:
        """A lone array that has an argument's shape may be anything, and to transpose it could hide a bug.

        So it is mapped back only if the reference's values, or the leaves around it, show what it is.
        """

        def fits(x: _Placement) -> bool:
            shapes = [list(side.values()) for side in (x.bundle.original, x.bundle.converted)]
            return x.reads == tuple(x.writes.values()) and shapes[0] == shapes[1]

        def is_lone(x: _Placement) -> bool:
            keys = plain_path(x.reads[0])[len(x.roots.result) :]
            has_keys = any(isinstance(key, str) for key in keys) or (bool(keys) and not fits(x))
            return len(x.reads) == len(x.writes) == 1 and not has_keys and not x.changes_nothing

        def is_update(x: _Placement) -> bool:
            ((argument, result),) = x.writes.items()
            return is_update_of(self._expected[result].value, self._original[argument].value)

        updates = [x for x in found if is_lone(x) and is_update(x)]
        trees = {x.roots for x in found if not (is_lone(x) or x.changes_nothing)}
        trained = {x.bundle for x in updates}
        return [
            x
            for x in found
            if not is_lone(x) or x in updates or x.roots in trees or (x.bundle in trained and not fits(x))
        ]

    def _undo_one(self, placement: _Placement, leaves: Leaves) -> Leaves:
        __tracebackhide__ = True
        first = placement.reads[0]
        values = placement.bundle.undo([leaves[path].value for path in placement.reads])
        if values is None:
            copied = self._original[next(iter(placement.bundle.original))].name
            raise CannotUndo(first, leaves[first].name, _FINDINGS[Obstacle.COPIES_DIFFER](copied))
        return {
            path: Leaf(
                (self._expected.get(path) or self._original.get(path) or leaves[first]).name, values[x]
            )
            for x, path in placement.writes.items()
        }

    def _take_other_leaves(self, roots: _Roots, left: Leaves, converted: Leaves) -> Leaves:
        """Map back a returned tree's functions, numbers and strings, unless the candidate changed any.

        They are removed from `left`. One that both sides have at one path stays, and is compared there.
        """

        def others(leaves: Leaves, root: Path) -> dict[Path, Any]:
            under = ((path, leaf) for path, leaf in leaves.items() if path[: len(root)] == root)
            return {roots.result + p[len(root) :]: x.value for p, x in under if _shape(x) is None}

        if not roots.result or roots.result[0] != "output":
            return {}
        ours = {p: x for p, x in others(converted, roots.converted).items() if p in left}
        if not all(are_same(left[path].value, value) for path, value in ours.items()):
            return {}
        theirs = {p: x for p, x in others(self._original, roots.original).items() if p in self._expected}
        gone = [left.pop(path) for path in ours if path not in self._expected]
        return {p: Leaf(self._expected[p].name, x) for p, x in theirs.items() if gone and p not in left}

    def _account_for(self, left: Leaves, placed: Sequence[_Placement], converted: Leaves) -> None:
        """Raise for a leaf that needed a way back and has none, and say which were mapped and which not."""
        __tracebackhide__ = True
        as_they_are, bundles = [], self._rearrangement.bundles
        for path, leaders in self._leaders(left, converted).items():
            leaf = left[path]
            if path[0] == "args":
                leaders = [path] if path in self._obstacles and self._counts(path, leaf) else []
            blocked = [x for x in leaders if self._obstacles.get(x) in _FINDINGS]
            if (
                blocked
                and not self._fits(path, leaf)
                and (path[0] == "args" or ending_like(path, blocked[0]))
            ):
                finding = _FINDINGS[self._obstacles[blocked[0]]](converted[blocked[0]].name)
                raise CannotUndo(path, leaf.name, finding)
            is_like_moved = any(x in bundles and bundles[x].places is not None for x in leaders)
            if _shape(leaf) not in (None, ()) and (blocked or is_like_moved or not self._fits(path, leaf)):
                as_they_are += [leaf.name] if self._counts(path, leaf) else []
        moved = [p for x in placed if not x.changes_nothing for p in x.writes.values() if p in self._expected]
        findings = [Finding(Kind.NOT_MAPPED_BACK, names=as_they_are)] if as_they_are else []
        if moved:
            findings.append(Finding(Kind.MAPPED_BACK, names=[self._expected[path].name for path in moved]))
        said = {finding.kind for finding in notices().caveats}
        notices().caveats.extend(finding for finding in findings if finding.kind not in said)


def _shape(leaf: Leaf) -> tuple[int, ...] | None:
    """Return the shape of an array, or of keys on the host. Any other leaf has none."""
    if isinstance(leaf.value, Keys):
        return leaf.value.data.shape[:-1]
    return tuple(leaf.value.shape) if holds_numbers(leaf.value) else None


def _common_roots(paths: Mapping[Path, Any]) -> list[Path]:
    """List the containers that hold all of these leaves, outermost first. A lone leaf is its own last."""
    first, *others = map(plain_path, paths)
    roots = (first[:count] for count in range(1, len(first) + 1))
    return [root for root in roots if all(path[: len(root)] == root for path in others)]
