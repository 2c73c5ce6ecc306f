"""Reading from a step's jaxpr which of its arguments it never offers for donation."""

from collections.abc import Callable
from typing import Any

import jax

from ..comparison.trees import Path, flatten, rebuild
from .jax_internals import jaxpr_and_consts, sub_programs

_NOT_DONATED = (
    "the step does not donate it; use jax.jit(donate_argnums=...), nnx.jit(donate_argnums=...) or "
    'equinox.filter_jit(donate="all-except-first")'
)
_NESTED = "only an inner jit donates it, and JAX heeds the outermost alone; put donate_argnums there"
_UNUSED = "the step does not use it, so jit drops it; remove it, or pass keep_unused=True"


def reasons_not_donated(step: Callable[..., Any], args: tuple[Any, ...]) -> dict[Path, str]:
    """Return a reason for each array that the step does not offer for donation.

    The result is empty if the step cannot be traced.
    """
    arrays: dict[Path, Any] = {}
    rebuild(args, lambda path, leaf: arrays.setdefault(path, leaf) if isinstance(leaf, jax.Array) else leaf)

    def run(*values: Any) -> list[Any]:
        given = dict(zip(arrays, values, strict=True))
        result = step(*rebuild(args, lambda path, leaf: given.get(path, leaf)))
        return [leaf.value for leaf in flatten(result).values() if isinstance(leaf.value, jax.Array)]

    try:
        jaxpr = jaxpr_and_consts(jax.make_jaxpr(run)(*arrays.values()))[0]
    except Exception:  # The user's step has just run, so it is tracers that it refuses.
        return {}
    reasons = {path: _reason(jaxpr, var) for path, var in zip(arrays, jaxpr.invars, strict=True)}
    return {path: reason for path, reason in reasons.items() if reason}


def _reason(jaxpr: Any, var: Any) -> str | None:
    calls = _jit_calls(jaxpr, var)
    offered = [(inner, parameter) for donated, inner, parameter in calls if donated]
    if not offered:
        return (
            _NESTED if any(_is_donated(inner, parameter) for _, inner, parameter in calls) else _NOT_DONATED
        )
    return None if any(_is_used(inner, parameter) for inner, parameter in offered) else _UNUSED


def _jit_calls(jaxpr: Any, var: Any) -> list[tuple[bool, Any, Any]]:
    """Return, for each jit that takes `var`, whether it donates it, its program, and the parameter there."""
    return [
        (eqn.params["donated_invars"][index], inner, inner.invars[index])
        for eqn in jaxpr.eqns
        if "donated_invars" in eqn.params
        for inner, _ in map(jaxpr_and_consts, sub_programs(eqn))
        for index, operand in enumerate(eqn.invars)
        if operand is var
    ]


def _is_donated(jaxpr: Any, var: Any) -> bool:
    return any(donated or _is_donated(inner, v) for donated, inner, v in _jit_calls(jaxpr, var))


def _is_used(jaxpr: Any, var: Any) -> bool:
    return any(use is var for uses in (jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns)) for use in uses)
