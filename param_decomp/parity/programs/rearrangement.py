"""Where a conversion puts each element of the arguments, found by running it on numbered elements.

So it may be any code that moves values: JAX, NumPy, PyTorch, or the surgery of a module library.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from enum import auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.cluster.hierarchy import DisjointSet

from ..comparison.host import Keys, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path, flatten, is_array, is_tensor, rebuild
from .copies import like

Convert = Callable[..., tuple[Any, ...]]
Shapes = Mapping[Path, tuple[int, ...]]

# An element's number is written in digits, one to a run. float32 counts exactly up to this base.
_LARGEST_BASE = 1 << 24
# Random values repeat after this many. It is prime, so that no row or layer repeats another.
_PERIOD = 4099
_BLOCK = 1 << 16
_ONE_ELEMENT = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))


class Obstacle(enum.Enum):
    """Why a converted leaf does not lead back to the arguments."""

    COMPUTED = auto()
    MADE_ANEW = auto()
    DROPS_ELEMENTS = auto()
    COPIES_DIFFER = auto()
    RESHAPED = auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Bundle:
    """Some leaves of the arguments, and the converted leaves that hold their elements and no others.

    With the converted leaves laid end to end, `places` gives one that holds each element of the arguments, or
    -1 if none does. It is None for one leaf that is at most renamed. `copies` pairs each further place that
    holds an element with that one. `aliases` gives the further paths of tied leaves their first.
    """

    original: Shapes
    converted: Shapes
    places: Mapping[Path, np.ndarray] | None
    copies: tuple[np.ndarray, np.ndarray] | None
    aliases: Mapping[Path, Path]

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether every element of its arguments is in a converted leaf."""
        return all(some.min() >= 0 for some in (self.places or {}).values())

    def undo(self, values: Sequence[Any]) -> dict[Path, Any] | None:
        """Rearrange arrays that are laid out as the converted leaves into the layout of the arguments.

        Returns None if two copies of one element differ. That cannot be seen under a trace.
        """
        if self.places is None:
            return dict(zip(self.original, values, strict=True))
        flat = join(values)
        if self.copies and not isinstance(flat, jax.core.Tracer):
            bits = _bits(to_host(flat))
            if not np.array_equal(bits[self.copies[0]], bits[self.copies[1]]):
                return None
        undone = {path: take(flat, some) for path, some in self.places.items()}
        return undone | {alias: undone[path] for alias, path in self.aliases.items()}


@dataclasses.dataclass(frozen=True)
class Rearrangement:
    """What a conversion does to each converted array: it is in a bundle, or has an obstacle, or both."""

    bundles: Mapping[Path, Bundle]
    obstacles: Mapping[Path, Obstacle]


def holds_numbers(leaf: Any) -> bool:
    """Return whether a leaf is an array or a tensor of numbers, booleans or keys."""
    if not is_array(leaf):
        return is_tensor(leaf)
    dtype = leaf.dtype
    return not isinstance(dtype, np.dtype) or is_inexact(dtype) or dtype.kind == "b" or "int" in dtype.name


def join(values: Sequence[Any]) -> Any:
    """Lay arrays end to end. That is done on the host where it can be, which compiles nothing."""
    hosts = [x if isinstance(x, jax.core.Tracer) else to_host(x) for x in values]
    if all(isinstance(x, np.ndarray) for x in hosts):
        return np.concatenate([x.reshape(-1) for x in hosts]) if hosts[1:] else hosts[0].reshape(-1)
    return jnp.concatenate([_unsharded(x).reshape(-1) for x in values])


def take(flat: Any, places: np.ndarray) -> Any:
    """Pick elements of a flat array, as one operation."""
    if isinstance(flat, np.ndarray):
        return np.asarray(flat[places])
    return lax.gather(flat, places[..., None], _ONE_ELEMENT, (1,), mode="promise_in_bounds")


def find_rearrangement(convert: Convert, args: tuple[Any, ...]) -> Rearrangement:
    """Run a conversion on random values, and then on each digit of the elements' numbers.

    The digits say where each converted element seems to come from, and the random values confirm it.
    """
    starts, end = dict[Path, int](), 1

    def draw(path: Path, host: Any) -> Any:
        nonlocal end
        starts[path], end = end, end + math.prod(_shape(host))
        return _random_like(host, starts[path])

    given, drawn = _run(convert, args, draw)
    # A Flax NNX variable that stands at several paths is one object, and is numbered at the first.
    tied: dict[int, list[Path]] = {}
    for path, (_, leaf) in given.items():
        tied.setdefault(id(leaf), []).append(path)
    elements = _Elements({path: to_host(given[path].value) for path in starts})
    passed = {path: tied[id(leaf)][0] for path, (_, leaf) in drawn.items() if id(leaf) in tied}
    moved = {path: to_host(leaf) for path, (_, leaf) in drawn.items() if path not in passed}
    runs = max((_digits_needed(elements.end, _base(host)) for host in moved.values()), default=0)

    def digits(run: int) -> dict[Path, Any]:
        _, leaves = _run(convert, args, lambda path, host: _digit_like(host, elements.numbers(path), run))
        return {path: to_host(leaves[path].value) for path in moved}

    seen = list(map(digits, range(runs)))
    sources = {path: _Sources(elements.numbers(origin), [origin]) for path, origin in passed.items()}
    obstacles = {}
    for path, host in moved.items():
        found = elements.sources_of(host, [run.pop(path) for run in seen])
        if found and found.leaves:
            sources[path] = found
        else:
            obstacles[path] = Obstacle.MADE_ANEW if found else Obstacle.COMPUTED
    shapes = {path: tuple(leaf.shape) for path, (_, leaf) in drawn.items()}
    aliases = {paths[0]: paths[1:] for paths in tied.values()}
    bundles: dict[Path, Bundle] = {}
    for group in _connect(sources):
        bundle = elements.bundle({path: sources[path] for path in group}, shapes, aliases)
        bundles |= dict.fromkeys(group, bundle)
        obstacles |= dict.fromkeys(() if bundle.is_complete else group, Obstacle.DROPS_ELEMENTS)
    return Rearrangement({path: bundles[path] for path in drawn if path in bundles}, obstacles)


