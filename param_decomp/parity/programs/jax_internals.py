"""The one module that imports private JAX, or tells its versions apart.

It asks what an object has, and never for a version number. tests/test_layout.py holds the others to this.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import inspect
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, Protocol

import jax
import numpy as np
import wrapt
from jax._src import array, config, core, dispatch, pjit, source_info_util, stages
from jax._src.interpreters import ad, pxla
from jax.extend.core import Literal, Primitive

# Where JAX and Equinox wait for an array and do nothing else, as (module, function).
WAITS = frozenset(
    {
        ("jax._src.array", "_value"),
        ("jax._src.array", "block_until_ready"),
        ("jax._src.api", "block_until_ready"),
        ("jax._src.api", "try_to_block"),
        ("equinox._jit", "_call"),
    }
)
# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "xla_metadata_call": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "custom_partitioning": "call",
}


@dataclasses.dataclass(frozen=True)
class JaxPrimitive:
    """One of JAX's primitives, under the settings of the equation that used it."""

    primitive: Any
    settings: Any = dataclasses.field(compare=False)
    settings_text: str  # The settings as text, since in some versions they cannot be compared.

    @classmethod
    def of(cls, eqn: Any) -> "JaxPrimitive":
        return cls(eqn.primitive, eqn.ctx, repr(eqn.ctx))

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        prepared = self.primitive.get_bind_params(params)
        functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
        results = self.primitive.bind(*functions, *operands, **keywords)
        return list(results) if self.primitive.multiple_results else [results]

    def context(self) -> AbstractContextManager[Any]:
        return self.settings.manager  # type: ignore[no-any-return]


def jaxpr_and_consts(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Return a jaxpr and the values of its constants, whether it came open or closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_literal(atom: Any) -> bool:
    return isinstance(atom, Literal)


def is_unreduced(aval: Any) -> bool:
    """Return whether each device holds only part of a sum, under explicit sharding or in `shard_map`."""
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    return any(
        getattr(holder, "unreduced", None) for holder in (spec, getattr(aval, "manual_axis_type", None))
    )


def is_reduced(aval: Any) -> bool:
    """Return whether a value inside `shard_map` has the type whose gradient is unreduced."""
    return bool(getattr(getattr(aval, "manual_axis_type", None), "reduced", None))


def sub_programs(eqn: Any) -> list[Any]:
    """Return every jaxpr among an equation's parameters."""

    def within(value: Any) -> Iterator[Any]:
        if hasattr(value, "eqns"):
            yield value
        elif isinstance(value, tuple | list):
            for item in value:
                yield from within(item)

    return list(within(list(eqn.params.values())))


def has_custom_vjp(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name.startswith("custom_vjp") or any(map(has_custom_vjp, sub_programs(eqn)))
        for eqn in jaxpr.eqns
    )


def called_jaxpr(eqn: Any) -> tuple[Any, Sequence[int]] | None:
    """Return the jaxpr that an equation calls, and which operands it passes.

    Returns None if the equation does more than call one.
    """
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.invars)
    if name in CALLS and hasattr(params.get(CALLS[name]), "eqns"):
        return params[CALLS[name]], range(count)
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, [*range(start, start + lengths.solve), *range(sum(lengths), count)]
    if name == "cond" and _raises_for_equinox(params["branches"][-1]):
        # This is `equinox.error_if`. The function has run without raising, so it took the other branch.
        return params["branches"][0], range(1, count)
    return None


def _raises_for_equinox(branch: Any) -> bool:
    callbacks = (getattr(eqn.params.get("callback"), "callback_func", None) for eqn in branch.eqns)
    return any(getattr(callback, "__module__", None) == "equinox._errors" for callback in callbacks)


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Count a scan's constant operands, and those of its carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_options(eqn: Any) -> dict[str, Any]:
    """Return the keywords with which `jax.shard_map` makes this equation."""
    params = eqn.params
    manual = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
    specs = {key: tuple(params[key]) for key in ("in_specs", "out_specs")}
    return {
        "mesh": params["mesh"],
        "axis_names": frozenset(manual),
        "check_vma": params["check_vma"],
        **specs,
    }


def frames(eqn: Any) -> Iterator[tuple[CodeType, int, int]]:
    """Yield the code, line and instruction of each Python frame that made an equation, innermost first."""
    if traceback := eqn.source_info.traceback:
        for code, instruction in zip(*traceback.raw_frames(), strict=True):
            yield code, traceback.code_addr2line(code, instruction), instruction


@contextlib.contextmanager
def backward_rules_at_their_own_lines() -> Iterator[None]:
    """Have the equations of a `custom_vjp`'s backward rule carry its frames, and not the forward call's."""
    primitive = ad.custom_lin_p
    rules = ad.fancy_transposes if primitive in ad.fancy_transposes else ad.primitive_transposes
    transpose = rules[primitive]

    def at_its_own_lines(*args: Any, **params: Any) -> Any:
        # An equation takes the traceback of the context, and its own only if that has none.
        state, outer = source_info_util._source_info_context, source_info_util.current()
        state.context = source_info_util.new_source_info().replace(name_stack=outer.name_stack)
        try:
            return transpose(*args, **params)
        finally:
            state.context = outer

    rules[primitive] = at_its_own_lines
    try:
        yield
    finally:
        rules[primitive] = transpose


