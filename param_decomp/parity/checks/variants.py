"""`assert_variants`: one function against itself, under each of JAX's transformations."""

import dataclasses
import functools
import sys
from collections.abc import Callable, MutableSequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..comparison.tolerances import Options
from ..comparison.trees import Leaves, Path, flatten, is_array, open_node, rebuild
from ..devices.simulation import present_device
from ..errors import PreconditionFailed
from ..programs.calls import Function
from ..reports.findings import Finding, Kind
from ..reports.ledger import conclude
from ..verdict.standard import Standard
from .check import check, one_check
from .passes import follow_pass
from .sides import Side
from .standards import standard_of

Arrays = list[Any]
OnArrays = Callable[[Arrays], Arrays]

# What the other rows of a vmapped batch are scaled by. Near 1, so that they stay valid inputs, and unevenly
# on both sides of it, so that the batch has another maximum, minimum and mean.
_NEIGHBOURS = (0.75, 1.125)


def assert_variants(
    fn: Function,
    *args: Any,
    grad: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    allow_nan: bool = False,
    allow_less_precise: bool | float = False,
) -> None:
    """Check that `fn(*args)` gives the same jitted, eager, vmapped and rematerialised as it does as given.

    Raises `Mismatch` or `Inconclusive`, naming the variant. The options are those of `assert_parity`.
    Rematerialising changes only the backward pass, so pass `grad=True` wherever `fn` is differentiated.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"assert_variants takes a function, not {type(fn).__name__}.")
    options, doubts = Options(grad, rtol, atol, allow_nan, allow_less_precise=allow_less_precise), []
    device = present_device()
    given = Side(fn, args, options, device)
    with one_check():
        expected = given.expected()
        try:
            standard = standard_of(given)
        except PreconditionFailed as refusal:
            # A function that differs from its own trace is what this looks for, so it goes on to name it.
            standard = Standard(expected)
            doubts.append(refusal.report)
    reference = None if doubts else given
    variants = {
        "jitted": _under_transform(fn, jax.jit),
        "eager": _eager(fn),
        "vmapped": _under_transform(fn, _vmap_middle_row),
        "rematerialised": _under_transform(fn, jax.checkpoint),
    }

    def make_sides(variant: Function, args: tuple[Any, ...]) -> tuple[Side, Side]:
        return Side(variant, args, options, device), Side(fn, args, options, device)

    for name, variant in variants.items():
        side, label = Side(variant, args, options, device), f"{name} variant"
        with one_check(label):
            try:
                report = dataclasses.replace(check(side, reference, standard), name=label)
            except Exception as error:
                error.add_note(f"This came from the {label}. The function runs as given.")
                raise
            if reference:
                report = follow_pass(report, (side, reference), functools.partial(make_sides, variant))
        if name == "jitted" and any(leaf.path[:1] == ("args",) for leaf in report.bad_leaves):
            report = report.with_caveats(Finding(Kind.MUTATION_LOST_UNDER_JIT))
        if report.verdict == "inconclusive":
            doubts.append(report)  # A later variant may yet fail outright.
        else:
            conclude(report)
    if doubts:
        conclude(doubts[0])


def _eager(fn: Function) -> Function:
    def variant(*args: Any) -> Any:
        with jax.disable_jit():
            return fn(*args)

    return variant


def _under_transform(fn: Function, transform: Callable[[OnArrays], OnArrays]) -> Function:
    """Wrap `fn` in a transformation that sees only the arrays among its arguments and results."""

    def variant(*args: Any) -> Any:
        inputs = _arrays(args)
        traced: list[Any] = []

        def on_arrays(values: Arrays) -> Arrays:
            given = dict(zip(inputs, values, strict=True))
            inner = _fill_arrays(args, given)
            result = fn(*inner)
            changed = {path: x for path, x in _arrays(inner).items() if x is not given.get(path)}
            traced[:] = (
                _without_tracers(result),
                _without_tracers(inner),
                list(changed),
                _returned_paths(inner, result),
            )
            return [*_arrays(result).values(), *changed.values()]

        outputs = iter(transform(on_arrays)(list(inputs.values())))
        result, inner, changed, returned = traced
        result = _fill_arrays(result, {path: next(outputs) for path in _arrays(result)})
        after = inputs | dict(zip(changed, outputs, strict=True))
        _write_back(args, _fill_arrays(inner, after), returned)
        for path, ref in _containers(args).items():
            if isinstance(ref, jax.Ref) and (*path, "value") in after:
                ref[...] = after[*path, "value"]
        return result

    return variant


def _arrays(tree: Any) -> dict[Path, Any]:
    arrays: dict[Path, Any] = {}
    rebuild(tree, lambda path, leaf: arrays.setdefault(path, leaf) if is_array(leaf) else leaf)
    return arrays


def _fill_arrays(tree: Any, arrays: dict[Path, Any]) -> Any:
    return rebuild(tree, lambda path, leaf: arrays.get(path, leaf))


def _containers(tree: Any) -> dict[Path, Any]:
    containers: Leaves = {}
    flatten(tree, containers=containers)
    return {path: leaf.value for path, leaf in containers.items()}


def _without_tracers(tree: Any) -> Any:
    """Return the tree with zeros for its arrays and None for its refs, so that no tracer leaks with it."""
    if any(isinstance(node, jax.Ref) for node in _containers(tree).values()):
        tree = jax.tree.map(lambda leaf: None if isinstance(leaf, jax.Ref) else leaf, tree)
    return rebuild(tree, lambda _, leaf: np.zeros(leaf.shape, np.float32) if is_array(leaf) else leaf)


def _returned_paths(args: Any, result: Any) -> set[Path]:
    """Return the paths of the containers among `args` that are also a part of `result`."""
    ids = set(map(id, _containers(result).values()))
    return {path for path, node in _containers(args).items() if id(node) in ids}


def _write_back(old: Any, new: Any, returned: set[Path], path: Path = ()) -> None:
    """Pass on what was done to Flax NNX state, as `nnx.jit` does, and to the `returned` containers."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(old, nnx.Variable):
        nnx.update([old], {0: new})
    elif nnx and isinstance(old, nnx.Module | nnx.Object):
        nnx.update(old, nnx.state(new))
    elif path in returned and isinstance(old, MutableSequence):
        old.clear()
        old.extend(new)
    elif path in returned and isinstance(old, dict):
        old.clear()
        old.update(new)
    elif path in returned and getattr(old, "__dict__", None):
        vars(old).update(vars(new))
    elif (before := open_node(old)) and (after := open_node(new)):
        children = {key: child for key, _, child in after.children}
        for key, _, child in before.children:
            if key in children:
                _write_back(child, children[key], returned, (*path, key))


def _vmap_middle_row(on_arrays: OnArrays) -> OnArrays:
    """Run the function on a batch of three and keep the middle row.

    The other rows differ from it, so that mixing rows shows.
    """

    def batch(x: Any) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            other = jnp.roll(x, 1) if x.ndim and not jnp.issubdtype(x.dtype, jax.dtypes.extended) else x
            return jnp.stack([other, x, other])
        first, last = (jax.lax.stop_gradient(jnp.asarray(x)) * factor for factor in _NEIGHBOURS)
        return jnp.stack([first, x, last])

    return lambda values: [rows[1] for rows in jax.vmap(on_arrays, axis_size=3)([batch(x) for x in values])]
