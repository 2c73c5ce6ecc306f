"""A reference's `Trail` as the few kilobytes that a pin keeps, to locate by when the reference cannot run.

The `_Kept` classes are the schema, in MessagePack. A trail that is over its cap keeps its beginning whole,
since a wrong line is mostly wrong in every layer. Of the rest it keeps landmarks.
"""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from pathlib import Path as File
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import Struct

from ..comparison.marks import Catalogue, Marks
from ..comparison.trees import Path
from ..engine.stepwise import Trip
from ..noise.levels import Levels
from ..programs.program import Block, Op, Origin, Var
from ..programs.source import Source
from .fingerprints import Fingerprint
from .trail import Iteration, Node, Trail
from .uses import WeightUse

# A value whose parents were dropped keeps this many of their ancestors, the latest.
_MOST_PARENTS = 8
# A message shows an operation's line and its caller's.
_LINES = 2

T = TypeVar("T", bound=Hashable)


class _KeptOp(Struct, frozen=True, array_like=True):
    name: str
    params: tuple[tuple[str, int | str], ...]
    results: int
    is_control: bool
    lines: tuple[int, ...]
    scope: str
    origin: tuple[int, int, bool] | None  # The module and PyTorch's operation, as numbers of words.


class _KeptValues(Struct, frozen=True, array_like=True):
    """A fingerprint but for its order, so that the layouts of one array share it."""

    family: tuple[int, ...]
    dtype: str  # Of `bins`, and of the orders that go with it.
    bins: bytes
    sigma: bytes
    sigma_base: int
    sizes: bytes  # The norm, the peak noise and the mean noise.


class _KeptNode(Struct, array_like=True):
    op: int | None
    kind: int
    values: int
    order: bytes
    parents: list[int]  # How many nodes back each one is.
    trips: list[int]
    iteration: tuple[int | None, int, int] | None
    is_copied: bool
    depth: int
    uses: tuple[WeightUse, ...]


class _KeptTrail(Struct):
    lines: list[tuple[str, int, str, int]]
    words: list[str]
    ops: list[_KeptOp]
    kinds: list[tuple[str, tuple[int, ...]]]
    values: list[_KeptValues]
    nodes: list[_KeptNode]
    outputs: list[tuple[Path, int]]
    stops: list[int]
    marks: dict[str, Marks]
    is_coarse: bool
    whole: int


class _Numbering(Generic[T]):
    """Numbers for things, in the order in which they are first met."""

    def __init__(self) -> None:
        self.numbers: dict[T, int] = {}

    def __call__(self, thing: T) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))


def packed(trail: Trail, root: File, cap: int) -> bytes:
    """At most `cap` bytes; none if not even the outputs fit. Files are named from the project's `root`."""
    readers = collections.Counter(parent for node in trail.nodes for parent in set(node.parents))
    landmarks = [x for x in trail.nodes if not x.is_copied and (x.uses or readers[x] > 1)]
    whole, stride = len(trail.nodes), 1
    while True:
        chosen = {*trail.nodes[:whole], *landmarks[::stride], *trail.outputs.values()}
        content = msgspec.msgpack.encode(_kept(trail, [x for x in trail.nodes if x in chosen], whole, root))
        if len(content) <= cap:
            return content
        if whole == 0:
            return b""
        # The beginning gives way until it has no more nodes than the landmarks, and then both do.
        if 2 * whole <= len(chosen):
            stride *= 2
        whole = int(whole * min(0.9, cap / len(content)))


