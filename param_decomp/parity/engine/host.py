"""Where our own runs take place: on the host's CPU, whenever a program can leave its accelerator.

There they have float64, exact functions and repeatable sums, whatever the device lacks.
"""

from typing import Any

import jax

from ..accelerators import Accelerator, recognise_device
from ..programs.program import Op, Program
from ..settings import settings
from .rules.rule import Kind
from .rules.table import rule_of

_NAMES_DEVICES = ("shard_map", "sharding_constraint", "reshard")


def default_device() -> Any:
    """Return the device on which JAX computes now."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def real_device() -> Accelerator | None:
    """Return the description of the default device's arithmetic, or None for a CPU."""
    device = default_device()
    return (
        None
        if device.platform == "cpu"
        else recognise_device(device.platform, device.device_kind, settings())
    )


def host_for(program: Program) -> Any:
    """Return the CPU device that the program should move to, or None if it is there or cannot move."""
    if default_device().platform == "cpu" or any(map(_needs_its_device, program.block.walk())):
        return None
    if any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in program.inputs):
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return None


def _needs_its_device(op: Op) -> bool:
    """Return whether an operation names its devices, or may be a custom kernel that only they have."""
    if op.name == "device_put":
        return any(device is not None for device in op.params["devices"])
    return op.name in _NAMES_DEVICES or (not op.bodies and rule_of(op).kind is Kind.UNKNOWN)
