"""Locating a fault where one program does in pieces what the other does whole.

Micro-batches, cached decoding and chunked losses make values that match nothing in the other run, so the
plain search would blame the first slice. Here a value also counts as right if it is a piece of a value of
the other run. The first value that is not right is then compared, operand by operand, with what the other
run does at that point. If that shows no difference, no line is named.

Either program may be the one in pieces, so this file speaks of pieces and wholes, and not of sides.
"""

import collections
import enum
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..engine.rules.widths import HALF
from ..programs.moves import JOINS, LAYOUT_CHANGES, SELECTS
from .fingerprints import sorted_elements
from .matches import Matcher
from .search import Blame, FirstDifference, deepest_root, descendants, expression, operand_orders
from .trail import Budget, Node, Trail, walk_back

# An element is found within this many times the most that noise moved any. Two runs differ by about that
# most, and the rest is room for its being taken from four samples.
_NOISE_MARGIN = 4.0
# Fewer numbers than this are found in some large array by chance, or equal another few up to some factor.
_FEW = 4
# A factor is a ratio of two norms, each off by less than a hundred float32 roundoffs.
_SAME_FACTOR = 1e-5

_CUTS = SELECTS | {"scan"}  # A scan cuts rows from its inputs.


class Part(enum.Enum):
    """What a piece is to its whole."""

    SLICE = "has some of its elements, and perhaps padding"
    TERM = "adds up to it with what the same expression gives on other iterations"
    STATE = "is what becomes it by the last iteration, as a running sum does"


class PieceLink(NamedTuple):
    """A piece is a `part` of `factor` times the `whole`. Four micro-batch means make four times the mean."""

    whole: Node
    part: Part
    factor: float = 1.0
    occurrences: int = 1  # How many pieces were joined or summed to find that.


class PiecePair(NamedTuple):
    """A piece and the whole that it should be part of.

    `other_iterations` are the values in the piece's place on every iteration, its own included.
    """

    piece: Node
    whole: Node
    other_iterations: list[Node]

    def operands(self, wholes: Sequence[Node]) -> Iterator["PiecePair"]:
        for i, (piece, whole) in enumerate(zip(self.piece.parents, wholes, strict=True)):
            other_iterations = [
                _skip_layout_changes(node.parents[i])
                for node in self.other_iterations
                if i < len(node.parents)
            ]
            yield PiecePair(_skip_layout_changes(piece), _skip_layout_changes(whole), other_iterations)


def blame_in_pieces(
    trails: Sequence[Trail],
    outputs: Sequence[list[Node]],
    walks: Sequence[list[Node]],
    difference: FirstDifference,
    matcher: Matcher,
    budget: Budget,
) -> Blame | None:
    """Locate a fault in work that is done in pieces. Return None if the plain search's answer stands.

    `trails`, the failing `outputs`, and the `walks` that `find_unmatched` gives for them are the candidate's
    and then the reference's.
    """
    unmatched = lambda node: not matcher.matches(node)
    cuts = [_find_cuts(walks[side], trails[side], trails[1 - side]) for side in (0, 1)]
    side = int(len(cuts[1]) > len(cuts[0]))  # The side that works in pieces.
    found = (difference.candidate, difference.reference)[side]
    is_after_cut = not cuts[side].keys().isdisjoint(walk_back([found], unmatched))
    is_measured = difference.counterpart and difference.counterpart.var.size == difference.candidate.var.size
    if not is_after_cut and (not cuts[side] or is_measured or trails[1].is_coarse):
        return None
    if trails[1].is_coarse:
        return _no_line("half precision has too few digits to tell which value a piece belongs to")
    # An array may be cut more than once on each iteration.
    counts = {n for count in set(cuts[side].values()) for n in range(2, count + 1) if count % n == 0}
    pieces = _Pieces(trails[side], trails[1 - side], counts, matcher, budget)
    root = pieces.first_wrong(outputs[side], ignore=pieces.is_backward_seed)
    if root is not None and not is_after_cut and not any(map(unmatched, root.parents)):
        return None
    if trails[1].complete_until is not None:
        return _no_line("a pin keeps too little of the reference's values to follow them")
    if any(node.value is None and not node.is_copied for trail in trails for node in trail.nodes):
        return _no_line("following them takes more memory; raise locate_megabytes in [tool.parity]")
    search = _PieceSearch(pieces, [*cuts[side]], walks[1 - side])
    blame = search.blame(root, outputs[side][0], outputs[1 - side][0])
    places = blame.places[::-1] if side else blame.places
    if places and places[0].op is None:
        return _no_line("they lead back to a constant, which has no line")
    return blame._replace(places=places)


