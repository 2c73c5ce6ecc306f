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

from ..engine.rules.table import rule_of
from ..engine.rules.widths import HALF
from ..programs.moves import JOINS, LAYOUT_CHANGES, SELECTS
from .fingerprints import sorted_elements
from .matches import Matcher
from .search import Blame, Parting, deepest_root, descendants, expression
from .trail import Budget, Node, Trail, walk_back

# An element is found within this many times the most that noise moved any. Two runs differ by about that
# most, and the rest is room for its being taken from four samples.
_FOUND = 4.0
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
    turns: int = 1  # How many pieces were joined or summed to find that.


class _Couple(NamedTuple):
    """A piece and the whole that it should be of. Its `kin` stand in its place on every iteration."""

    piece: Node
    whole: Node
    kin: list[Node]

    def operands(self, wholes: Sequence[Node]) -> Iterator["_Couple"]:
        for i, (piece, whole) in enumerate(zip(self.piece.parents, wholes, strict=True)):
            kin = [_bare(node.parents[i]) for node in self.kin if i < len(node.parents)]
            yield _Couple(_bare(piece), _bare(whole), kin)


def blame_in_pieces(
    trails: Sequence[Trail],
    outputs: Sequence[list[Node]],
    walks: Sequence[list[Node]],
    parting: Parting,
    matcher: Matcher,
    budget: Budget,
) -> Blame | None:
    """None if no work in pieces is involved, so that the `parting` of the plain search stands.

    `trails`, the failing `outputs` and their `unmatched_walks` are the candidate's and then the reference's.
    """
    unmatched = lambda node: not matcher.matches(node)
    cuts = [_cuts(walks[side], trails[side], trails[1 - side]) for side in (0, 1)]
    side = int(len(cuts[1]) > len(cuts[0]))  # The side that works in pieces.
    found = (parting.candidate, parting.reference)[side]
    is_after_cut = not cuts[side].keys().isdisjoint(walk_back([found], unmatched))
    is_measured = parting.counterpart and parting.counterpart.var.size == parting.candidate.var.size
    if not is_after_cut and (not cuts[side] or is_measured or trails[1].is_coarse):
        return None
    if trails[1].is_coarse:
        return _untold("half precision has too few digits to tell which value a piece belongs to")
    # An array may be cut more than once on each iteration.
    counts = {n for count in set(cuts[side].values()) for n in range(2, count + 1) if count % n == 0}
    pieces = _Pieces(trails[side], trails[1 - side], counts, matcher, budget)
    root = pieces.first_wrong(outputs[side], but=pieces.is_seed)
    if root is not None and not is_after_cut and not any(map(unmatched, root.parents)):
        return None
    if trails[1].whole is not None:
        return _untold("a pin keeps too little of the reference's values to follow them")
    if any(node.kept is None and not node.is_copied for trail in trails for node in trail.nodes):
        return _untold("following them takes more memory; raise locate_megabytes in [tool.parity]")
    inquiry = _Inquiry(pieces, [*cuts[side]], walks[1 - side])
    blame = inquiry.blame(root, outputs[side][0], outputs[1 - side][0])
    places = blame.places[::-1] if side else blame.places
    if places and places[0].op is None:
        return _untold("they lead back to a constant, which has no line")
    return blame._replace(places=places)


def _cuts(unmatched: list[Node], run: Trail, other: Trail) -> dict[Node, int]:
    """The slices of right values that the other run does not take, each with how many like it there are."""
    computed: set[Node] = set()
    for node in unmatched:
        if not (node.is_copied or node.is_exact) or not computed.isdisjoint(node.parents):
            computed.add(node)
    shared = {(node.name, node.var.shape) for node in other.nodes}
    cuts = [node for node in run.nodes if node.name in _CUTS and (node.name, node.var.shape) not in shared]
    cuts = [cut for cut in cuts if not cut.is_weight]  # A stack of layers is no work in pieces.
    # A loop repeats one expression, and pieces that are written out share their array.
    keys = {cut: ((expression(cut), cut.var.shape), _bare(cut.parents[0])) for cut in cuts if cut.parents}
    repeats = collections.Counter(key for both in keys.values() for key in both)
    counts = {cut: max(repeats[key] for key in both) for cut, both in keys.items() if cut not in computed}
    return {node: counts[node] for node in unmatched if counts.get(node, 0) > 1}