def _kept(trail: Trail, nodes: list[Node], whole: int, root: File) -> _KeptTrail:
    lines, words = _Numbering[tuple[str, int, str, int]](), _Numbering[str]()
    ops, kinds, values = _Numbering[_KeptOp](), _Numbering[tuple[str, Any]](), _Numbering[_KeptValues]()
    numbers = {node: number for number, node in enumerate(nodes)}

    def line(source: Source) -> int:
        return lines((_portable(File(source.file), root), source.line, source.text, source.offset))

    def operation(op: Op) -> int:
        params = tuple((key, x) for key, x in op.params.items() if type(x) in (int, str))
        origin = (words(own.module), words(own.operation), own.is_backward) if (own := op.origin) else None
        stack = tuple(map(line, op.stack[:_LINES]))
        return ops(_KeptOp(op.name, params, len(op.outputs), bool(op.bodies), stack, op.scope, origin))

    stand_ins: dict[Node, list[int]] = {}
    kept = []
    for node in trail.nodes:
        parents = [number for parent in node.parents for number in stand_ins[parent]]
        if any(parent not in numbers for parent in node.parents):
            parents = sorted(set(parents))[-_MOST_PARENTS:]
        stand_ins[node] = [numbers[node]] if node in numbers else parents
        if node in numbers:
            own, trip = _kept_values(node.print), trail.iterations.get(node)
            kept.append(
                _KeptNode(
                    operation(node.op) if node.op else None,
                    kinds((str(node.var.dtype), node.var.shape)),
                    values(own),
                    node.print.order.astype(own.dtype).tobytes(),
                    [numbers[node] - number for number in parents],
                    [each.number for each in node.trips],
                    trip and (line(trip.loop) if trip.loop else None, trip.number, trip.total),
                    node.is_copied,
                    node.depth,
                    node.uses,
                )
            )
    named = {use.name for node in nodes for use in node.uses}
    return _KeptTrail(
        lines=list(lines.numbers),
        words=list(words.numbers),
        ops=list(ops.numbers),
        kinds=list(kinds.numbers),
        values=list(values.numbers),
        nodes=kept,
        outputs=[(path, numbers[node]) for path, node in trail.outputs.items()],
        stops=[numbers[node] for node in trail.stops if node in numbers],
        marks={name: marks for name, marks in trail.catalogue.marks.items() if name in named},
        is_coarse=trail.is_coarse,
        whole=whole,
    )


def _kept_values(mark: Fingerprint) -> _KeptValues:
    with np.errstate(over="ignore"):
        is_short = (np.abs(mark.bins.astype(np.float32) - mark.bins) <= mark.sigma).all()
    dtype = "<f4" if is_short and mark.sigma.any() else "<f8"
    sigma = Levels.of(np.maximum(mark.sigma, mark.sigma.max() * 2.0**-60))  # That range fits in a byte.
    sizes = np.array([mark.norm, mark.peak_noise, mark.mean_noise], "<f8").tobytes()
    codes = sigma.codes.clip(max=255).astype(np.uint8).tobytes()
    return _KeptValues(mark.family, dtype, mark.bins.astype(dtype).tobytes(), codes, sigma.base, sizes)


def _portable(file: File, root: File) -> str:
    """A pin is shared, so it holds no path of the machine that wrote it."""
    for marker in ("site-packages", "dist-packages"):
        if marker in file.parts:
            return "/".join(file.parts[file.parts.index(marker) + 1 :])
    return file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name


def unpacked(content: bytes) -> Trail:
    """The trail again, with operations that can be named but not run."""
    kept = msgspec.msgpack.decode(content, type=_KeptTrail)
    lines = [Source(*line) for line in kept.lines]
    nodes: list[Node] = []
    iterations = {}
    for each in kept.nodes:
        dtype, shape = kept.kinds[each.kind]
        var = Var(jnp.dtype(np.uint32 if dtype.startswith("key") else dtype), shape, None)
        parents = [nodes[-back] for back in each.parents]
        op = None if each.op is None else _op(kept.ops[each.op], parents, var, lines, kept.words)
        trips = tuple(Trip(op, number) for number in each.trips if op)
        mark = _fingerprint(kept.values[each.values], each.order)
        nodes.append(
            Node(op, var, parents, trips, mark, each.is_copied, len(nodes), each.depth, None, each.uses)
        )
        if each.iteration:
            loop, number, total = each.iteration
            iterations[nodes[-1]] = Iteration(None if loop is None else lines[loop], number, total)
    outputs = {path: nodes[number] for path, number in kept.outputs}
    stops = [nodes[number] for number in kept.stops]
    trail = Trail(nodes, outputs, {}, kept.is_coarse, iterations, stops, Catalogue(kept.marks))
    return dataclasses.replace(trail, whole=kept.whole)


def _op(kept: _KeptOp, parents: list[Node], var: Var, lines: Sequence[Source], words: Sequence[str]) -> Op:
    stack = [lines[number] for number in kept.lines]
    origin = kept.origin and Origin(
        tuple(stack), words[kept.origin[0]], words[kept.origin[1]], kept.origin[2]
    )
    inputs, bodies = [parent.var for parent in parents], (Block([], [], []),) * kept.is_control
    nothing: Any = None
    return Op(
        kept.name,
        dict(kept.params),
        inputs,
        [var] * kept.results,
        nothing,
        lambda: stack,
        kept.scope,
        bodies,
        origin=origin,
    )


def _fingerprint(kept: _KeptValues, order: bytes) -> Fingerprint:
    bins, sums = (np.frombuffer(part, kept.dtype).astype(float) for part in (kept.bins, order))
    sigma = Levels(np.frombuffer(kept.sigma, np.uint8), kept.sigma_base).flat()
    return Fingerprint(kept.family, bins, sums, sigma, *np.frombuffer(kept.sizes, "<f8").tolist())
