"""Where our own runs take place: on the host's CPU, whenever a program can leave its accelerator.

There they have float64, exact functions and repeatable sums, whatever the device lacks.
"""

from typing import Any

import jax

from ..accelerators import Accelerator, recognise_device
from ..programs.program import Block, Op, Program
from ..settings import settings
from .rules.rule import Kind
from .rules.table import rule_of

_NAMES_DEVICES = ("shard_map", "sharding_constraint", "reshard")
# These keys take their bits from the backend's own generator.
_KEYS_OF_BACKEND = ("key<rbg>", "key<urbg>")
_DRAW_BITS = ("random_bits", "random_fold_in", "random_poisson", "random_split")
# The outputs of factorisations whose signs or order each backend chooses for itself.
_UNSETTLED_OUTPUTS = {"eigh": slice(0, 1), "svd": slice(1, None), "eig": slice(None), "schur": slice(None)}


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
    platform = default_device().platform.replace("gpu", "cuda")
    if platform == "cpu" or _is_on_mesh(program) or any(map(_needs_its_device, program.block.walk())):
        return None
    if _has_choice_of_backend(program.block, platform):
        return None
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return None


def differs_by_backend(op: Op, platform: str) -> bool:
    """Return whether an operation gives other results on a platform than on a CPU, beyond any rounding."""
    if op.name == "approx_top_k":
        return platform == "tpu"
    return op.name in _DRAW_BITS and str(op.inputs[0].dtype) in _KEYS_OF_BACKEND


def _has_choice_of_backend(block: Block, platform: str) -> bool:
    """Return whether the host might give other results than the device, which are just as right."""
    ops = list(block.walk())
    used = {*block.outputs}.union(*(op.inputs for op in ops), *(b.outputs for op in ops for b in op.bodies))

    def may_differ(op: Op) -> bool:
        if op.name == "cond":  # `lax.platform_dependent`
            return any(
                names and (platform in names) != ("cpu" in names) for names in op.params["platforms"] or ()
            )
        if op.name == "sort":  # Ties may carry the other arrays along in any order.
            return not op.params["is_stable"] and len(op.inputs) > op.params["num_keys"]
        if op.name in _UNSETTLED_OUTPUTS:
            return not used.isdisjoint(op.outputs[_UNSETTLED_OUTPUTS[op.name]])
        return differs_by_backend(op, platform)

    return any(map(may_differ, ops))


def _is_on_mesh(program: Program) -> bool:
    """Return whether it is tied to a mesh, which may have only one device."""
    if not jax.sharding.get_abstract_mesh().empty:
        return True
    shardings = (x.sharding for x in program.inputs if isinstance(x, jax.Array))
    return any(
        len(x.device_set) > 1 or (isinstance(x, jax.NamedSharding) and x.mesh.explicit_axes)
        for x in shardings
    )


def _needs_its_device(op: Op) -> bool:
    """Return whether an operation names its devices, or may be a custom kernel that only they have."""
    if op.name == "device_put":
        return any(device is not None for device in op.params["devices"])
    return op.name in _NAMES_DEVICES or (not op.bodies and rule_of(op).kind is Kind.UNKNOWN)
