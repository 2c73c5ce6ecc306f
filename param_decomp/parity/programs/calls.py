"""Calling a user's function on fresh copies, and gathering its outputs, mutations and gradients."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.close import compare_leaves
from ..comparison.tolerances import is_inexact
from ..comparison.trees import (
    MUTABLE_LEAVES,
    Leaf,
    Leaves,
    Masks,
    Path,
    flatten,
    is_array,
    is_tensor,
    rebuild,
)
from ..comparison.where import apply_masks, require_fit
from ..reports.findings import Finding, Kind
from ..settings import settings
from .conversion import WayBack
from .copies import fresh_named, guard_uncopied
from .jax_internals import backward_rules_at_their_own_lines
from .notices import collect_notices, notices

Function = Callable[..., Any]

_ARRAY = object()

COTANGENT_FOR_ONE = -2.0
"""Stands in for a scalar's cotangent of 1, which a backward rule could ignore. Dividing by it is exact."""
SCALING_BACK = "parity_scaling_back"
"""The `jax.named_scope` of that division, which is ours and so never to blame."""
CONVERSION = "parity_conversion"
"""The `jax.named_scope` of the operations that convert a candidate's arguments, and map its results back."""


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function with its arguments. With `grad`, its gradients are among its results."""

    fn: Function
    args: tuple[Any, ...]
    grad: bool = False
    where: Masks = dataclasses.field(default_factory=dict)
    # A candidate's output that a mask does not fit has the wrong shape, which the comparison reports.
    is_reference: bool = False
    # Whether products keep the precision that they have outside a check, and not `matmul_precision`.
    is_as_written: bool = False
    # It is 1 only to follow the trail of a pin that was recorded so.
    cotangent_for_one: float = COTANGENT_FOR_ONE
    # With these two, `args` are the reference's, and so is the layout of the results.
    convert: Function | None = None
    way_back: WayBack | None = None


def observe(call: Call) -> Leaves:
    """Make the call on copies of its arguments. Paths start with "output", "args" (mutated) or "grad"."""
    __tracebackhide__ = True
    args = call.args
    if call.convert:
        with jax.named_scope(CONVERSION), _precision(call):
            args = call.convert(*fresh_named(args, "args"))
    copies = fresh_named(args, "args")
    containers: Leaves = {}
    original, before = argument_leaves(args), argument_leaves(copies, containers)
    with guard_uncopied(before, containers), _precision(call), backward_rules_at_their_own_lines():
        outputs = call.fn(*copies)
    after = argument_leaves(copies)
    mutations = _mutations(original, before, after)
    if mutations:
        _refuse_shared(mutations, containers, call.args)
    leaves = output_leaves(outputs)
    if call.way_back:
        with jax.named_scope(CONVERSION):
            leaves, mutations = call.way_back.undo(leaves, mutations, before, after)
    if call.is_reference:
        require_fit(leaves, call.where)
    leaves = apply_masks(leaves, call.where) | mutations
    if call.grad:
        # The outputs above stay: a custom_vjp's forward rule need not be the function itself.
        leaves |= {path: leaf for path, leaf in differentiate(call).items() if path[0] == "grad"}
    return leaves


def differentiate(call: Call) -> Leaves:
    """Gather outputs, mutations and gradients from one `jax.vjp`, with fixed cotangents.

    Every inexact argument is differentiated. The paths are those that `observe` gives.
    """
    __tracebackhide__ = True
    primals: dict[Path, Any] = {}
    copies = fresh_named(call.args, "args")
    rebuild(copies, lambda path, leaf: primals.setdefault(path, leaf) if _is_differentiable(leaf) else leaf)
    for name, value in argument_leaves(call.args).values() if primals else ():
        if is_tensor(value) and value.requires_grad:
            raise TypeError(
                f"grad=True cannot differentiate with respect to {name}, which is a PyTorch tensor. Pass a "
                "JAX array, and wrap the PyTorch side in parity.from_torch."
            )
    seen: Leaves = {}
    paths: list[Path] = []
    collected, buffers = notices(), set[Path]()

    def forward(*values: Any) -> tuple[list[Any], list[Any]]:
        given = dict(zip(primals, values, strict=True))
        with collect_notices(collected):
            leaves = observe(dataclasses.replace(call, args=rebuild(copies, given.get), grad=False))
            buffers.update(
                path for path, x in given.items() if any(x is other for other in collected.buffers)
            )
        paths.extend(path for path, leaf in leaves.items() if _takes_cotangent(path, leaf))
        # A tracer that is kept here would count as leaked.
        seen.update((path, Leaf(n, _ARRAY if is_array(v) else v)) for path, (n, v) in leaves.items())
        return [leaves[path].value for path in paths], [v for _, v in leaves.values() if is_array(v)]

    try:
        outputs, pullback, arrays = jax.vjp(forward, *primals.values(), has_aux=True)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "grad=True needs functions that JAX can differentiate, and this one leaves JAX. "
            "Have both sides return their own gradients, and compare those as outputs."
        ) from error
    if not primals or not outputs:
        lacking = "output" if primals else "argument"
        raise ValueError(f"grad=True has nothing to differentiate: no {lacking} is a floating-point array.")
    weights = [_cotangent(path, output) for path, output in zip(paths, outputs, strict=True)]
    factor = call.cotangent_for_one if any(x.size == 1 and x.item() == 1 for x in weights) else 1.0
    with _precision(call), jax.transfer_guard("allow"), backward_rules_at_their_own_lines():
        gradients = pullback([_as_cotangent_of(y, x, factor) for x, y in zip(weights, outputs, strict=True)])
        if factor != 1:
            with jax.named_scope(SCALING_BACK):
                gradients = [gradient * (1 / factor) for gradient in gradients]
    values, names = iter(arrays), argument_leaves(call.args)
    if left_out := [names["args", *path].name for path in primals if path in buffers]:
        collected.caveats.append(Finding(Kind.BUFFERS_WITHOUT_GRADIENT, names=left_out))
    return {path: Leaf(n, next(values) if v is _ARRAY else v) for path, (n, v) in seen.items()} | {
        ("grad", *path): Leaf(f"gradient of {names['args', *path].name}", gradient)
        for path, gradient in zip(primals, gradients, strict=True)
        if path not in buffers
    }


def argument_leaves(args: Sequence[Any], containers: Leaves | None = None) -> Leaves:
    """Return the arguments' leaves, under the paths that `observe` gives to mutated ones."""
    return flatten(tuple(args), ("args",), "args", containers)


