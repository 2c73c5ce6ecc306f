"""The one module that tells JAX versions apart. It looks at what an object has, never at a version number."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

_CALLED = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "composite": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "custom_partitioning": "call",
}


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and the values of its constants, whether it came open or closed."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def sub_programs(eqn: Any) -> list[Any]:
    """Every jaxpr among an equation's parameters, opened."""

    def within(value: Any) -> Iterator[Any]:
        if hasattr(value, "eqns"):
            yield opened(value)[0]
        elif isinstance(value, tuple | list):
            for item in value:
                yield from within(item)

    return list(within(list(eqn.params.values())))


def called(eqn: Any) -> tuple[Any, slice | list[int]] | None:
    """For an equation that only calls a jaxpr: that jaxpr, and which operands it takes."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLED and hasattr(params.get(_CALLED[name]), "eqns"):
        return params[_CALLED[name]], slice(None)
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        taken = [*range(start, start + lengths.solve), *range(sum(lengths), len(eqn.invars))]
        return params["jaxprs"].solve, taken
    return None


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(params: Mapping[str, Any]) -> frozenset[Any]:
    """The mesh axes that a shard_map makes manual."""
    return frozenset(params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"])


def bind(primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Apply a primitive with an equation's parameters."""
    prepared = primitive.get_bind_params(params)
    functions, keywords = prepared if isinstance(prepared, tuple) else ((), prepared)
    results = primitive.bind(*functions, *operands, **keywords)
    return list(results) if primitive.multiple_results else [results]


@functools.cache
def known_options(*wanted: tuple[str, Any]) -> dict[str, Any]:
    """Those of the wanted compiler options that this jaxlib accepts."""
    lowered = jax.jit(lambda: ()).lower()
    try:
        lowered.compile(compiler_options=dict(wanted))
    except jax.errors.JaxRuntimeError:
        if len(wanted) == 1:
            return {}
        return {name: value for option in wanted for name, value in known_options(option).items()}
    return dict(wanted)
