"""`rollout`: several steps of a stateful function, on buffers that nobody else holds."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..comparison.trees import flatten, is_array, rebuild
from ..errors import DonationError
from ..programs.copies import fresh_named, guarding_uncopied
from .buffers import ArraySlot, addresses, is_deleted, listed, sharing, slots
from .user_code import require_function

StepFunction = Callable[[Any, Any], tuple[Any, Any]]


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
    state = fresh_named(_built(state) if is_built else state, "state")
    outs: list[Any] = []
    kept: list[ArraySlot] = []
    with guarding_uncopied({} if is_built else flatten(state, name="state")):
        for index, batch in enumerate(batches):
            state, out = _advance(step, state, fresh_named(batch, f"batches[{index}]"), index, kept)
            outs.append(_as_it_stands(out))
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


def _as_it_stands(out: Any) -> Any:
    """A later step may change a container or a NumPy array in place, and with it every earlier out."""
    return rebuild(out, lambda _, leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf)


def _built(build: Callable[[], Any]) -> Any:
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
    memory = frozenset[int]().union(*map(addresses, others))
    shared = [
        slot.name
        for slot in slots(state, "state")
        if addresses(slot.array) & memory and (id(slot.array) in identities or _is_among(slot.array, older))
    ]
    if shared:
        raise DonationError(
            f"The state's builder hands out the same buffers on every call:{listed(shared)}"
            "A step that donates them would delete them for every later test. Nothing was run, and they are "
            "still alive. Create the arrays inside the builder, or have it return parity.fresh(state)."
        )
    return state


def _is_among(array: jax.Array, older: list[jax.Array]) -> bool:
    """Two transfers of one NumPy array can share its memory harmlessly: only a JAX array can be deleted."""
    alike = (other for other in older if other.shape[: array.ndim] == array.shape)
    return any(addresses(array) & addresses(other) for other in alike)


def _advance(
    step: StepFunction, state: Any, batch: Any, index: int, kept: list[ArraySlot]
) -> tuple[Any, Any]:
    """One step. Leaves that share a buffer get a copy each, since donating one buffer twice can crash."""
    __tracebackhide__ = True
    given = [
        slot._replace(path=(position, *slot.path))
        for position, (tree, name) in enumerate([(state, "state"), (batch, f"batches[{index}]")])
        for slot in slots(tree, name)
    ]
    groups = sharing([*given, *(slot._replace(path=()) for slot in kept)])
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
        raise DonationError(
            f"Step {index} donates a buffer that stands at several leaves:"
            f"{listed(' and '.join(slot.name for slot in group) for group in donated)}"
            "A donated buffer can have one owner only. Give each leaf its own, with jnp.copy."
        )
    return result[0], result[1]


def _refuse_deleted(returned: list[ArraySlot], index: int) -> None:
    __tracebackhide__ = True
    if deleted := [slot.name for slot in returned if is_deleted(slot.array)]:
        raise DonationError(
            f"Already deleted after step {index}:{listed(deleted)}"
            "The step returns an array that it also donates. Return the new value, or a jnp.copy of the old."
        )
