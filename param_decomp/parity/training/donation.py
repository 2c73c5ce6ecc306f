"""`assert_donates`: a step really writes its results into the buffers that it was given."""

import collections
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ..errors import DonationError
from ..programs.copies import fresh_named
from ..programs.donations import unmarked_reasons
from .buffers import ArraySlot, addresses, is_deleted, is_on_device, listed, sharing, slots
from .user_code import require_function


def assert_donates(step: Callable[..., Any], *args: Any, donated: int | Iterable[int] = (0,)) -> None:
    """Check that `step(*args)` reuses every buffer of the arguments at the positions `donated`.

    Raises `DonationError`, naming each leaf and the reason. `step` runs on copies, so `args` stay alive.
    """
    __tracebackhide__ = True
    require_function(step, "assert_donates")
    positions = _positions(donated, len(args))
    copies = fresh_named(args, "args")
    _refuse_shared(slots(args, "args"), positions)
    given = [slot for slot in slots(copies, "args") if slot.path[0] in positions and slot.array.size]
    if empty := sorted(positions - {slot.path[0] for slot in given}):
        raise DonationError(f"args[{empty[0]}] holds no array to donate. Say which do, with donated=(...).")
    memory = {slot.path: addresses(slot.array) for slot in given}
    types = {slot.path: _type(slot.array) for slot in given}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # Our error says more.
        result = step(*copies)
    # A Flax NNX step leaves its results in its arguments.
    identities = {id(slot.array) for slot in given}
    updated = [slot for slot in slots(copies, "args") if id(slot.array) not in identities]
    results = slots(result, "output")
    if deleted := [slot.name for slot in results if is_deleted(slot.array)]:
        raise DonationError(
            f"The step returns arrays that it has donated, and so deleted:{listed(deleted)}"
            "Return the new value, or a jnp.copy of the old."
        )
    results += updated
    occupied = frozenset[int]().union(*(addresses(slot.array) for slot in results))
    # A leaf that is returned unchanged keeps its memory. That counts only if its argument is donated at all.
    donating = {slot.path[0] for slot in given if is_deleted(slot.array)}
    wasted = [
        s
        for s in given
        if not (memory[s.path] and memory[s.path] <= occupied and s.path[0] in donating)
        # JAX may give a scalar to a result that we never see: Equinox's hidden int32 takes Adam's count.
        and not (s.array.ndim == 0 and is_deleted(s.array))
    ]
    if wasted:
        reused = frozenset[int]().union(*memory.values())
        spare = [slot for slot in results if is_on_device(slot.array) and not addresses(slot.array) & reused]
        unmarked = unmarked_reasons(step, args)
        reasons = [
            (slot, unmarked.get(slot.path) or _reason(slot, types[slot.path], spare)) for slot in wasted
        ]
        raise DonationError(_explain(reasons, len(given)))


def _positions(donated: int | Iterable[int], count: int) -> set[str | int]:
    __tracebackhide__ = True
    numbers = list(donated) if isinstance(donated, Iterable) else [donated]
    if not numbers or not all(isinstance(n, int) and -count <= n < count for n in numbers):
        raise ValueError(
            f"donated={donated!r} must give positions among the step's {count} argument(s), such as (0,)."
        )
    return {number % count for number in numbers}


def _refuse_shared(arguments: list[ArraySlot], positions: set[str | int]) -> None:
    __tracebackhide__ = True
    lines = []
    for group in sharing(arguments):
        gone = " and ".join(slot.name for slot in group if slot.path[0] in positions)
        kept = " and ".join(slot.name for slot in group if slot.path[0] not in positions)
        if gone:
            lines.append(f"donated as {gone}, but kept as {kept}" if kept else f"donated twice, as {gone}")
    if lines:
        raise DonationError(
            f"One buffer stands at several leaves:{listed(lines)}"
            "A donated buffer can have one owner only. Give each leaf its own, with jnp.copy."
        )


def _type(array: Any) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def _reason(slot: ArraySlot, kind: str, spare: list[ArraySlot]) -> str:
    """Why JAX passed over a buffer that it was offered. `spare` are the results that got new memory."""
    if isinstance(slot.array, np.ndarray | np.generic):
        return "a NumPy array cannot be donated; put it on the device first, with jnp.array"
    alike = [other for other in spare if _type(other.array) == kind]
    if not alike:
        # The result that took this leaf's place is the one whose path ends the same way.
        inner = slot.path[1:]
        heirs = [s for s in spare if (s.path[-len(inner) :] == inner if inner else len(s.path) < 2)]
        became = f" ({heirs[0].name} is {_type(heirs[0].array)})" if heirs else ""
        return f"no result is left with its shape and dtype, {kind}{became}"
    sharding = slot.array.sharding
    if not any(sharding.is_equivalent_to(other.array.sharding, other.array.ndim) for other in alike):
        return (
            f"its sharding is {_spec(sharding)}, but that of {alike[0].name} is "
            f"{_spec(alike[0].array.sharding)}; set out_shardings to match"
        )
    cause = "it was deleted, but holds no result" if is_deleted(slot.array) else "it is still alive"
    return (
        f"{cause}; perhaps the step holds a view of it from np.asarray or jax.device_get, "
        "which turns donation off (np.array copies)"
    )


def _spec(sharding: jax.sharding.Sharding) -> object:
    return getattr(sharding, "spec", sharding)


def _explain(reasons: list[tuple[ArraySlot, str]], total: int) -> str:
    names = collections.defaultdict(list)
    for slot, reason in reasons:
        names[reason].append(slot.name)
    parts = (f"{reason[0].upper()}{reason[1:]}:{listed(leaves)}" for reason, leaves in names.items())
    return f"The step does not reuse {len(reasons)} of {total} donated buffers.\n{''.join(parts)}".rstrip()
