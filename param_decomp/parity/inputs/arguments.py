"""The leaves of a check's arguments that a search may change, with their names and what each holds."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..comparison.host import Unreadable, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Leaves, Path, flatten, is_array, is_tensor, rebuild
from ..programs.copies import like
from ..settings import suggestion
from .structure import Structure, structure_of

# Ones may be a gain or a mask, zeros a bias or flags, and a Python int a step or a size. Where nothing else
# tells, the name does.
_MASK_NAME = re.compile(r"mask|valid|padding", re.IGNORECASE)
_FLAGS_NAME = re.compile(r"done|reset|termina|truncat|padding", re.IGNORECASE)
_WEIGHTS_NAME = re.compile(r"weight", re.IGNORECASE)
_STEP_NAME = re.compile(r"(\b|_)(step|iteration|epoch)\W*$", re.IGNORECASE)
_OFFSET_NAME = re.compile(r"(\b|_)(offset|position|pos|start|index|count|t)\W*$", re.IGNORECASE)
# A larger array is not fetched from an accelerator only to see whether it is constant.
_MOST_FETCHED = 1 << 20


class Role(enum.Enum):
    FLOATS = enum.auto()
    MASK = enum.auto()
    INTEGERS = enum.auto()
    COUNTER = enum.auto()  # A single integer.
    NUMBER = enum.auto()  # A single float.


@dataclasses.dataclass(frozen=True, eq=False)
class Argument:
    """One leaf. Its `path` starts with the argument's position, and `values` are on the host."""

    path: Path
    name: str
    given: Any
    values: np.ndarray
    role: Role

    @functools.cached_property
    def structure(self) -> Structure:
        structure = structure_of(self.values)
        starts_at_zero = self.role is Role.COUNTER and _is_counter(self.name)
        return structure.without("positive") if starts_at_zero or self.role is Role.MASK else structure

    @functools.cached_property
    def is_constant(self) -> bool:
        return bool((self.values == self.values.flat[0]).all())

    @functools.cached_property
    def identity(self) -> bytes:
        """Equal for leaves that may be tied weights, or copies of one counter. Constant arrays are not."""
        is_own = self.role is not Role.COUNTER and self.is_constant
        return repr(self.path).encode() if is_own else self.values.flat[:256].tobytes()


Arguments = Mapping[Path, Argument]


def named_leaves(args: Sequence[Any], *functions: Callable[..., Any]) -> Leaves:
    """Name each leaf after its parameter, in the first of the functions that has a name for it."""
    parameters: dict[int, str] = {}
    for function in functions:
        with contextlib.suppress(TypeError, ValueError):  # A function need not have a signature.
            for position, x in enumerate(inspect.signature(function).parameters.values()):
                if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD):
                    parameters.setdefault(position, x.name)
    leaves: Leaves = {}
    for position, arg in enumerate(args):
        leaves |= flatten(arg, (position,), parameters.get(position, f"args[{position}]"))
    return leaves


def constant_arrays(leaves: Leaves) -> dict[str, list[str]]:
    """Name the arrays that are all "zeros", "ones", "true" or "false". Most are told by their first entry."""
    found: dict[str, list[str]] = {}
    for name, leaf in leaves.values():
        is_remote = (
            isinstance(leaf, jax.Array) and leaf.size > _MOST_FETCHED and jax.default_backend() != "cpu"
        )
        if is_remote or not (is_array(leaf) or is_tensor(leaf)) or (values := _numbers(leaf)) is None:
            continue
        if (first := values.flat[0]) in (0, 1) and (values == first).all():
            words = ("false", "true") if values.dtype == bool else ("zeros", "ones")
            found.setdefault(words[bool(first)], []).append(name)
    return found


def kept_paths(leaves: Leaves, keep: str | int | Collection[str | int]) -> set[Path]:
    """Find the leaves that `keep=` names: by position, by parameter, or by the start of a leaf's name."""
    __tracebackhide__ = True
    kept: set[Path] = set()
    for entry in [keep] if isinstance(keep, str) or not isinstance(keep, list | tuple | set) else keep:
        if type(entry) is int:
            found = {path for path in leaves if path[0] == entry}
        elif isinstance(entry, str):
            start = re.compile(re.escape(entry.replace('"', "'")) + r"($|[.\[])")
            found = {path for path, leaf in leaves.items() if start.match(leaf.name)}
        else:
            raise TypeError(f"keep takes the names or positions of arguments, not a {type(entry).__name__}.")
        if not found:
            known = list(dict.fromkeys(re.sub(r"(?<!^args)[.\[].*", "", x.name) for x in leaves.values()))
            raise ValueError(f"keep names {entry!r}, which is no argument. {suggestion(str(entry), known)}")
        kept |= found
    return kept


def variable_arguments(leaves: Leaves, kept: Collection[Path], tested: Collection[Path]) -> Arguments:
    """Gather the leaves that hold real numbers. `tested` are those that a program uses as it would a mask."""
    arguments = {}
    for path, leaf in leaves.items():
        if path not in kept and _is_variable(leaf) and (values := _numbers(leaf.value)) is not None:
            role = _role(values, leaf.name, path in tested)
            arguments[path] = Argument(path, leaf.name, leaf.value, values, role)
    return arguments


def with_values(args: Sequence[Any], values: Mapping[Path, np.ndarray]) -> tuple[Any, ...]:
    """Put new values in the place of some leaves, each as the kind of object that was there."""

    def replace(path: Path, leaf: Any) -> Any:
        if path not in values:
            return leaf
        return like(leaf, values[path]) if is_array(leaf) or is_tensor(leaf) else values[path].item()

    return tuple(rebuild(tuple(args), replace))


def is_step(name: str) -> bool:
    """Whether a name says that an integer counts the steps of a run."""
    return bool(_STEP_NAME.search(name))


def _is_counter(name: str) -> bool:
    return is_step(name) or bool(_OFFSET_NAME.search(name))


def _is_variable(leaf: Leaf) -> bool:
    if type(leaf.value) is int:
        return _is_counter(leaf.name)
    return type(leaf.value) is float or is_array(leaf.value) or is_tensor(leaf.value)


def _numbers(leaf: Any) -> np.ndarray | None:
    """Return a leaf as an array on the host, unless it is empty or holds anything but real numbers."""
    # A sparse tensor may be far too large to make dense.
    if is_tensor(leaf) and "strided" not in str(leaf.layout):
        return None
    try:
        values = np.asarray(leaf) if type(leaf) in (int, float) else to_host(leaf)
    except Unreadable:
        return None
    if not isinstance(values, np.ndarray) or not values.size or values.dtype.kind == "c":
        return None
    return values if values.dtype.kind in "biu" or is_inexact(values.dtype) else None


def _role(values: np.ndarray, name: str, is_tested: bool) -> Role:
    is_float = is_inexact(values.dtype)
    if values.dtype == bool:
        return Role.MASK
    if not values.ndim:
        return Role.NUMBER if is_float else Role.COUNTER
    ones, zeros = values == 1, values == 0
    may_be_mask = _MASK_NAME.search(name) or (is_tested and not _WEIGHTS_NAME.search(name))
    if (ones | zeros).all() and ones.any() and (zeros.any() or may_be_mask or not is_float):
        return Role.MASK
    if zeros.all() and _FLAGS_NAME.search(name):
        return Role.MASK
    return Role.FLOATS if is_float else Role.INTEGERS
