"""A user's function as a `Program`: what `observe` would gather, with the arguments' arrays as inputs."""

import contextlib
import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path, is_array, rebuild
from ..reports.ledger import suspend_recording
from .calls import CONVERSION, Call, differentiate, observe
from .conversion import CannotUndo
from .dataflow import needed_ops, without_effects
from .jax_internals import frames, has_custom_vjp, is_unreduced, jaxpr_and_consts, sub_programs, without_refs
from .jaxprs import Definitions, from_jaxpr
from .notices import notices
from .program import Block, Op, Program
from .pytorch.recordings import NotRecorded, Recordings
from .rearrangement import holds_numbers
from .source import Source, is_users

NARROWED = "narrowed argument"
"""The `checkpoint_name` of a 64-bit argument that is rounded to 32 bits on entry."""


_TraceResult = tuple[Any, dict[Path, Any], dict[Path, str]]
"""A jaxpr, the arrays that it takes, and the names of its outputs."""


class Untraceable(Exception):
    """JAX cannot follow a function. The message is the reason, in one line. `advice` may follow it."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class _HasCompilerOptions(Untraceable):
    """The function calls a `jit` that has `compiler_options`, which JAX allows only outside any trace."""


def trace(call: Call, definitions: Definitions, *, x64: bool = False) -> Program:
    """Trace a call without touching its arguments. Raises `Untraceable`."""
    x64, recordings = x64 or bool(jax.config.read("jax_enable_x64")), Recordings()
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.check_tracer_leaks(False), suspend_recording():
        try:
            jaxpr, arrays, names = _make_jaxpr_with_fallbacks(call, recordings)
        except NotRecorded:
            with _convert_user_errors(), recordings.record():
                differentiate(call) if call.grad else observe(call)
            jaxpr, arrays, names = _make_jaxpr_with_fallbacks(call, recordings)
        notices().find_files = functools.partial(_files_behind, jaxpr)
        jaxpr, held = without_refs(jaxpr)
    defined: set[str] = set()

    def define(op: Op) -> Callable[..., Any] | None:
        if function := definitions(op):
            defined.add(op.name)
        return function

    def program(roll: bool, keep_unused: bool = False) -> Program:
        with jax.enable_x64(x64):
            block, constants = from_jaxpr(jaxpr, define, roll=roll, keep_dead=keep_unused)
            block = _without_idle_conversion(without_effects(block)) if keep_unused else block
        if any(is_unreduced(var.type) for op in block.walk() for var in op.outputs):
            raise Untraceable("JAX allows only linear operations on an unreduced value, and noise is not one")
        recordings.label(block)
        # nnx.jit puts a new tracer in every variable, and most of them are only the argument itself.
        given = {("args", *path): var for path, var in zip(arrays, block.inputs, strict=False)}
        kept = {path: i for i, path in enumerate(names) if block.outputs[i] is not given.get(path)}
        block = dataclasses.replace(block, outputs=[block.outputs[i] for i in kept.values()])
        unroll = (lambda keep_unused: program(False, keep_unused)) if roll else None
        inputs, masks = [*arrays.values(), *held, *constants], tuple(call.where.values())
        outputs, weights = {path: names[path] for path in kept}, recordings.weights
        return Program(
            *(block, inputs, len(arrays), outputs, x64, unroll, masks, weights),
            argument_paths=tuple(arrays),
            defined=frozenset(defined),
        )

    return program(roll=True)


def _without_idle_conversion(block: Block) -> Block:
    """Drop what `convert` computes and the candidate never sees, such as a new model's first weights."""
    own = [var for op in block.ops if CONVERSION not in op.scope for var in op.outputs]
    return Block(block.inputs, needed_ops(block.ops, [*block.outputs, *own]), block.outputs)


def _files_behind(jaxpr: Any) -> set[str]:
    """Return the files of the frames that made its equations, from where each trace began."""
    files: set[str] = set()
    pending, seen = [jaxpr], {id(jaxpr)}
    while pending:
        for eqn in jaxpr_and_consts(pending.pop())[0].eqns:
            codes = (code for code, _, _ in frames(eqn))
            inside = itertools.takewhile(lambda code: not code.co_name.startswith("trace_to_jaxpr"), codes)
            files.update(code.co_filename for code in inside)
            pending += (new := [inner for inner in sub_programs(eqn) if id(inner) not in seen])
            seen.update(map(id, new))
    return files


