"""Steps that donate their buffers.

`assert_donates` checks that a step really writes its results into the buffers that it was given, and
`rollout` runs several steps on buffers that nobody else holds.
"""

import collections
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..comparison.trees import Leaves, Path, flatten, is_array, rebuild, signature
from ..errors import DonationError
from ..programs.copies import fresh_named, guard_uncopied, is_copied
from ..programs.donations import reasons_not_donated
from ..reports.findings import Finding, Kind
from ..reports.ledger import record_as_check
from ..reports.text import indented_list
from .buffers import ArraySlot, addresses, is_deleted, is_on_device, shared_buffer_groups, slots
from .user_code import require_function

StepFunction = Callable[[Any, Any], tuple[Any, Any]]

_ONE_OWNER = "A donated buffer can have one owner only. Give each leaf its own, with jnp.copy."


def assert_donates(step: Callable[..., Any], *args: Any, donated: int | Iterable[int] = (0,)) -> None:
    """Check that `step(*args)` reuses every buffer of the arguments at the positions `donated`.

    Raises `DonationError`, naming each leaf and the reason. `step` runs on copies, so `args` stay alive.
    """
    __tracebackhide__ = True
    require_function(step, "assert_donates")
    positions = _positions(donated, len(args))
    with record_as_check("assert_donates", DonationError) as weakened:
        _require_reuse(step, args, positions, weakened)


def _require_reuse(
    step: Callable[..., Any], args: tuple[Any, ...], positions: set[str | int], weakened: list[Finding]
) -> None:
    __tracebackhide__ = True
    copies = fresh_named(args, "args")
    _refuse_shared(slots(args, "args"), positions)
    given = [slot for slot in slots(copies, "args") if slot.path[0] in positions and slot.array.size]
    if empty := sorted(positions - {slot.path[0] for slot in given}):
        raise DonationError(f"args[{empty[0]}] holds no array to donate. Say which do, with donated=(...).")
    memory = {slot.path: addresses(slot.array) for slot in given}
    unseen = {path for path, places in memory.items() if min(places, default=0) < 0}
    if unseen:
        weakened.append(Finding(Kind.BUFFERS_UNKNOWN))
    types = {slot.path: signature(slot.array) for slot in given}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")  # Our error says more.
        result = step(*copies)
    # A Flax NNX step leaves its results in its arguments.
    identities = {id(slot.array) for slot in given}
    updated = [slot for slot in slots(copies, "args") if id(slot.array) not in identities]
    results = slots(result, "output")
    if deleted := [slot.name for slot in results if is_deleted(slot.array)]:
        raise DonationError(
            f"The step returns arrays that it has donated, and so deleted:{indented_list(deleted)}"
            "Return the new value, or a jnp.copy of the old."
        )
    results += updated
    occupied = addresses(*(slot.array for slot in results))
    # A leaf that is returned unchanged keeps its memory. That counts only if its argument is donated at all.
    donating = {slot.path[0] for slot in given if is_deleted(slot.array)}
    wasted = [
        s
        for s in given
        if not (memory[s.path] and memory[s.path] <= occupied and s.path[0] in donating)
        # JAX may give a scalar to a result that we never see: Equinox's hidden int32 takes Adam's count.
        and not ((s.array.ndim == 0 or s.path in unseen) and is_deleted(s.array))
    ]
    if wasted:
        reused = set[int]().union(*memory.values())
        spare = [slot for slot in results if is_on_device(slot.array) and not addresses(slot.array) & reused]
        not_donated = reasons_not_donated(step, args)
        reasons = [(slot, not_donated.get(slot.path) or _reason(slot, types, spare)) for slot in wasted]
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
    for group in shared_buffer_groups(arguments):
        gone = " and ".join(slot.name for slot in group if slot.path[0] in positions)
        kept = " and ".join(slot.name for slot in group if slot.path[0] not in positions)
        if gone:
            lines.append(f"donated as {gone}, but kept as {kept}" if kept else f"donated twice, as {gone}")
    if lines:
        raise DonationError(f"One buffer stands at several leaves:{indented_list(lines)}{_ONE_OWNER}")


def _reason(slot: ArraySlot, types: Mapping[Path, str], spare: list[ArraySlot]) -> str:
    """Say why JAX did not reuse a buffer that it was offered. `spare` are the results that got new memory."""
    if isinstance(slot.array, np.ndarray | np.generic):
        return "a NumPy array cannot be donated; put it on the device first, with jnp.array"
    kind = types[slot.path]
    alike = [other for other in spare if signature(other.array) == kind]
    if not alike:
        # The result that took a leaf's place is the one whose path ends the same way. JAX hands out buffers
        # of one type in order, so the leaf whose type has changed may be another than the one left over.
        places = [path[1:] for path in (slot.path, *types) if types[path] == kind]
        successors = [s for p in places for s in spare if (s.path[-len(p) :] == p if p else len(s.path) < 2)]
        became = f" ({successors[0].name} is {signature(successors[0].array)})" if successors else ""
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
    parts = (f"{reason[0].upper()}{reason[1:]}:{indented_list(leaves)}" for reason, leaves in names.items())
    return f"The step does not reuse {len(reasons)} of {total} donated buffers.\n{''.join(parts)}".rstrip()