def without_refs(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Return the jaxpr with its `jax.Ref`s turned into values, and the current values of those it closes
    over.

    Each of those adds an input and an output at the end.
    """
    if not _has_refs(jaxpr):
        return jaxpr, []
    pure, _, mutations = pxla._discharge_refs(jaxpr)
    return pure, [ref[...] for ref in mutations.in_mut]


def _has_refs(jaxpr: Any) -> bool:
    return any(
        any(hasattr(atom.aval, "inner_aval") for atom in eqn.invars)
        or (eqn.primitive.name != "pallas_call" and any(map(_has_refs, sub_programs(eqn))))
        for eqn in jaxpr.eqns
    )


def target_of(name: str, params: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """Return what an operation calls, and with which keywords: an FFI target, or else its primitive."""
    if name != "ffi_call":
        return name, params
    # JAX wraps an array or a dict among the attributes, to make it hashable.
    return params["target_name"], {key: getattr(x, "val", x) for key, x in params["attributes"]}


def own_implementation(primitive: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the JAX function that a library gave its primitive, for when it is called outside `jit`."""
    return functools.partial(primitive.primitive.impl, **params)


def sparse_implementation(name: str, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the dense operations that `jax.experimental.sparse` lowers one of its primitives to."""
    module = importlib.import_module(f"jax.experimental.sparse.{name.partition('_')[0]}")
    return functools.partial(getattr(module, f"_{name}_impl"), **params)


def gamma_sampler(key: Any, shape: Any, *, log_space: bool, **others: Any) -> Any:
    """Return the rejection sampler that `random_gamma` is lowered to."""
    module = sys.modules[jax.random.gamma.__module__]
    sampler = getattr(module, "_gamma_impl_local", None) or module._gamma_impl
    return sampler(key, shape, log_space=log_space, use_vmap=True)


def expansion(primitive: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a function of the ordinary operations that a `jax.experimental.hijax` primitive stands for."""
    return functools.partial(primitive.primitive.to_lojax, **params)


def as_high_level(function: Callable[..., Any], *operands: Any) -> Any:
    """Call a function as one operation of `jax.experimental.hijax`. Its result is like its first operand."""
    hijax = private("hijax")
    base = next(
        vars(hijax)[name]
        for name in ("HiPrim", "VJPHiPrimitive", "NewstyleHiPrimitive")
        if name in vars(hijax)
    )
    types = tuple(map(jax.typeof, operands))
    members = {"in_avals": types, "out_aval": types[0], "params": {}, "expand": staticmethod(function)}
    given = (types, types[0]) if "in_avals" in inspect.signature(base).parameters else ()
    return type("HighLevel", (base,), members)(*given)(*operands)


def all_gather_invariant(value: Any, axis: str) -> Any:
    """Do an `all_gather` whose result is known to be the same on every device."""
    gather = getattr(private("lax.parallel"), "all_gather_invariant", None)
    return (gather or functools.partial(private("lax.parallel.all_gather"), to="invarying"))(value, axis)


def private(path: str) -> Any:
    """Import something that JAX does not export from one place in every version, such as `pjit.reshard`."""
    return pkgutil.resolve_name(f"jax._src.{path}")


def primitives() -> dict[str, Any]:
    """Return every primitive that this process has made so far, by name. JAX keeps no list of them."""
    return {each.name: each for each in gc.get_objects() if issubclass(type(each), Primitive)}


def interpreted_kernel(params: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the loop over its grid that a `pallas_call` becomes in interpret mode."""
    from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret

    return functools.partial(
        pallas_call_hlo_interpret, **{k: v for k, v in params.items() if k != "interpret"}
    )


def bind_gloo_to(address: str) -> None:
    """Make gloo listen at `address`.

    It would use whatever address the host's name has, and JAX has no setting for that.
    """
    bindings: Any = importlib.import_module("jaxlib._jax")
    bindings.make_gloo_tcp_collectives = functools.partial(
        bindings.make_gloo_tcp_collectives, hostname=address
    )


@dataclasses.dataclass(frozen=True, eq=False)
class EagerCall:
    """A primitive or a jitted function that ran outside any trace, with the frames that called it."""

    primitive: Any
    params: Mapping[str, Any]
    source_info: Any
    mesh: Any

    @property
    def name(self) -> str:
        """The name of the jitted function, or else of the primitive."""
        return str(self.params["name"] if self.primitive is pjit.jit_p else self.primitive.name)

    @property
    def donated(self) -> Sequence[bool]:
        return self.params.get("donated_invars", ())  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of its equations, with each loop counted once."""
        return 1 + sum(map(_count_equations, sub_programs(self)))

    @property
    def place(self) -> tuple[Any, ...]:
        """A key that is equal for calls that the same code made by the same route."""
        traceback = self.source_info.traceback
        return self.name, *(traceback.raw_frames()[1] if traceback else ())

    def __call__(self, operands: Sequence[Any]) -> list[Any]:
        """Make the call again, at its own source lines, and donate nothing."""
        params = {**self.params, "donated_invars": (False,) * len(operands)} if self.donated else self.params
        scope = source_info_util.current_name_stack() + self.source_info.name_stack
        with (
            source_info_util.user_context(self.source_info.traceback, name_stack=scope),
            jax.sharding.use_abstract_mesh(self.mesh),
        ):
            results = self.primitive.bind(*operands, **params)
        return list(results) if self.primitive.multiple_results else [results]


@functools.lru_cache(maxsize=256)
def _count_equations(jaxpr: Any) -> int:
    return sum(1 + sum(map(_count_equations, sub_programs(eqn))) for eqn in jaxpr.eqns)


class EagerWatcher(Protocol):
    """Is told what JAX does outside any trace. No method may raise."""

    def before_donation(self, arrays: Sequence[Any]) -> None: ...

    def on_call(self, call: EagerCall, operands: Sequence[Any], results: Sequence[Any]) -> None: ...

    def on_copies(self, originals: Sequence[Any], copies: Sequence[Any]) -> None: ...

    def on_compiled_call(self, results: Any) -> None: ...

    def on_read(self, array: Any) -> None: ...


class EagerWatch:
    """Shows a watcher each eager call in any thread, while `is_on`. JAX stays patched for good.

    A trace of our own would be simpler, but JAX then refuses `set_mesh` and compiled functions. So a jitted
    call is sent down the path of its primitive, which JAX's C++ cache never learns to skip. That cache is
    keyed by the switch, so that what it learns while the switch is off is not used while it is on.
    """

    def __init__(self, watcher: EagerWatcher) -> None:
        self._watcher = watcher
        self._switch: Any = config.config_ext.Config("parity_watch", False, include_in_jit_key=True)
        wrapt.wrap_function_wrapper(core.EvalTrace, "process_primitive", self._process_primitive)
        wrapt.wrap_function_wrapper(pjit, "_pjit_call_impl_python", self._call_jitted)
        wrapt.wrap_function_wrapper(dispatch, "_batched_device_put_impl", self._put_on_device)
        wrapt.wrap_function_wrapper(stages.Compiled, "__call__", self._call_compiled)
        kind: Any = array.ArrayImpl
        kind._value = property(wrapt.FunctionWrapper(kind._value.fget, self._read))

    @property
    def is_on(self) -> bool:
        return bool(self._switch.value)

    @is_on.setter
    def is_on(self, value: bool) -> None:
        self._switch.set_global(value)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Turn it off in this thread."""
        earlier = self._switch.swap_local(False)
        try:
            yield
        finally:
            self._switch.set_local(earlier)

    def _process_primitive(self, process: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self.is_on:
            return process(*args, **kwargs)
        primitive, operands, params = args
        call = EagerCall(primitive, params, source_info_util.current(), jax.sharding.get_abstract_mesh())
        with self.paused():
            if any(call.donated):
                self._watcher.before_donation(list(itertools.compress(operands, call.donated)))
            results = process(primitive, operands, params)
            self._watcher.on_call(call, operands, results if primitive.multiple_results else [results])
        return results

    def _call_jitted(self, call: Any, _: Any, args: Any, params: Any) -> Any:
        __tracebackhide__ = True
        return (pjit.jit_p.bind(*args, **params), None, None, []) if self.is_on else call(*args, **params)

    def _put_on_device(self, put: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        is_on = self.is_on
        with self.paused():
            copies = put(*args, **kwargs)
            if is_on:
                self._watcher.on_copies(args, copies)
        return copies

    def _call_compiled(self, call: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        results = call(*args, **kwargs)
        if self.is_on:
            self._watcher.on_compiled_call(results)
        return results

    def _read(self, read: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self.is_on:
            self._watcher.on_read(args[0])
        return read(*args, **kwargs)


def is_concrete(value: Any) -> bool:
    """Return whether a value is a JAX array with data, which typed keys are too."""
    return isinstance(value, jax.Array) and not isinstance(value, core.Tracer)


def alias(value: Any) -> Any:
    """Return another array on the same buffers, so that holding it does not keep the first alive."""
    if not isinstance(value.dtype, np.dtype):
        return type(value)(value._impl, alias(value._base_array))
    return array.ArrayImpl(value.aval, value.sharding, value._arrays, value._committed, _skip_checks=True)


@functools.cache
def known_options(*wanted: tuple[str, Any]) -> dict[str, Any]:
    """Return those of the wanted compiler options that this jaxlib accepts."""
    lowered = jax.jit(lambda: ()).lower()
    try:
        lowered.compile(compiler_options=dict(wanted))
    except jax.errors.JaxRuntimeError:
        if len(wanted) == 1:
            return {}
        return {name: value for option in wanted for name, value in known_options(option).items()}
    return dict(wanted)
