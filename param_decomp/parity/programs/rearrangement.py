"""Where a conversion puts each element of the arguments, found by running it on numbered elements.

So it may be any code that moves values: JAX, NumPy, PyTorch, or the surgery of a module library.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import auto
from typing import Any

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

    With each side's leaves laid end to end, `sources` gives for each converted element its place in the
    arguments, or -1 for padding. It is None for one leaf that is at most renamed. `aliases` gives the
    further paths of tied leaves their first.
    """

    original: Shapes
    converted: Shapes
    sources: np.ndarray | None
    aliases: Mapping[Path, Path]

    @functools.cached_property
    def places(self) -> np.ndarray:
        """For each element of the arguments, a converted one that holds it, or -1 if none does."""
        assert self.sources is not None
        places = np.full(sum(map(math.prod, self.original.values())), -1, self.sources.dtype)
        held = np.flatnonzero(self.sources >= 0)
        places[self.sources[held]] = held
        return places

    @property
    def is_complete(self) -> bool:
        """Whether every element of its arguments is in a converted leaf."""
        return self.sources is None or bool((self.places >= 0).all())

    def undo(self, values: Sequence[Any]) -> dict[Path, Any] | None:
        """Rearrange arrays that are laid out as the converted leaves into the layout of the arguments.

        Returns None if two copies of one element differ. That cannot be seen under a trace.
        """
        if self.sources is None:
            return dict(zip(self.original, values, strict=True))
        flat = join(values)
        if not isinstance(flat, jax.core.Tracer) and np.count_nonzero(self.sources >= 0) > self.places.size:
            bits, held = _bits(to_host(flat)), self.sources >= 0
            if not np.array_equal(bits[held], bits[self.places[self.sources[held]]]):
                return None
        places = split(self.places, self.original.values())
        undone = {path: take(flat, some) for path, some in zip(self.original, places, strict=True)}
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
        return np.concatenate([x.reshape(-1) for x in hosts])
    return jnp.concatenate([_unsharded(x).reshape(-1) for x in values])


def take(flat: Any, places: np.ndarray) -> Any:
    """Pick elements of a flat array, as one operation."""
    if isinstance(flat, np.ndarray):
        return np.asarray(flat[places])
    return lax.gather(flat, places[..., None], _ONE_ELEMENT, (1,), mode="promise_in_bounds")


def split(flat: np.ndarray, shapes: Iterable[tuple[int, ...]]) -> list[np.ndarray]:
    """Undo `join`."""
    shapes = list(shapes)
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def find_rearrangement(convert: Convert, args: tuple[Any, ...]) -> Rearrangement:
    """Run a conversion on random values, and then on each digit of the elements' numbers.

    The digits say where each converted element seems to come from, and the random values confirm it.
    """
    rng = np.random.default_rng(0)
    given, drawn = _run(convert, args, lambda _, host: _random_like(host, rng))
    # A Flax NNX variable that stands at several paths is one object, and is numbered at the first.
    tied: dict[int, list[Path]] = {}
    for path, (_, leaf) in given.items():
        tied.setdefault(id(leaf), []).append(path)
    hosts = {paths[0]: to_host(given[paths[0]].value) for paths in tied.values()}
    sizes = [math.prod(_shape(host)) for host in hosts.values()]
    starts = dict(zip(hosts, np.cumsum([0, *sizes]).tolist(), strict=False))
    index_type = np.int32 if sum(sizes) < 2**31 - 1 else np.int64

    def numbers(path: Path) -> np.ndarray:
        return np.arange(starts[path], starts[path] + math.prod(_shape(hosts[path])), dtype=index_type)

    passed = {path: tied[id(leaf)][0] for path, (_, leaf) in drawn.items() if id(leaf) in tied}
    moved = {path: to_host(leaf) for path, (_, leaf) in drawn.items() if path not in passed}
    runs = max((_digits_needed(sum(sizes), _base(host)) for host in moved.values()), default=0)

    def digits(run: int) -> dict[Path, Any]:
        # Numbers start at 1 here, so that the zeros of padding are no element's.
        _, leaves = _run(convert, args, lambda path, host: _digit_like(host, numbers(path) + 1, run))
        return {path: to_host(leaves[path].value) for path in moved}

    seen = list(map(digits, range(runs)))
    sources = {path: numbers(origin) for path, origin in passed.items()}
    obstacles, randoms = {}, _Elements(hosts, starts)
    for path, host in moved.items():
        found = randoms.sources_of(host, [run[path] for run in seen])
        if found is None or not (found >= 0).any():
            obstacles[path] = Obstacle.COMPUTED if found is None else Obstacle.MADE_ANEW
        else:
            sources[path] = found.astype(index_type)
    shapes = {path: tuple(leaf.shape) for path, (_, leaf) in drawn.items()}
    bundles: dict[Path, Bundle] = {}
    for group in randoms.connect(sources):
        bundle = _bundle({p: sources[p] for p in group}, shapes, randoms, {x[0]: x for x in tied.values()})
        bundles |= dict.fromkeys(group, bundle)
        obstacles |= dict.fromkeys(() if bundle.is_complete else group, Obstacle.DROPS_ELEMENTS)
    return Rearrangement({path: bundles[path] for path in drawn if path in bundles}, obstacles)