class _Sources(NamedTuple):
    """The number of each element of a converted leaf, or 0 for a constant, and the leaves that have those."""

    numbers: np.ndarray
    leaves: list[Path]


class _Elements:
    """The random values of the arguments' leaves. Elements are numbered from 1, as padding is often 0."""

    def __init__(self, hosts: Mapping[Path, Any]) -> None:
        self._hosts, self._paths = hosts, list(hosts)
        self._starts = np.cumsum([1, *(math.prod(_shape(host)) for host in hosts.values())]).tolist()
        self._spans = {path: slice(*self._starts[i : i + 2]) for i, path in enumerate(hosts)}
        self.end: int = self._starts[-1]
        self._type = np.int32 if self.end < 2**31 else np.int64
        self._places = np.full(self.end, -1, self._type)

    def numbers(self, path: Path) -> np.ndarray:
        return np.arange(self._spans[path].start, self._spans[path].stop, dtype=self._type)

    def sources_of(self, random: Any, digits: Sequence[Any]) -> _Sources | None:
        """Read the numbers of a converted leaf's elements. Returns None if any is computed."""
        if any(_kind(x) != _kind(random) or _shape(x) != _shape(random) for x in digits):
            return None
        base, bits = _base(random), _bits(random)
        numbers: np.ndarray = np.zeros(len(bits), self._type)
        for run, digit in enumerate(digits[: _digits_needed(self.end, base)]):
            values = digit.data[..., 0] if isinstance(digit, Keys) else digit
            with np.errstate(invalid="ignore"):
                read: np.ndarray = values.real.astype(self._type).reshape(-1)
            numbers = numbers + (read << (base.bit_length() - 1) * run) if run else read
        if numbers.min() < 0 or numbers.max() >= self.end:
            numbers[(numbers < 0) | (numbers >= self.end)] = 0
        table, marks = _bits(_random_table(random)), list(map(_bits, digits))
        # Blocks that fit the processor's cache need no new memory, which would take most of the time.
        for block in (slice(start, start + _BLOCK) for start in range(0, len(bits), _BLOCK)):
            is_moved = (table.take(numbers[block] % _PERIOD, axis=0) == bits[block]).all(1) & (
                numbers[block] > 0
            )
            if not is_moved.all():
                is_constant = np.all([(x[block] == bits[block]).all(1) for x in marks], axis=0)
                if not (is_constant | is_moved).all():
                    return None
                numbers[block][~is_moved] = 0
        leaves = self._leaves_with(numbers)
        is_cast = any(_kind(self._hosts[path]) != _kind(random) for path in leaves)
        return None if is_cast else _Sources(numbers, leaves)

    def bundle(
        self, sources: Mapping[Path, _Sources], shapes: Shapes, tied: Mapping[Path, list[Path]]
    ) -> Bundle:
        leaves = sorted(
            {x for own in sources.values() for x in own.leaves}, key=lambda x: self._spans[x].start
        )
        original = {path: _shape(self._hosts[path]) for path in leaves}
        converted = {path: shapes[path] for path in sources}
        aliases = {alias: path for path in original for alias in tied[path]}
        numbers = join([own.numbers for own in sources.values()])
        is_alike = len(converted) == 1 and list(original.values()) == list(converted.values()) and not aliases
        if is_alike and np.array_equal(numbers, self.numbers(leaves[0])):
            return Bundle(original, converted, None, None, aliases)
        self._places[numbers] = np.arange(numbers.size, dtype=self._type)
        places = {path: self._places[self._spans[path]].reshape(original[path]) for path in original}
        copies = None
        if np.count_nonzero(numbers) > sum(map(math.prod, original.values())):
            copies = (held := np.flatnonzero(numbers)), self._places[numbers[held]]
        return Bundle(original, converted, places, copies, aliases)

    def _leaves_with(self, numbers: np.ndarray) -> list[Path]:
        # Neighbours that count up by one lie in one leaf, or run on through whole ones.
        ends = np.flatnonzero(np.diff(numbers) != 1)
        firsts, lasts = numbers[np.append(0, ends + 1)], numbers[np.append(ends, -1)]
        first, past = (np.searchsorted(self._starts, x, side="right") for x in (np.maximum(firsts, 1), lasts))
        count = len(self._starts)
        depth = np.cumsum(np.bincount(first - 1, minlength=count) - np.bincount(past, minlength=count))
        return [self._paths[i] for i in np.flatnonzero(depth)]