def _find_cuts(unmatched: list[Node], run: Trail, other: Trail) -> dict[Node, int]:
    """Return the slices of right values that the other run does not take, each with its number of repeats."""
    computed: set[Node] = set()
    for node in unmatched:
        if not (node.is_copied or node.is_exact) or not computed.isdisjoint(node.parents):
            computed.add(node)
    shared = {(node.name, node.var.shape) for node in other.nodes}
    cuts = [node for node in run.nodes if node.name in _CUTS and (node.name, node.var.shape) not in shared]
    cuts = [cut for cut in cuts if not cut.is_weight]  # A stack of layers is no work in pieces.
    # A loop repeats one expression, and pieces that are written out share their array.
    keys = {
        cut: ((expression(cut), cut.var.shape), _skip_layout_changes(cut.parents[0]))
        for cut in cuts
        if cut.parents
    }
    repeats = collections.Counter(key for both in keys.values() for key in both)
    counts = {cut: max(repeats[key] for key in both) for cut, both in keys.items() if cut not in computed}
    return {node: counts[node] for node in unmatched if counts.get(node, 0) > 1}


def _no_line(reason: str) -> Blame:
    return Blame(f"one side works in pieces, and {reason}", ())


class _Pieces:
    """Which values of one run are pieces of which values of the other. `counts` are the numbers of pieces."""

    def __init__(self, run: Trail, other: Trail, counts: set[int], matcher: Matcher, budget: Budget) -> None:
        self.run, self.other, self._counts = run, other, counts
        self._matcher, self._budget = matcher, budget
        self.links = functools.cache(self._links)
        self.elements = functools.cache(self._elements)
        self._cached_combine = functools.cache(self._combine)
        self._wholes = [node for node in other.nodes if node.value is not None and self.elements(node).size]
        rows = [(*self.elements(n)[[0, -1]], self.elements(n).size, _peak_noise(n)) for n in self._wholes]
        self._least, self._most, self._sizes, self._noise = np.array(rows, float).reshape(-1, 4).T
        self._norms = np.array([node.fingerprint.norm for node in self._wholes])
        self._unmasked = {x for node in other.nodes if node.name == "select_n" for x in node.parents}
        self.made_by: dict[object, list[Node]] = collections.defaultdict(list)
        # The values that one expression makes in one shape when called from one place, and each one's index.
        self._series: dict[object, list[Node]] = collections.defaultdict(list)
        self._occurrence_of: dict[Node, tuple[object, int]] = {}
        for node in run.nodes:
            self.made_by[expression(node)].append(node)
            if node.op and node.value is not None:
                key = expression(node), *((line, line.offset) for line in node.op.stack), node.var.shape
                self._occurrence_of[node] = key, len(self._series[key])
                self._series[key].append(node)

    def first_wrong(
        self, nodes: Sequence[Node], ignore: Callable[[Node], bool] = lambda _: False
    ) -> Node | None:
        """Return the first value on the way to these that is no piece of anything."""
        wrong = walk_back(nodes, lambda node: not (node.is_copied or ignore(node) or self.links(node)))
        return deepest_root(wrong, set()) if wrong else None

    def is_backward_seed(self, node: Node) -> bool:
        """Return whether a backward pass starts with this number on every iteration, which scales it."""
        node = _skip_layout_changes(node)
        return node.is_backward and node.var.size == 1 and not self._varies(node)

    def lies_in(self, piece: Node, whole: Node, may_be_padded: bool = True) -> bool:
        """Return whether a whole has every element of a piece. Padding is made of zeros."""
        self._budget.spend()
        values = self.elements(piece)
        values = values[values != 0] if may_be_padded else values
        return _contains_all(values, self.elements(whole), max(_peak_noise(piece), _peak_noise(whole)))

    def covers_whole(self, pair: PiecePair) -> bool:
        """Return whether a piece, over all iterations, amounts to the whole and leaves nothing out."""
        piece, whole, other_iterations = pair
        links = [link for link in self.links(piece) if _skip_layout_changes(link.whole) is whole]
        if any(link.part is not Part.SLICE or link.factor != 1 for link in links):
            return True
        if whole.value is None or (self.is_backward_seed(piece) and whole.var.size == 1):
            return True
        may_be_padded = not piece.name == whole.name == "select_n"  # It is a mask's job to hide the padding.
        other_iterations = (
            [*other_iterations, *self.made_by[expression(piece)]] if piece.op else other_iterations
        )
        inside = [
            node for node in dict.fromkeys(other_iterations) if self.lies_in(node, whole, may_be_padded)
        ]
        if piece.op is None and piece not in inside:
            return False  # A constant may be wrong on one iteration alone.
        wanted, noise = self.elements(whole), max(map(_peak_noise, (whole, *inside)))
        if piece.name in JOINS and piece.name != whole.name:  # A cache must hold it all in the end.
            return any(_contains_all(wanted, self.elements(cache), noise) for cache in inside)
        joined = np.sort(np.concatenate([wanted[:0], *map(self.elements, inside)]))
        if joined.size == wanted.size:
            # Then how often each value occurs counts too, which tells masks apart.
            return not (np.abs(joined - wanted) > _NOISE_MARGIN * noise).any()
        return joined.size > wanted.size and _contains_all(wanted, joined, noise)

    def best_link(self, node: Node) -> PieceLink | None:
        """Return the likeliest link from a value to a whole."""

        def rank(link: PieceLink) -> tuple[int, ...]:
            is_alike = link.whole.name == node.name
            return link.part is not Part.SLICE, link.factor == 1, is_alike, link.whole.position

        # An equal whole is the plainest account, but a count on one iteration may well have one by chance.
        equals = [] if self._varies(node) else self._matcher.matches(node)
        return max(
            [PieceLink(whole, Part.SLICE) for whole in equals] or self.links(node), key=rank, default=None
        )

    def _varies(self, node: Node) -> bool:
        series = self._series[self._occurrence_of[node][0]] if node in self._occurrence_of else []
        return any((each.fingerprint.bins != node.fingerprint.bins).any() for each in series)

    def _elements(self, node: Node) -> np.ndarray:
        return np.zeros(0) if node.value is None else sorted_elements(node.value)

    def _links(self, node: Node) -> list[PieceLink]:
        """Return every whole that a value is a piece of."""
        self._budget.spend()
        links = [
            PieceLink(whole, Part.SLICE)
            for whole in (*self._matcher.matches(node), *self._wholes_containing(node))
        ]
        if node.name in _CUTS and node.parents:
            # What is cut from a piece is a piece too. A scan also stacks its results, and terms stay terms.
            is_cut = node.var.size < node.parents[0].var.size
            links += [
                link
                for link in self.links(_skip_layout_changes(node.parents[0]))
                if is_cut or link.part is Part.TERM
            ]
        if node in self._occurrence_of and (not links or node.var.size < _FEW):
            key, occurrence = self._occurrence_of[node]
            for occurrences in _loop_groups(occurrence, len(self._series[key])):
                links += self._cached_combine(key, occurrences)
        return links

    def _wholes_containing(self, node: Node) -> Iterator[Node]:
        """Yield the wholes that have every element of a value."""
        values = np.unique(self.elements(node))
        values = values[values != 0] if values.any() else values
        if not values.size:
            return
        noise = np.maximum(self._noise, _peak_noise(node))
        spans = (self._least <= values[0] + _NOISE_MARGIN * noise) & (
            self._most >= values[-1] - _NOISE_MARGIN * noise
        )
        for i in np.flatnonzero(spans & (self._sizes >= values.size)):
            whole, among = self._wholes[i], self.elements(self._wholes[i])
            if node.name == "select_n" and whole in self._unmasked:
                continue  # Whatever a wrong mask lets through is found there.
            if values.size < _FEW and whole.name != node.name:
                continue
            # Most wholes fail on the two extremes, which spares a search for all the rest.
            if _contains_all(values[[0, -1]], among, noise[i]) and _contains_all(values, among, noise[i]):
                yield whole

    def _combine(self, key: object, occurrences: range) -> list[PieceLink]:
        """Return the wholes that some values of one expression give when joined or summed, or by the last."""
        nodes = [self._series[key][occurrence] for occurrence in occurrences]
        arrays = np.stack([node.value for node in nodes if node.value is not None])
        noise = math.hypot(*(_peak_noise(node) for node in nodes))
        ways = {Part.SLICE: arrays}
        if (arrays != arrays[0]).any():
            ways[Part.TERM] = arrays.sum(0)
            if nodes[-1].depth > nodes[0].depth:  # It is built on what earlier iterations gave.
                ways[Part.STATE] = arrays[-1]
        return [
            PieceLink(whole, part, factor, len(nodes))
            for part, x in ways.items()
            for whole, factor in self._multiples(x, noise)
        ]

    def _multiples(self, array: np.ndarray, noise: float) -> Iterator[tuple[Node, float]]:
        """Yield the wholes that an array is a multiple of, in any layout, each with the factor."""
        values = sorted_elements(array).astype(float)
        alike = np.flatnonzero((self._sizes == values.size) & (self._norms > 0) & values.any())
        factors = [np.ones_like(self._norms)]
        if values.size < _FEW:
            factors += [factors[0] * count**power for count in self._counts for power in (1, -1)]
        else:
            factors.append(np.linalg.norm(values) / np.where(self._norms > 0, self._norms, 1))
        for factor in factors if len(alike) else ():
            room = _NOISE_MARGIN * np.maximum(factor * self._noise, noise)
            for i in np.intersect1d(alike, np.flatnonzero(np.abs(factor * self._most - values[-1]) <= room)):
                if np.abs(factor[i] * self.elements(self._wholes[i]) - values).max() <= room[i]:
                    alike = np.setdiff1d(alike, i)
                    yield self._wholes[i], float(factor[i])