def rollout(step: StepFunction, state: Any, batches: Iterable[Any]) -> tuple[Any, list[Any]]:
    """Run `state, out = step(state, batch)` for each batch. Returns the last state, and a list of the outs.

    `state` is a value, or a function without arguments that builds one. A value is copied, and so is each
    batch, so `step` may donate or mutate both. A builder is called twice, to see that it builds anew.
    """
    __tracebackhide__ = True
    require_function(step, "rollout")
    if isinstance(batches, Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a sequence with one batch per step, not a {type(batches).__name__}. "
            "Write [batch] * n, or parity.unstack(batches) for a tree with a leading step axis."
        )
    is_built = _is_builder(state)
    state = fresh_named(_build_state(state) if is_built else state, "state")
    outs: list[Any] = []
    kept: list[ArraySlot] = []
    containers: Leaves = {}
    leaves = {} if is_built else flatten(state, name="state", containers=containers)
    with guard_uncopied(leaves, containers):
        for index, batch in enumerate(batches):
            state, out = _advance(step, state, fresh_named(batch, f"batches[{index}]"), index, kept)
            outs.append(_snapshot(out))
            kept = slots(out, f"outs[{index}]")
            _refuse_deleted([*slots(state, "state"), *kept], index)
    _refuse_deleted(slots(outs, "outs"), len(outs) - 1)
    return state, outs


def _is_builder(state: Any) -> bool:
    if not callable(state):
        return False
    # Equinox and NNX models are callable too, but hold arrays. So may a partial or a model's bound method.
    if not any(is_array(value) for _, value in flatten(state).values()):
        return True
    return (isinstance(state, functools.partial) or hasattr(state, "__func__")) and _takes_nothing(state)


def _takes_nothing(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return False
    except ValueError:
        pass  # It has no signature to read; the call will tell.
    return True


def _snapshot(out: Any) -> Any:
    """Copy whatever is mutable in a step's output.

    A later step may change a container or an array in place, and with it every earlier output.
    """
    return rebuild(
        out,
        lambda _, leaf: (
            leaf if isinstance(leaf, jax.Array) or not is_copied(leaf) else fresh_named(leaf, "out")
        ),
    )


def _build_state(build: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    if not _takes_nothing(build):
        raise TypeError(
            "rollout calls a function that is given as the state with no arguments, but this one needs some. "
            "Bind them, as in rollout(step, lambda: init(key), batches)."
        )
    # A builder that closes over an array hands out the same buffer twice, so two calls expose it.
    older = jax.live_arrays()
    state, again = build(), build()
    others = [slot.array for slot in slots(again, "")]
    identities = {id(array) for array in others}
    memory = addresses(*others)
    shared = [
        slot.name
        for slot in slots(state, "state")
        if addresses(slot.array) & memory and (id(slot.array) in identities or _is_among(slot.array, older))
    ]
    if shared:
        raise DonationError(
            f"The state's builder hands out the same buffers on every call:{indented_list(shared)}"
            "A step that donates them would delete them for every later test. Nothing was run, and they are "
            "still alive. Create the arrays inside the builder, or have it return parity.fresh(state)."
        )
    return state


def _is_among(array: jax.Array, older: list[jax.Array]) -> bool:
    """Return whether an array shares memory with an older JAX array.

    Two transfers of one NumPy array can share its memory harmlessly, since only a JAX array can be deleted.
    """
    alike = (other for other in older if other.shape[: array.ndim] == array.shape)
    return any(addresses(array) & addresses(other) for other in alike)


def _advance(
    step: StepFunction, state: Any, batch: Any, index: int, kept: list[ArraySlot]
) -> tuple[Any, Any]:
    """Run one step. Leaves that share a buffer get a copy each, since donating one buffer twice can crash."""
    __tracebackhide__ = True
    given = [
        slot._replace(path=(position, *slot.path))
        for position, (tree, name) in enumerate([(state, "state"), (batch, f"batches[{index}]")])
        for slot in slots(tree, name)
    ]
    groups = shared_buffer_groups([*given, *(slot._replace(path=()) for slot in kept)])
    apart = {slot.path: fresh_named(slot.array, slot.name) for group in groups for slot in group if slot.path}
    if apart:
        state, batch = rebuild((state, batch), lambda path, leaf: apart.get(path, leaf))
    result = step(state, batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise TypeError(
            f"step must return a pair (state, out), but returned a {type(result).__name__}{size}. "
            "A step that updates its state in place returns it all the same; out may be None."
        )
    if donated := [group for group in groups if any(is_deleted(apart.get(slot.path)) for slot in group)]:
        leaves = indented_list(" and ".join(slot.name for slot in group) for group in donated)
        raise DonationError(
            f"Step {index} donates a buffer that stands at several leaves:{leaves}{_ONE_OWNER}"
        )
    return result[0], result[1]


def _refuse_deleted(returned: list[ArraySlot], index: int) -> None:
    __tracebackhide__ = True
    if deleted := [slot.name for slot in returned if is_deleted(slot.array)]:
        raise DonationError(
            f"Already deleted after step {index}:{indented_list(deleted)}"
            "The step returns an array that it also donates. Return the new value, or a jnp.copy of the old."
        )