def _connect(sources: Mapping[Path, _Sources]) -> list[list[Path]]:
    """Group the converted leaves that hold elements of the same leaves, directly or through others."""
    groups, holders = DisjointSet(sources), dict[Path, Path]()
    for path, own in sources.items():
        for origin in own.leaves:
            groups.merge(path, holders.setdefault(origin, path))
    order = {path: index for index, path in enumerate(sources)}
    return [sorted(group, key=order.__getitem__) for group in groups.subsets()]


def _run(convert: Convert, args: tuple[Any, ...], fill: Callable[[Path, Any], Any]) -> tuple[Leaves, Leaves]:
    """Return the arrays that go into a conversion, each made by `fill`, and those that come out."""

    def replace(path: Path, leaf: Any) -> Any:
        if not _has_elements(leaf):
            return leaf
        host = fill(("args", *path), to_host(leaf))
        if isinstance(host, Keys):
            return jax.random.wrap_key_data(jnp.asarray(host.data), impl=host.impl)
        # A NumPy scalar has no identity to be known by.
        return host if isinstance(leaf, np.generic) else like(leaf, host)

    def arrays(tree: Any) -> Leaves:
        return {p: leaf for p, leaf in flatten(tree, ("args",)).items() if _has_elements(leaf.value)}

    filled = rebuild(args, replace)
    given = arrays(filled)  # The conversion may change the containers.
    return given, arrays(convert(*filled))


def _has_elements(leaf: Any) -> bool:
    return holds_numbers(leaf) and 0 not in leaf.shape


def _random_like(host: Any, start: int) -> Any:
    """Give each element the random value that belongs to its number."""
    table = _random_table(host)
    values = table.data if isinstance(table, Keys) else table
    values = np.resize(np.roll(values, -start, 0), (*_shape(host), *values.shape[1:]))
    return Keys(values, host.impl) if isinstance(host, Keys) else values


def _random_table(host: Any) -> Any:
    if isinstance(host, Keys):
        words = np.random.default_rng(0).integers(0, _base(host), (_PERIOD, host.data.shape[-1]))
        return Keys(words.astype(host.data.dtype), host.impl)
    return _random_values(host.dtype)


@functools.cache
def _random_values(dtype: np.dtype) -> np.ndarray:
    """Draw values of both signs and many sizes, which no clipping or rounding leaves as they are."""
    rng = np.random.default_rng(0)
    if not is_inexact(dtype):
        return rng.integers(0, _base(np.zeros(0, dtype)), _PERIOD).astype(dtype)
    real, imaginary = rng.standard_normal((2, _PERIOD)) / 3
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _digit_like(host: Any, numbers: np.ndarray, run: int) -> Any:
    base = _base(host)
    numbers >>= min((base.bit_length() - 1) * run, 8 * numbers.itemsize - 1)
    numbers &= base - 1
    digits = numbers.reshape(_shape(host))
    if isinstance(host, Keys):
        return Keys(np.broadcast_to(digits[..., None], host.data.shape).astype(host.data.dtype), host.impl)
    return np.asarray(digits.astype(host.dtype))


def _base(host: Any) -> int:
    """Return how many whole numbers, from 0 on, the dtype holds exactly. It is a power of two."""
    dtype = (host.data if isinstance(host, Keys) else host).dtype.newbyteorder("=")
    if dtype.kind == "b":
        return 2
    count = 2 ** (jnp.finfo(dtype).nmant + 1) if is_inexact(dtype) else jnp.iinfo(dtype).max + 1
    return min(int(count), _LARGEST_BASE)


def _digits_needed(largest: int, base: int) -> int:
    return next(count for count in range(1, 65) if base**count > largest)


def _shape(host: Any) -> tuple[int, ...]:
    return tuple(host.data.shape[:-1] if isinstance(host, Keys) else host.shape)


def _kind(host: Any) -> object:
    return host.impl if isinstance(host, Keys) else host.dtype


def _bits(host: Any) -> np.ndarray:
    """Return the bits of each element, as (elements, words)."""
    array = np.ascontiguousarray(host.data if isinstance(host, Keys) else host)
    return array.reshape(-1).view(f"u{math.gcd(array.itemsize, 8)}").reshape(math.prod(_shape(host)), -1)


def _unsharded(value: Any) -> Any:
    """Under explicit sharding, JAX neither flattens nor gathers from an array that is split."""
    sharding = jax.typeof(value).sharding
    if not any(sharding.spec):
        return value
    return jax.sharding.reshard(value, sharding.update(spec=jax.sharding.PartitionSpec()))
