"""Storing a reference's `Trail` in a few kilobytes of a pin, to locate faults when the reference cannot run.

The `_Stored` classes are the schema, in MessagePack. A trail that is over its cap keeps all of its beginning,
since a wrong line is mostly wrong in every layer. Of the rest it keeps key nodes: those that read a weight or
are read more than once.
"""

import collections
from collections.abc import Hashable, Sequence
from pathlib import Path as File
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec import Struct

from ..comparison.trees import Path
from ..comparison.weight_hashes import Catalogue, WeightHashes
from ..engine.stepwise import Trip
from ..noise.levels import Levels
from ..programs.program import Block, Op, Origin, Var
from ..programs.source import Source
from .fingerprints import Fingerprint
from .iterations import Iteration
from .nodes import Node
from .trail import Trail
from .uses import WeightUse

# A value whose parents were dropped keeps this many of their ancestors, the latest.
_MOST_PARENTS = 8
# A message shows an operation's line and its caller's.
_LINES = 2

T = TypeVar("T", bound=Hashable)


class _StoredOp(Struct, frozen=True, array_like=True):
    name: str
    params: tuple[tuple[str, int | str], ...]
    results: int
    is_control: bool
    lines: tuple[int, ...]
    scope: str
    origin: tuple[int, int, bool] | None  # The module and PyTorch's operation, as numbers of words.


class _StoredFingerprint(Struct, frozen=True, array_like=True):
    """A fingerprint without its `order`, so that the layouts of one array share it."""

    family: tuple[int, ...]
    dtype: str  # Of `bins`, and of the orders that go with it.
    bins: bytes
    sigma: bytes
    sigma_base: int
    sizes: bytes  # The norm, the peak noise and the mean noise.


class _StoredNode(Struct, array_like=True):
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


class _StoredTrail(Struct):
    """A whole trail. The keys of its fields are part of the pin format."""

    lines: list[tuple[str, int, str, int]]
    words: list[str]
    ops: list[_StoredOp]
    kinds: list[tuple[str, tuple[int, ...]]]
    values: list[_StoredFingerprint]
    nodes: list[_StoredNode]
    outputs: list[tuple[Path, int]]
    stops: list[int]
    hashes: dict[str, WeightHashes] = msgspec.field(name="marks")
    is_coarse: bool
    complete_until: int = msgspec.field(name="whole")
    cotangent_for_one: float = 1.0  # A trail without this field was recorded with 1.


class _Numbering(Generic[T]):
    """Numbers for things, in the order in which they are first met."""

    def __init__(self) -> None:
        self.numbers: dict[T, int] = {}

    def __call__(self, thing: T) -> int:
        return self.numbers.setdefault(thing, len(self.numbers))


def pack_trail(trail: Trail, root: File, cap: int) -> bytes:
    """Encode a trail in at most `cap` bytes, or in none if not even its outputs fit.

    Files are named relative to the project's `root`.
    """
    readers = collections.Counter(parent for node in trail.nodes for parent in set(node.parents))
    key_nodes = [x for x in trail.nodes if not x.is_copied and (x.uses or readers[x] > 1)]
    complete_until, stride = len(trail.nodes), 1
    while True:
        chosen = {*trail.nodes[:complete_until], *key_nodes[::stride], *trail.outputs.values()}
        content = msgspec.msgpack.encode(
            _encode_trail(trail, [x for x in trail.nodes if x in chosen], complete_until, root)
        )
        if len(content) <= cap:
            return content
        if complete_until == 0:
            return b""
        # Shorten the beginning until it has no more nodes than there are key nodes, and then thin both.
        if 2 * complete_until <= len(chosen):
            stride *= 2
        complete_until = int(complete_until * min(0.9, cap / len(content)))


def _encode_trail(trail: Trail, nodes: list[Node], complete_until: int, root: File) -> _StoredTrail:
    lines, words = _Numbering[tuple[str, int, str, int]](), _Numbering[str]()
    ops, kinds = _Numbering[_StoredOp](), _Numbering[tuple[str, Any]]()
    values = _Numbering[_StoredFingerprint]()
    numbers = {node: number for number, node in enumerate(nodes)}

    def line_number(source: Source) -> int:
        return lines((_portable_path(File(source.file), root), source.line, source.text, source.offset))

    def op_number(op: Op) -> int:
        params = tuple((key, x) for key, x in op.params.items() if type(x) in (int, str))
        origin = (words(own.module), words(own.operation), own.is_backward) if (own := op.origin) else None
        stack = tuple(map(line_number, op.stack[:_LINES]))
        return ops(_StoredOp(op.name, params, len(op.outputs), bool(op.bodies), stack, op.scope, origin))

    stand_ins: dict[Node, list[int]] = {}
    stored = []
    for node in trail.nodes:
        parents = [number for parent in node.parents for number in stand_ins[parent]]
        if any(parent not in numbers for parent in node.parents):
            parents = sorted(set(parents))[-_MOST_PARENTS:]
        stand_ins[node] = [numbers[node]] if node in numbers else parents
        if node in numbers:
            own, trip = _encode_fingerprint(node.fingerprint), trail.iterations.get(node)
            stored.append(
                _StoredNode(
                    op_number(node.op) if node.op else None,
                    kinds((str(node.var.dtype), node.var.shape)),
                    values(own),
                    node.fingerprint.order.astype(own.dtype).tobytes(),
                    [numbers[node] - number for number in parents],
                    [each.number for each in node.trips],
                    trip and (line_number(trip.loop) if trip.loop else None, trip.number, trip.total),
                    node.is_copied,
                    node.depth,
                    node.uses,
                )
            )
    named = {use.name for node in nodes for use in node.uses}
    return _StoredTrail(
        lines=list(lines.numbers),
        words=list(words.numbers),
        ops=list(ops.numbers),
        kinds=list(kinds.numbers),
        values=list(values.numbers),
        nodes=stored,
        outputs=[(path, numbers[node]) for path, node in trail.outputs.items()],
        stops=[numbers[node] for node in trail.stops if node in numbers],
        hashes={name: hashes for name, hashes in trail.catalogue.hashes.items() if name in named},
        is_coarse=trail.is_coarse,
        complete_until=complete_until,
        cotangent_for_one=trail.cotangent_for_one,
    )