def _untold(reason: str) -> Blame:
    return Blame(f"one side works in pieces, and {reason}", ())


class _Pieces:
    """Which values of one run are pieces of which values of the other. `counts` are the numbers of pieces."""

    def __init__(self, run: Trail, other: Trail, counts: set[int], matcher: Matcher, budget: Budget) -> None:
        self.run, self.other, self._counts = run, other, counts
        self._matcher, self._budget = matcher, budget
        self.links = functools.cache(self._links)
        self.elements = functools.cache(self._elements)
        self._combined = functools.cache(self._combine)
        self._wholes = [node for node in other.nodes if node.kept is not None and self.elements(node).size]
        rows = [(*self.elements(n)[[0, -1]], self.elements(n).size, _noise(n)) for n in self._wholes]
        self._least, self._most, self._sizes, self._noise = np.array(rows, float).reshape(-1, 4).T
        self._norms = np.array([node.print.norm for node in self._wholes])
        self._unmasked = {x for node in other.nodes if node.name == "select_n" for x in node.parents}
        self.made_by: dict[object, list[Node]] = collections.defaultdict(list)
        # The values that one expression makes in one shape when called from one place, and each one's turn.
        self._series: dict[object, list[Node]] = collections.defaultdict(list)
        self._turns: dict[Node, tuple[object, int]] = {}
        for node in run.nodes:
            self.made_by[expression(node)].append(node)
            if node.op and node.kept is not None:
                key = expression(node), *((line, line.offset) for line in node.op.stack), node.var.shape
                self._turns[node] = key, len(self._series[key])
                self._series[key].append(node)

    def first_wrong(
        self, nodes: Sequence[Node], but: Callable[[Node], bool] = lambda _: False
    ) -> Node | None:
        """Of the values on the way to these that are no piece of anything, the one where that starts."""
        wrong = walk_back(nodes, lambda node: not (node.is_copied or but(node) or self.links(node)))
        return deepest_root(wrong, set()) if wrong else None

    def is_seed(self, node: Node) -> bool:
        """Whether a backward pass starts with this number on every iteration, which only scales it."""
        node = _bare(node)
        return node.is_backward and node.var.size == 1 and not self._varies(node)

    def lies_in(self, piece: Node, whole: Node, may_be_padded: bool = True) -> bool:
        """Whether a whole has every element of a piece. Padding is made of zeros."""
        self._budget.spend()
        values = self.elements(piece)
        values = values[values != 0] if may_be_padded else values
        return _found(values, self.elements(whole), max(_noise(piece), _noise(whole)))

    def make_up(self, pair: _Couple) -> bool:
        """Whether a piece, with its kin, amounts to the whole and leaves nothing of it out."""
        piece, whole, kin = pair
        links = [link for link in self.links(piece) if _bare(link.whole) is whole]
        if any(link.part is not Part.SLICE or link.factor != 1 for link in links):
            return True
        if whole.kept is None or (self.is_seed(piece) and whole.var.size == 1):
            return True
        may_be_padded = not piece.name == whole.name == "select_n"  # It is a mask's job to hide the padding.
        kin = [*kin, *self.made_by[expression(piece)]] if piece.op else kin
        inside = [node for node in dict.fromkeys(kin) if self.lies_in(node, whole, may_be_padded)]
        if piece.op is None and piece not in inside:
            return False  # A constant may be wrong on one iteration alone.
        wanted, noise = self.elements(whole), max(map(_noise, (whole, *inside)))
        if piece.name in JOINS and piece.name != whole.name:  # A cache must hold it all in the end.
            return any(_found(wanted, self.elements(cache), noise) for cache in inside)
        joined = np.sort(np.concatenate([wanted[:0], *map(self.elements, inside)]))
        if (
            joined.size == wanted.size
        ):  # Then how often each value occurs counts too, which tells masks apart.
            return not (np.abs(joined - wanted) > _FOUND * noise).any()
        return joined.size > wanted.size and _found(wanted, joined, noise)

    def best_link(self, node: Node) -> PieceLink | None:
        """The likeliest account of a value."""

        def rank(link: PieceLink) -> tuple[int, ...]:
            is_alike = link.whole.name == node.name
            return link.part is not Part.SLICE, link.factor == 1, is_alike, link.whole.position

        # An equal whole is the plainest account, but a count on one iteration may well have one by chance.
        equals = [] if self._varies(node) else self._matcher.matches(node)
        return max(
            [PieceLink(whole, Part.SLICE) for whole in equals] or self.links(node), key=rank, default=None
        )

    def _varies(self, node: Node) -> bool:
        series = self._series[self._turns[node][0]] if node in self._turns else []
        return any((each.print.bins != node.print.bins).any() for each in series)

    def _elements(self, node: Node) -> np.ndarray:
        return np.zeros(0) if node.kept is None else sorted_elements(node.kept)

    def _links(self, node: Node) -> list[PieceLink]:
        self._budget.spend()
        links = [
            PieceLink(whole, Part.SLICE) for whole in (*self._matcher.matches(node), *self._holders(node))
        ]
        if node.name in _CUTS and node.parents:
            # What is cut from a piece is a piece too. A scan also stacks its results, and terms stay terms.
            is_cut = node.var.size < node.parents[0].var.size
            links += [link for link in self.links(_bare(node.parents[0])) if is_cut or link.part is Part.TERM]
        if node in self._turns and (not links or node.var.size < _FEW):
            key, turn = self._turns[node]
            for turns in _groups(turn, len(self._series[key])):
                links += self._combined(key, turns)
        return links

    def _holders(self, node: Node) -> Iterator[Node]:
        """The wholes that a value lies in."""
        values = np.unique(self.elements(node))
        values = values[values != 0] if values.any() else values
        if not values.size:
            return
        noise = np.maximum(self._noise, _noise(node))
        spans = (self._least <= values[0] + _FOUND * noise) & (self._most >= values[-1] - _FOUND * noise)
        for i in np.flatnonzero(spans & (self._sizes >= values.size)):
            whole, among = self._wholes[i], self.elements(self._wholes[i])
            if node.name == "select_n" and whole in self._unmasked:
                continue  # Whatever a wrong mask lets through is found there.
            if values.size < _FEW and whole.name != node.name:
                continue
            # Most wholes fail on the two extremes, which spares a search for all the rest.
            if _found(values[[0, -1]], among, noise[i]) and _found(values, among, noise[i]):
                yield whole

    def _combine(self, key: object, turns: range) -> list[PieceLink]:
        """The wholes that some values of one expression give when joined or summed, or by their last."""
        nodes = [self._series[key][turn] for turn in turns]
        arrays = np.stack([node.kept for node in nodes if node.kept is not None])
        noise = math.hypot(*(_noise(node) for node in nodes))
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
        """The wholes that an array is a multiple of, in any layout."""
        values = sorted_elements(array).astype(float)
        alike = np.flatnonzero((self._sizes == values.size) & (self._norms > 0) & values.any())
        factors = [np.ones_like(self._norms)]
        if values.size < _FEW:
            factors += [factors[0] * count**power for count in self._counts for power in (1, -1)]
        else:
            factors.append(np.linalg.norm(values) / np.where(self._norms > 0, self._norms, 1))
        for factor in factors if len(alike) else ():
            room = _FOUND * np.maximum(factor * self._noise, noise)
            for i in np.intersect1d(alike, np.flatnonzero(np.abs(factor * self._most - values[-1]) <= room)):
                if np.abs(factor[i] * self.elements(self._wholes[i]) - values).max() <= room[i]:
                    alike = np.setdiff1d(alike, i)
                    yield self._wholes[i], float(factor[i])