def first_line(error: BaseException) -> str:
    """Format an exception as one line."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(".: ")


@contextlib.contextmanager
def _convert_user_errors() -> Iterator[None]:
    try:
        yield
    except NotRecorded:
        raise
    except Exception as error:  # The function has run on real arrays, so what it refuses is tracing.
        # JAX raises a plain ValueError for this, so only its text tells.
        has_options = isinstance(error, ValueError) and "compiler_options" in str(error)
        kind = _HasCompilerOptions if has_options else Untraceable
        raise kind(first_line(error), _advice(error)) from None


def _advice(error: Exception) -> str:
    """Return the user's line that refused, and the usual remedy for it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = "".join(f" at {Source(x.filename, x.lineno or 0, '').position}" for x in frames[-1:])
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return f"{place}; if a NumPy array is indexed there, make it a JAX array with jnp.asarray"
    return place


def _make_jaxpr_with_fallbacks(call: Call, recordings: Recordings) -> _TraceResult:
    try:
        return _make_jaxpr(call, recordings, integers=True)
    except Untraceable as error:
        if isinstance(error, _HasCompilerOptions) and hasattr(call.fn, "__wrapped__"):
            # JAX cannot nest a jit that has options, but it can trace the function inside.
            return _make_jaxpr_with_fallbacks(dataclasses.replace(call, fn=call.fn.__wrapped__), recordings)
        try:
            # Integers that index a NumPy table or steer Python can stay concrete, as they have no noise.
            return _make_jaxpr(call, recordings, integers=False)
        except Untraceable:
            raise error from None


def _make_jaxpr(
    call: Call, recordings: Recordings, integers: bool, forward_only: bool = False
) -> _TraceResult:
    arrays: dict[Path, Any] = {}
    names: dict[Path, str] = {}

    def collect(path: Path, leaf: Any) -> Any:
        if _is_numeric(leaf) and (integers or is_inexact(leaf.dtype)):
            arrays[path] = _require_jax_type(leaf)
        return leaf

    def call_user_function(*args: Any) -> Any:
        with _convert_user_errors(), recordings.replay(forward_only):
            return call.fn(*args)

    def convert(*args: Any) -> Any:
        with _convert_user_errors():
            return call.convert(*args) if call.convert else args

    def program(*values: Any) -> list[Any]:
        given = {
            path: checkpoint_name(value, NARROWED) if _is_rounded(array, value.dtype) else value
            for (path, array), value in zip(arrays.items(), values, strict=True)
        }
        args = rebuild(call.args, given.get)
        traced = dataclasses.replace(call, fn=call_user_function, args=args, convert=call.convert and convert)
        leaves = differentiate(traced) if is_one_pass else observe(traced)
        names.update((path, leaf.name) for path, leaf in leaves.items() if _is_numeric(leaf.value))
        return [_require_jax_type(leaves[path].value) for path in names]

    rebuild(call.args, collect)
    # One forward pass serves outputs and gradients, but a custom_vjp's forward rule need not be its function.
    plain = dataclasses.replace(call, grad=False)
    is_one_pass = call.grad and not has_custom_vjp(
        _make_jaxpr(plain, recordings, integers, forward_only=True)[0]
    )
    try:
        return jax.make_jaxpr(program)(*arrays.values()), arrays, names
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, CannotUndo) as error:
        # A custom derivative runs outside the function's own call.
        raise Untraceable(first_line(error)) from None


def _require_jax_type(array: Any) -> Any:
    try:
        jax.typeof(array)
    except (TypeError, ValueError):
        raise Untraceable(f"JAX has no arrays like this {type(array).__name__} of {array.dtype}") from None
    return array


def _is_rounded(array: Any, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return is_inexact(dtype) and dtype != array.dtype and not np.array_equal(array.astype(dtype), array)


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) and holds_numbers(leaf)
