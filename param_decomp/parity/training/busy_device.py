"""Keeping the CPU device busy until told to stop, so that whatever waits for it shows.

The device spins in a loop that watches a flag in memory which it shares with NumPy. A host callback that
waits on an event would be simpler, but newer JAX runs those inline, and a wait that keeps the GIL would
deadlock with one. The loop ends by itself after a given amount of work, so nothing can hang.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ..comparison.trees import rebuild
from ..errors import UnusableError
from .buffers import is_on_device, slots

# XLA shares a NumPy array's memory only at this alignment.
_ALIGNMENT = 64
# One turn's work. JAX runs a program inline if it estimates under 1,000 flops, counting a loop's body once.
_WORK = np.ones(2048, np.float32)
# Enough turns of the loop that their time dwarfs that of dispatching it.
_CALIBRATION_TURNS = 1000


@dataclasses.dataclass(frozen=True)
class Hold:
    """A busy device, and copies of some arguments that stay pending for as long as it is busy."""

    args: tuple[Any, ...]
    _flag: np.ndarray
    _turns_left: Any

    def has_ended(self) -> bool:
        return bool(self._turns_left.is_ready())

    def release(self) -> bool:
        """Let the device go. Returns whether it was still held."""
        self._flag.fill(1)
        with jax.transfer_guard("allow"):
            return bool(np.asarray(self._turns_left) > 0)


def hold(args: tuple[Any, ...], seconds: float) -> Hold:
    """Give the device `seconds` of work. On a loaded machine that takes longer, as all else does."""
    __tracebackhide__ = True
    if (platform := jax.default_backend()) != "cpu":
        raise UnusableError(
            f"assert_nonblocking can hold only a CPU device, and JAX is using {platform}. "
            "Run this test with JAX_PLATFORMS=cpu."
        )
    if not jax.config.read("jax_cpu_enable_async_dispatch"):
        raise UnusableError("With jax_cpu_enable_async_dispatch off, every call waits. Turn it on.")
    if checking := [name for name in ("jax_debug_nans", "jax_debug_infs") if getattr(jax.config, name)]:
        raise UnusableError(f"With {checking[0]} on, every call waits. Turn it off for this check.")
    with _plain_settings():
        flag, turns = _new_flag(), min(seconds / _seconds_per_turn(), 2**31 - 1)
        shared = jax.device_put(flag).block_until_ready()
        if shared.unsafe_buffer_pointer() != flag.ctypes.data:
            raise UnusableError("assert_nonblocking needs a device that shares memory with NumPy.")
        turns_left, _ = _spin(shared, np.int32(turns), _WORK)
        try:
            return Hold(_make_dependent(turns_left, args), flag, turns_left)
        except BaseException:
            flag.fill(1)
            raise


def queue_is_full(held: Hold) -> bool:
    """Return whether one more dispatch has to wait for the hold to end. Call it from a spare thread."""
    if held.has_ended():
        return False
    with _plain_settings():
        _spin(jax.device_put(_new_flag()), np.int32(0), _WORK)
    return held.has_ended()


@contextlib.contextmanager
def _plain_settings() -> Iterator[None]:
    """Leave the caller's mesh, and turn off the settings that make a dispatch wait or fail."""
    with (
        jax.set_mesh(Mesh(np.empty((), object), ())),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def _new_flag() -> np.ndarray:
    memory = np.zeros(2 * _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:_ALIGNMENT]


@jax.jit
def _spin(flag: jax.Array, turns: jax.Array, work: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The moving index keeps the compiler from reading the flag just once.
    return jax.lax.while_loop(
        lambda carry: (carry[0] > 0) & (flag[carry[0] % flag.size] == 0),
        lambda carry: (carry[0] - 1, jnp.sin(carry[1]) + 1),
        (turns, work),
    )


@functools.cache
def _seconds_per_turn() -> float:
    """Time one turn of the loop.

    It takes the least of several readings, since load inflates the wall clock, and other threads the CPU
    clock.
    """
    flag, times = jax.device_put(_new_flag()), []
    for _ in range(6):
        wall, cpu = time.perf_counter(), time.process_time()
        jax.block_until_ready(_spin(flag, np.int32(_CALIBRATION_TURNS), _WORK))
        times += [time.perf_counter() - wall, time.process_time() - cpu]
    return min(seconds for seconds in times if seconds > 0) / _CALIBRATION_TURNS


def _make_dependent(token: jax.Array, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `args`, with each array made to depend on `token`.

    A device runs one thread's programs in order, so what the caller dispatches to it waits anyway. This
    reaches other threads, and other devices, which cannot all spin: that would use up XLA's thread pool.
    """
    groups: dict[Sharding | None, dict[int, jax.Array]] = {}
    for _, _, array in slots(args, ""):
        if is_on_device(array):
            is_placed = array.committed or array.sharding.device_set != token.devices()
            groups.setdefault(_replicated_sharding(array.sharding) if is_placed else None, {})[id(array)] = (
                array
            )
    pending: dict[int, jax.Array] = {}
    for sharding, group in groups.items():
        arrays = list(group.values())
        if sharding is None:
            arrays = jax.jit(_barrier, keep_unused=True)(token, arrays)
        else:
            copies = [jax.device_put(token, device) for device in sharding.addressable_devices]
            after = jax.jit(_barrier, keep_unused=True, out_shardings=[array.sharding for array in arrays])
            arrays = after(jax.make_array_from_single_device_arrays((), sharding, copies), arrays)
        pending.update(zip(group, arrays, strict=True))
    return tuple(rebuild(args, lambda _, leaf: pending.get(id(leaf), leaf)))


def _replicated_sharding(sharding: Sharding) -> Sharding:
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _barrier(token: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
    return list(jax.lax.optimization_barrier((token, arrays))[1])