def _found(values: np.ndarray, among: np.ndarray, noise: float) -> bool:
    """Whether each value is, within rounding, in a sorted array."""
    values = values.astype(float) if among.dtype == float else values
    room = values.dtype.type(_FOUND * noise)
    return bool((among.searchsorted(values - room) < among.searchsorted(values + room, "right")).all())


def _groups(turn: int, total: int) -> Iterator[range]:
    """Each set of an expression's turns that one loop could make, where other loops lie around and in it."""
    yield range(turn, turn + 1)
    for span in (span for span in range(2, total + 1) if total % span == 0):
        for step in (step for step in range(1, span) if span % step == 0):
            first = turn - turn % span + turn % step
            yield range(first, first + span, step)


class _Inquiry:
    """Compares a wrong piece with what the other run does. `missing` are that run's unmatched values."""

    def __init__(self, pieces: _Pieces, cuts: list[Node], missing: list[Node]) -> None:
        self.pieces, self.cuts, self.missing = pieces, cuts, set(missing)
        self.readers: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in (*pieces.run.nodes, *missing):
            for parent in node.parents if _bare(node) is node else ():
                self.readers[_bare(parent)].append(node)

    def blame(self, root: Node | None, output: Node, whole_output: Node) -> Blame:
        """`root` is the first wrong value, or None if even the output is a piece of something."""
        read = [output] if root is None else root.parents
        links = {node: link for node in read if (link := self.pieces.best_link(node))}
        if term := next((link for link in links.values() if link.part is Part.TERM), None):
            if root is None or _bare(root) is not root:
                return _untold("its output is only one of the terms that add up to the other's")
            summary = "They part at a partial sum, which should only be added to the others"
            return Blame(summary, (root, self._counterpart(root) or term.whole))
        # A backward pass is linear, so a factor does no harm in it as long as it is taken out at the end.
        scaled = [node for node, link in links.items() if link.factor != 1]
        if scaled and not (root and root.is_backward):
            origin = root if root and _scales(root) else self._origin_of_factor(scaled[0])
            if (root := self.pieces.first_wrong(origin.parents)) is None:
                link = self.pieces.best_link(origin) or links[scaled[0]]
                return self._at(origin, link.whole, "They part by a constant factor")
        root, whole = (root, self._counterpart(root)) if root else (_bare(output), _bare(whole_output))
        piece, whole = min(self._ends(root, whole), key=lambda end: end[0].position, default=(root, None))
        if whole is not None:
            return self._at(piece, whole, "They part where the pieces stop making up the whole")
        if len({cut.var.shape for cut in self.cuts}) > 1 and self._adds_unequal_means(root):
            summary = "They part where pieces of unequal sizes are cut, whose means are then weighted alike"
            return Blame(summary, (self.cuts[0], self._counterpart(root) or whole_output))
        place = root.op.source.position if root.op and root.op.source else root.name
        return _untold(f"those are right up to {place}. From there the two work too differently to compare")

    def _adds_unequal_means(self, root: Node) -> bool:
        """Whether each piece's backward pass starts from its own number, and the results are simply added."""
        seeds = [self.pieces.made_by[expression(_bare(x))] for x in root.parents if self.pieces.is_seed(x)]
        later = descendants(root, self.pieces.run.nodes)
        is_added = next((node.name == "add" for node in later if not node.is_backward), False)
        return is_added and any(len({node.print.bins[0] for node in kin}) > 1 for kin in seeds)

    def _at(self, piece: Node, whole: Node, summary: str) -> Blame:
        """In a backward pass, a gradient that only one run stops is the likelier cause."""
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
        """Where a value became a multiple of its whole."""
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
        """How many pieces a value may be the sum of."""
        return {link.turns for link in self.pieces.links(node) if link.part is Part.STATE}

    def _counterpart(self, node: Node) -> Node | None:
        """The other run's operation on the wholes of the operands: one of the same kind, if there is one."""
        wholes = [{_bare(link.whole) for link in self.pieces.links(_bare(x))} for x in node.parents]

        def likeness(other: Node) -> tuple[int, ...]:
            operands = set(map(_bare, other.parents))
            shared = [max(whole.position for whole in some & operands) for some in wholes if some & operands]
            return other.name == node.name, len(shared), max(shared, default=0), -other.position

        # A constant such as 1 is read all over a program.
        telling = (whole for some in wholes for whole in some if whole.var.literal is None)
        readers = {reader for whole in telling for reader in self.readers[whole]} & self.missing
        readers = readers or {other for other in self.missing if expression(other) == expression(node)}
        return max(readers, key=likeness, default=None)

    def _ends(self, root: Node, counterpart: Node | None) -> Iterator[tuple[Node, Node | None]]:
        """Step back through both runs along the operands that do not make up their wholes.

        Gives each piece at which that ends, with its whole, or with None if the piece may well be innocent.
        """
        pieces, seen = self.pieces, set()
        steps = [_Couple(root, counterpart, pieces.made_by[expression(root)])] if counterpart else []
        while steps:
            piece, whole, _ = pair = steps.pop()
            if piece.op is None or (piece, whole) in seen:
                continue
            seen.add((piece, whole))
            if piece.name == whole.name and len(piece.parents) == len(whole.parents):
                orders = [whole.parents, whole.parents[::-1]][: 1 + rule_of(piece.op).commutes]
                odd = [[x for x in pair.operands(order) if not pieces.make_up(x)] for order in orders]
                steps += yield from self._ends_at(piece, whole, min(odd, key=len))
            elif piece.is_exact:
                # A slice or a cache has no like in the other run, so its data is held against the same whole.
                data = list(pair.operands([whole] * len(piece.parents)))
                data = [
                    x for x in data if x.piece.var.dtype == piece.var.dtype and pieces.lies_in(x.piece, whole)
                ]
                if any(map(pieces.make_up, data)):
                    yield piece, whole
                elif any(x.piece.op for x in data):
                    steps += data
                else:
                    yield piece, whole if piece.name in _CUTS or piece.var.dtype == bool else None
            elif not pieces.lies_in(piece, whole):
                # One operation stands for another, or is extra, if the two runs are in step again after it.
                after = {node.name for node in (whole, *self.readers[whole])}
                yield piece, whole if any(node.name in after for node in self.readers[piece]) else None

    def _ends_at(
        self, piece: Node, whole: Node, odd: list[_Couple]
    ) -> Generator[tuple[Node, Node | None], None, list[_Couple]]:
        """For two like operations with `odd` operands: the end, if it is here, and what to follow further."""
        for x, y, kin in odd:
            earlier = (_Couple(x, _bare(z), kin) for z in y.parents if z.var.literal is None)
            if x.name != y.name and any(map(self.pieces.make_up, earlier)):
                yield piece, y  # The other run has one more operation before this one.
                return []
        strangers = [x for x, y, _ in odd if not self.pieces.lies_in(x, y)]
        # A constant has no line of its own, and a value that is right elsewhere was only misused here.
        if any(x.op is None or (not x.is_exact and self.pieces.links(x)) for x in strangers):
            yield piece, whole
            return []
        if not strangers and (piece.name in (*_CUTS, "select_n") or any(x.op is None for x, _, _ in odd)):
            yield piece, whole
        elif not odd and not self.pieces.lies_in(piece, whole):
            yield piece, None
        return odd


def _noise(node: Node) -> float:
    """A value that the candidate rounds to half precision must not bring that roundoff as its tolerance."""
    return node.print.peak_noise if node.kept is not None and node.kept.itemsize >= 4 else 0.0


def _is_about(factor: float, other: float) -> bool:
    return math.isclose(factor, other, rel_tol=_SAME_FACTOR)


def _scales(node: Node) -> bool:
    return node.name in ("mul", "div") and any(_bare(parent).var.size == 1 for parent in node.parents)


def _is_widened(node: Node) -> bool:
    """Whether a half-precision value is held in float32, so that a cast to it has changed nothing."""
    return node.var.dtype in HALF and node.kept is not None and node.kept.dtype == np.float32


def _bare(node: Node) -> Node:
    """The value from before any changes of layout."""
    while node.name in LAYOUT_CHANGES and node.parents and (node.is_exact or _is_widened(node)):
        node = node.parents[0]
    return node