def _encode_fingerprint(fingerprint: Fingerprint) -> _StoredFingerprint:
    with np.errstate(over="ignore"):
        is_short = (np.abs(fingerprint.bins.astype(np.float32) - fingerprint.bins) <= fingerprint.sigma).all()
    dtype = "<f4" if is_short and fingerprint.sigma.any() else "<f8"
    # A range of 60 bits fits in a byte.
    sigma = Levels.of(np.maximum(fingerprint.sigma, fingerprint.sigma.max() * 2.0**-60))
    sizes = np.array([fingerprint.norm, fingerprint.peak_noise, fingerprint.mean_noise], "<f8").tobytes()
    codes = sigma.codes.clip(max=255).astype(np.uint8).tobytes()
    return _StoredFingerprint(
        fingerprint.family, dtype, fingerprint.bins.astype(dtype).tobytes(), codes, sigma.base, sizes
    )


def _portable_path(file: File, root: File) -> str:
    """Shorten a path so that a pin, which is shared, holds nothing of the machine that wrote it."""
    for marker in ("site-packages", "dist-packages"):
        if marker in file.parts:
            return "/".join(file.parts[file.parts.index(marker) + 1 :])
    return file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name


def unpack_trail(content: bytes) -> Trail:
    """Decode a trail. Its operations can be named, but not run."""
    stored = msgspec.msgpack.decode(content, type=_StoredTrail)
    lines = [Source(*line) for line in stored.lines]
    nodes: list[Node] = []
    iterations = {}
    for each in stored.nodes:
        dtype, shape = stored.kinds[each.kind]
        var = Var(jnp.dtype(np.uint32 if dtype.startswith("key") else dtype), shape, None)
        parents = [nodes[-back] for back in each.parents]
        op = None if each.op is None else _decode_op(stored.ops[each.op], parents, var, lines, stored.words)
        trips = tuple(Trip(op, number) for number in each.trips if op)
        fingerprint = _decode_fingerprint(stored.values[each.values], each.order)
        nodes.append(
            Node(op, var, parents, trips, fingerprint, each.is_copied, len(nodes), each.depth, each.uses)
        )
        if each.iteration:
            loop, number, total = each.iteration
            iterations[nodes[-1]] = Iteration(None if loop is None else lines[loop], number, total)
    outputs = {path: nodes[number] for path, number in stored.outputs}
    stops = [nodes[number] for number in stored.stops]
    return Trail(
        nodes,
        outputs,
        {},
        stored.is_coarse,
        stops,
        Catalogue(stored.hashes),
        stored_iterations=iterations,
        complete_until=stored.complete_until,
        cotangent_for_one=stored.cotangent_for_one,
    )


def _decode_op(
    stored: _StoredOp, parents: list[Node], var: Var, lines: Sequence[Source], words: Sequence[str]
) -> Op:
    stack = [lines[number] for number in stored.lines]
    origin = stored.origin and Origin(
        tuple(stack), words[stored.origin[0]], words[stored.origin[1]], stored.origin[2]
    )
    inputs = [parent.var for parent in parents]
    bodies = (Block([], [], []),) if stored.is_control else ()
    nothing: Any = None
    return Op(
        stored.name,
        dict(stored.params),
        inputs,
        [var] * stored.results,
        nothing,
        lambda: stack,
        stored.scope,
        bodies,
        origin=origin,
    )


def _decode_fingerprint(stored: _StoredFingerprint, order: bytes) -> Fingerprint:
    bins, sums = (np.frombuffer(part, stored.dtype).astype(float) for part in (stored.bins, order))
    sigma = Levels(np.frombuffer(stored.sigma, np.uint8), stored.sigma_base).flat()
    return Fingerprint(stored.family, bins, sums, sigma, *np.frombuffer(stored.sizes, "<f8").tolist())