def _contains_all(values: np.ndarray, among: np.ndarray, noise: float) -> bool:
    """Return whether each value is, within rounding, in a sorted array."""
    values = values.astype(float) if among.dtype == float else values
    room = values.dtype.type(_NOISE_MARGIN * noise)
    return bool((among.searchsorted(values - room) < among.searchsorted(values + room, "right")).all())


def _loop_groups(occurrence: int, total: int) -> Iterator[range]:
    """Yield each set of an expression's occurrences that one loop could make, among nested loops."""
    yield range(occurrence, occurrence + 1)
    for span in (span for span in range(2, total + 1) if total % span == 0):
        for step in (step for step in range(1, span) if span % step == 0):
            first = occurrence - occurrence % span + occurrence % step
            yield range(first, first + span, step)


class _PieceSearch:
    """Compares a wrong piece with what the other run does. `missing` are that run's unmatched values."""

    def __init__(self, pieces: _Pieces, cuts: list[Node], missing: list[Node]) -> None:
        self.pieces, self.cuts, self.missing = pieces, cuts, set(missing)
        self.readers: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in (*pieces.run.nodes, *missing):
            for parent in node.parents if _skip_layout_changes(node) is node else ():
                self.readers[_skip_layout_changes(parent)].append(node)

    def blame(self, root: Node | None, output: Node, whole_output: Node) -> Blame:
        """Name the fault's place. `root` is the first wrong value, or None if the output is a piece too."""
        read = [output] if root is None else root.parents
        links = {node: link for node in read if (link := self.pieces.best_link(node))}
        if term := next((link for link in links.values() if link.part is Part.TERM), None):
            if root is None or _skip_layout_changes(root) is not root:
                return _no_line("its output is only one of the terms that add up to the other's")
            summary = "They part at a partial sum, which should only be added to the others"
            return Blame(summary, (root, self._counterpart(root) or term.whole))
        # A backward pass is linear, so a factor does no harm in it as long as it is taken out at the end.
        scaled = [node for node, link in links.items() if link.factor != 1]
        if scaled and not (root and root.is_backward):
            origin = root if root and _scales(root) else self._origin_of_factor(scaled[0])
            if (root := self.pieces.first_wrong(origin.parents)) is None:
                link = self.pieces.best_link(origin) or links[scaled[0]]
                return self._blame_at(origin, link.whole, "They part by a constant factor")
        root, whole = (
            (root, self._counterpart(root))
            if root
            else (_skip_layout_changes(output), _skip_layout_changes(whole_output))
        )
        piece, whole = min(
            self._trace_back(root, whole), key=lambda end: end[0].position, default=(root, None)
        )
        if whole is not None:
            return self._blame_at(piece, whole, "They part where the pieces stop making up the whole")
        if len({cut.var.shape for cut in self.cuts}) > 1 and self._adds_unequal_means(root):
            summary = "They part where pieces of unequal sizes are cut, whose means are then weighted alike"
            return Blame(summary, (self.cuts[0], self._counterpart(root) or whole_output))
        place = root.op.source.position if root.op and root.op.source else root.name
        return _no_line(f"those are right up to {place}. From there the two work too differently to compare")

    def _adds_unequal_means(self, root: Node) -> bool:
        """Return whether each piece's backward pass starts from its own number, and they are just added."""
        seeds = [
            self.pieces.made_by[expression(_skip_layout_changes(x))]
            for x in root.parents
            if self.pieces.is_backward_seed(x)
        ]
        later = descendants(root, self.pieces.run.nodes)
        is_added = next((node.name == "add" for node in later if not node.is_backward), False)
        return is_added and any(
            len({node.fingerprint.bins[0] for node in other_iterations}) > 1 for other_iterations in seeds
        )

    def _blame_at(self, piece: Node, whole: Node, summary: str) -> Blame:
        """Blame a piece, or in a backward pass a gradient that only one run stops, which is likelier."""
        own = {x: {link.whole for link in self.pieces.links(x)} for x in self.pieces.run.stops}
        theirs = self.pieces.other.stops
        lone = [(stop, whole) for stop, wholes in own.items() if wholes.isdisjoint(theirs)]
        lone += [(piece, stop) for stop in theirs if not any(stop in wholes for wholes in own.values())]
        lone = [places for places in lone if piece.is_backward and not any(x.is_copied for x in places)]
        return (
            Blame("They part where only one side stops a gradient", lone[0])
            if lone
            else Blame(summary, (piece, whole))
        )

    def _origin_of_factor(self, node: Node) -> Node:
        """Return the value at which a piece became a multiple of its whole."""
        best = self.pieces.best_link
        while link := best(node):
            scaled = [(x, before.factor) for x in node.parents if (before := best(x)) and before.factor != 1]
            if not scaled or any(_is_about(link.factor, count) for count in self._counts(node)):
                break  # The factor is new here, or this sum of the pieces should have been their average.
            parent, factor = scaled[0]
            is_average = any(_is_about(factor / link.factor, count) for count in self._counts(parent))
            changes = not _is_about(factor, link.factor) and (_scales(node) or node.is_backward)
            if not is_average and (changes or (_scales(node) and node.name != link.whole.name)):
                break
            node = parent
        return node

    def _counts(self, node: Node) -> set[int]:
        """Return the numbers of pieces that a value may be the sum of."""
        return {link.occurrences for link in self.pieces.links(node) if link.part is Part.STATE}

    def _counterpart(self, node: Node) -> Node | None:
        """Return the other run's operation on the operands' wholes, preferring one of the same kind."""
        wholes = [
            {_skip_layout_changes(link.whole) for link in self.pieces.links(_skip_layout_changes(x))}
            for x in node.parents
        ]

        def likeness(other: Node) -> tuple[int, ...]:
            operands = set(map(_skip_layout_changes, other.parents))
            shared = [max(whole.position for whole in some & operands) for some in wholes if some & operands]
            return other.name == node.name, len(shared), max(shared, default=0), -other.position

        # A constant such as 1 is read all over a program.
        distinctive = (whole for some in wholes for whole in some if whole.var.literal is None)
        readers = {reader for whole in distinctive for reader in self.readers[whole]} & self.missing
        readers = readers or {other for other in self.missing if expression(other) == expression(node)}
        return max(readers, key=likeness, default=None)

    def _trace_back(self, root: Node, counterpart: Node | None) -> Iterator[tuple[Node, Node | None]]:
        """Step back through both runs along the operands that do not cover their wholes.

        Yield each piece at which that ends, with its whole, or with None if the piece may well be right.
        """
        pieces, seen = self.pieces, set()
        steps = [PiecePair(root, counterpart, pieces.made_by[expression(root)])] if counterpart else []
        while steps:
            piece, whole, _ = pair = steps.pop()
            if piece.op is None or (piece, whole) in seen:
                continue
            seen.add((piece, whole))
            if piece.name == whole.name and len(piece.parents) == len(whole.parents):
                orders = operand_orders(whole, piece.op)
                mismatched = [
                    [x for x in pair.operands(order) if not pieces.covers_whole(x)] for order in orders
                ]
                steps += yield from self._compare_operands(piece, whole, min(mismatched, key=len))
            elif piece.is_exact:
                # A slice or a cache has no like in the other run, so its data is held against the same whole.
                data = list(pair.operands([whole] * len(piece.parents)))
                data = [
                    x for x in data if x.piece.var.dtype == piece.var.dtype and pieces.lies_in(x.piece, whole)
                ]
                if any(map(pieces.covers_whole, data)):
                    yield piece, whole
                elif any(x.piece.op for x in data):
                    steps += data
                else:
                    yield piece, whole if piece.name in _CUTS or piece.var.dtype == bool else None
            elif not pieces.lies_in(piece, whole):
                # One operation stands for another, or is extra, if the two runs are in step again after it.
                after = {node.name for node in (whole, *self.readers[whole])}
                yield piece, whole if any(node.name in after for node in self.readers[piece]) else None

    def _compare_operands(
        self, piece: Node, whole: Node, mismatched: list[PiecePair]
    ) -> Generator[tuple[Node, Node | None], None, list[PiecePair]]:
        """Yield two like operations if the search ends at them, and return the operands to follow."""
        for x, y, other_iterations in mismatched:
            earlier = (
                PiecePair(x, _skip_layout_changes(z), other_iterations)
                for z in y.parents
                if z.var.literal is None
            )
            if x.name != y.name and any(map(self.pieces.covers_whole, earlier)):
                yield piece, y  # The other run has one more operation before this one.
                return []
        outside_whole = [x for x, y, _ in mismatched if not self.pieces.lies_in(x, y)]
        # A constant has no line of its own, and a value that is right elsewhere was only misused here.
        if any(x.op is None or (not x.is_exact and self.pieces.links(x)) for x in outside_whole):
            yield piece, whole
            return []
        if not outside_whole and (
            piece.name in (*_CUTS, "select_n") or any(x.op is None for x, _, _ in mismatched)
        ):
            yield piece, whole
        elif not mismatched and not self.pieces.lies_in(piece, whole):
            yield piece, None
        return mismatched


def _peak_noise(node: Node) -> float:
    """Return a value's largest noise, or 0 in half precision, whose roundoff must not become a tolerance."""
    return node.fingerprint.peak_noise if node.value is not None and node.value.itemsize >= 4 else 0.0


def _is_about(factor: float, other: float) -> bool:
    return math.isclose(factor, other, rel_tol=_SAME_FACTOR)


def _scales(node: Node) -> bool:
    return node.name in ("mul", "div") and any(
        _skip_layout_changes(parent).var.size == 1 for parent in node.parents
    )


def _is_widened(node: Node) -> bool:
    """Return whether a half-precision value is held in float32, so that a cast to it has changed nothing."""
    return node.var.dtype in HALF and node.value is not None and node.value.dtype == np.float32


def _skip_layout_changes(node: Node) -> Node:
    """Return the value from before any changes of layout."""
    while node.name in LAYOUT_CHANGES and node.parents and (node.is_exact or _is_widened(node)):
        node = node.parents[0]
    return node