def output_leaves(outputs: Any) -> Leaves:
    """Return a return value's leaves, under the paths that `observe` gives them."""
    return flatten(outputs, ("output",), "output")


def _precision(call: Call) -> Any:
    if call.is_as_written:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(settings().matmul_precision)


def _mutations(original: Leaves, before: Leaves, after: Leaves) -> Leaves:
    changed = {path: Leaf(leaf.name, "(removed)") for path, leaf in before.items() if path not in after}
    for path, leaf in after.items():
        if path not in before or _has_changed(original[path].value, before[path].value, leaf.value):
            changed[path] = leaf
    return changed


def _refuse_shared(mutations: Leaves, containers: Leaves, args: Sequence[Any]) -> None:
    """Raise `TypeError` if the call changed a mapping that the caller holds too.

    `fresh` does not copy a mapping of an unknown class that holds no array.
    """
    __tracebackhide__ = True
    callers: Leaves = {}
    argument_leaves(args, callers)
    for path, (name, _) in mutations.items():
        for parent in (path[:n] for n in range(len(path)) if path[:n] in containers and path[:n] in callers):
            if isinstance(owner := containers[parent].value, Mapping) and owner is callers[parent].value:
                raise TypeError(
                    f"The function changed {name}, inside a {type(owner).__name__} that cannot be copied, "
                    "so the other side would see the change too. Pass a dict in its place."
                )


def _has_changed(original: Any, before: Any, after: Any) -> bool:
    if after is before and is_tensor(after):
        original, after = _tensor_contents(original), _tensor_contents(after)
    elif after is before and not isinstance(after, (np.ndarray, *MUTABLE_LEAVES)):
        return False
    if isinstance(original, jax.core.Tracer) or isinstance(after, jax.core.Tracer):
        return True
    # nnx.jit puts a new array in every variable, and NumPy changes an array in place: only values tell.
    return bool(compare_leaves(flatten(after), flatten(original), rtol=0, atol=0, allow_nan=True).bad_leaves)


def _tensor_contents(tensor: Any) -> Any:
    """Return a tensor's contents in a form that can be compared.

    A sparse one may be far too large to compare as a dense array.
    """
    if tensor.is_meta:
        return tuple(tensor.shape)
    if tensor.is_nested:
        return tensor.unbind()
    if "sparse" not in str(tensor.layout):
        return tensor
    entries = tensor.detach().to_sparse_coo().coalesce()
    return tuple(tensor.shape), entries.indices(), entries.values()


def _is_differentiable(value: Any) -> bool:
    return is_array(value) and is_inexact(value.dtype)


def _takes_cotangent(path: Path, leaf: Leaf) -> bool:
    return path[0] == "output" and _is_differentiable(leaf.value)


def _cotangent(path: Path, output: Any) -> np.ndarray:
    """Return the cotangent of an output: uneven weights of both signs.

    Ones would hide any error in an output that sums to a constant.

    Pins depend on these values, so they come from SplitMix64 and not from a library's generator.
    They have 7 significant bits, which bfloat16 holds exactly.
    """
    if path == ("output",) and not output.shape and output.dtype.kind != "c":
        return np.ones((), output.dtype)  # A lone loss gives the gradients that jax.grad gives.
    bits = np.arange(1, output.size + 1, dtype=np.uint64) + np.uint64(zlib.crc32(repr(path).encode()) << 32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    real, imaginary = (
        (0.5 + (field & np.uint64(63)) / 64) * np.where(field & np.uint64(64), -1, 1)
        for field in (bits >> np.uint64(57), bits >> np.uint64(50))
    )
    weights: np.ndarray = (real + 1j * imaginary if output.dtype.kind == "c" else real).astype(output.dtype)
    return weights.reshape(output.shape)


def _as_cotangent_of(output: Any, weights: np.ndarray, factor: float) -> Any:
    scaled = weights if factor == 1 else np.asarray(weights * factor, weights.dtype)
    # Under explicit sharding, a cotangent must be sharded as its output is.
    return jnp.zeros_like(output) + scaled if any(jax.typeof(output).sharding.spec) else scaled