class _Elements:
    """The random values of the arguments' leaves, whose elements are numbered from each one's start."""

    def __init__(self, hosts: Mapping[Path, Any], starts: Mapping[Path, int]) -> None:
        self.hosts, self.starts = hosts, starts
        self._paths, self._ends = list(hosts), [starts[p] + math.prod(_shape(x)) for p, x in hosts.items()]

    def leaves_of(self, numbers: np.ndarray) -> dict[Path, np.ndarray]:
        """Return, for each leaf that has some of these elements, which they are."""
        owners = np.searchsorted(self._ends, numbers, side="right")
        known = (numbers >= 0) & (owners < len(self._paths))
        return {self._paths[i]: known & (owners == i) for i in np.flatnonzero(np.bincount(owners[known]))}

    def sources_of(self, random: Any, digits: Sequence[Any]) -> np.ndarray | None:
        """Number the elements of a converted leaf, with -1 for a constant. None if any is computed."""
        if any(_kind(x) != _kind(random) or _shape(x) != _shape(random) for x in digits):
            return None
        base, bits = _base(random), _bits(random)
        numbers = np.full(len(bits), -1)
        for run, digit in enumerate(digits[: _digits_needed(self._ends[-1] if self._ends else 0, base)]):
            values = digit.data[..., 0] if isinstance(digit, Keys) else digit
            with np.errstate(invalid="ignore"):
                numbers += values.real.astype(np.int64).reshape(-1) * base**run
        is_moved = np.zeros(len(bits), bool)
        for path, own in self.leaves_of(numbers).items():
            if _kind(self.hosts[path]) == _kind(random):
                is_moved[own] = (bits[own] == _bits(self.hosts[path])[numbers[own] - self.starts[path]]).all(
                    1
                )
        is_constant = all(np.array_equal(_bits(x)[~is_moved], bits[~is_moved]) for x in digits)
        return np.where(is_moved, numbers, -1) if is_constant else None

    def connect(self, sources: Mapping[Path, np.ndarray]) -> list[list[Path]]:
        """Group the converted leaves that hold elements of the same leaves, directly or through others."""
        groups, holders = DisjointSet(sources), dict[Path, Path]()
        for path, numbers in sources.items():
            for origin in self.leaves_of(numbers):
                groups.merge(path, holders.setdefault(origin, path))
        order = {path: index for index, path in enumerate(sources)}
        return [sorted(group, key=order.__getitem__) for group in groups.subsets()]


def _bundle(
    sources: Mapping[Path, np.ndarray], shapes: Shapes, elements: _Elements, tied: Mapping[Path, list[Path]]
) -> Bundle:
    numbers = np.concatenate(list(sources.values()))
    local, original, count = numbers.copy(), {}, 0
    for path, own in elements.leaves_of(numbers).items():
        local[own] += count - elements.starts[path]
        original[path] = _shape(elements.hosts[path])
        count += math.prod(original[path])
    converted = {path: shapes[path] for path in sources}
    aliases = {alias: path for path in original for alias in tied[path][1:]}
    is_kept = len(converted) == 1 and list(original.values()) == list(converted.values()) and not aliases
    is_kept = is_kept and np.array_equal(local, np.arange(count))
    return Bundle(original, converted, None if is_kept else local, aliases)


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


def _random_like(host: Any, rng: np.random.Generator) -> Any:
    """Draw values of both signs and many sizes, which no clipping or rounding leaves as they are."""
    if isinstance(host, Keys):
        return Keys(_random_like(host.data, rng), host.impl)
    if is_inexact(host.dtype):
        values = rng.standard_normal((2, *host.shape), np.float64 if host.itemsize > 4 else np.float32)
        return np.asarray(values[0] + 1j * values[1] if host.dtype.kind == "c" else values[0] / 3).astype(
            host.dtype
        )
    return np.asarray(rng.integers(0, _base(host), host.shape)).astype(host.dtype)


def _digit_like(host: Any, numbers: np.ndarray, run: int) -> Any:
    base = _base(host)
    digits = (numbers.astype(np.int64) // min(base**run, 2**62) % base).reshape(_shape(host))
    if isinstance(host, Keys):
        return Keys(np.broadcast_to(digits[..., None], host.data.shape).astype(host.data.dtype), host.impl)
    return np.asarray(digits.astype(host.dtype))


def _base(host: Any) -> int:
    """Return how many whole numbers, from 0 on, the dtype holds exactly."""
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
    """Return the bytes of each element, as (elements, bytes)."""
    array = np.ascontiguousarray(host.data if isinstance(host, Keys) else host)
    return array.reshape(-1).view(np.uint8).reshape(math.prod(_shape(host)), -1)


def _unsharded(value: Any) -> Any:
    """Under explicit sharding, JAX neither flattens nor gathers from an array that is split."""
    sharding = jax.typeof(value).sharding
    if not any(sharding.spec):
        return value
    return jax.sharding.reshard(value, sharding.update(spec=jax.sharding.PartitionSpec()))
