"""Calls of one jitted function that feed each other, as the steps of a rollout do, rolled into a scan.

JAX compiles such a function once, however often it is called. A program with the calls inlined would
be compiled at the length of them all.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from . import jax_internals as versions

# jax.numpy's own functions are jitted too. They are shorter than this, and not worth a loop.
_LEAST_EQUATIONS = 32
# Operands that change from call to call are copied into a stack: batches may be, a model's weights not.
_MOST_STACKED = 1 << 24


class Rolled(NamedTuple):
    """A jaxpr that stands in for several equations."""

    jaxpr: Any
    invars: list[Any]
    outvars: list[Any]


@dataclasses.dataclass
class _Run:
    calls: list[Any]
    results: set[Any]  # Of the calls, and of whatever waits for them.
    waiting: list[Any] = dataclasses.field(default_factory=list)

    def feeds(self, eqn: Any) -> list[int]:
        return [i for i, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in self.results]

    def goes_on_with(self, eqn: Any) -> bool:
        if _callee(eqn) is not _callee(self.calls[0]):
            return False
        wiring = _wiring(self.calls[-1], eqn)
        is_regular = len(self.calls) == 1 or wiring == _wiring(*self.calls[:2])
        return bool(wiring) and is_regular and list(wiring) == self.feeds(eqn)


def rolled(jaxpr: Any) -> Iterator[Any]:
    """An open jaxpr's equations in an order that can run, with a `Rolled` for each run of calls."""
    atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
    if any(hasattr(atom.aval, "inner_aval") for atom in atoms):
        return iter(list(jaxpr.eqns))  # With refs, the order matters beyond what the operands show.
    return _scheduled(jaxpr.eqns, collections.Counter(atom for atom in atoms if isinstance(atom, Var)))


def _scheduled(eqns: Sequence[Any], reads: collections.Counter[Any]) -> Iterator[Any]:
    counts = collections.Counter(id(callee) for callee in map(_callee, eqns) if callee is not None)
    run: _Run | None = None
    for eqn in eqns:
        if run and run.goes_on_with(eqn):
            run.calls.append(eqn)
        elif counts[id(_callee(eqn))] > 1:
            yield from _ended(run, reads)
            run = _Run([eqn], set())
        elif run and run.feeds(eqn):
            run.waiting.append(eqn)
        else:
            yield eqn
            continue
        run.results.update(eqn.outvars)
    yield from _ended(run, reads)


def _ended(run: _Run | None, reads: collections.Counter[Any]) -> list[Any]:
    if run is None:
        return []
    scan = _as_scan(run.calls, reads) if len(run.calls) > 1 else None
    return [*([scan] if scan else run.calls), *run.waiting]


def _callee(eqn: Any) -> Any:
    call = versions.called(eqn) if eqn.primitive.name in ("jit", "pjit") else None
    return call[0] if call and _length(versions.opened(call[0])[0]) >= _LEAST_EQUATIONS else None


def _length(jaxpr: Any) -> int:
    return sum(1 + sum(map(_length, versions.sub_programs(eqn))) for eqn in jaxpr.eqns)


def _wiring(earlier: Any, later: Any) -> dict[int, int]:
    """For each operand of the later call that is a result of the earlier, which result."""
    results = {id(var): i for i, var in enumerate(earlier.outvars)}
    return {i: results[id(atom)] for i, atom in enumerate(later.invars) if id(atom) in results}


def _as_scan(calls: Sequence[Any], reads: collections.Counter[Any]) -> Rolled | None:
    first, wiring = calls[0], _wiring(*calls[:2])
    operands = list(zip(*(call.invars for call in calls), strict=True))
    results = list(zip(*(call.outvars for call in calls), strict=True))
    varied = [i for i, atoms in enumerate(operands) if i not in wiring and len(set(map(id, atoms))) > 1]
    if sum(atom.aval.size for i in varied for atom in operands[i]) > _MOST_STACKED:
        return None
    # A result is kept from every call unless only the next call reads it, as it does the state.
    passed_on = collections.Counter(wiring.values())
    last = [k for k, count in passed_on.items() if all(reads[var] == count for var in results[k][:-1])]
    kept = [k for k, each in enumerate(results) if k not in last and any(reads[var] for var in each)]

    def scan(start: list[Any], columns: list[list[Any]]) -> tuple[list[Any], list[list[Any]]]:
        def body(carry: dict[int, Any], row: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
            given = dict(enumerate(start)) | carry | row
            made = versions.bind(first.primitive, list(given.values()), first.params)
            return {i: made[k] for i, k in wiring.items()}, [made[k] for k in kept]

        rows = dict(zip(varied, map(jnp.stack, columns), strict=True))
        carry, stacks = jax.lax.scan(body, {i: start[i] for i in wiring}, rows, length=len(calls))
        ends = {k: carry[i] for i, k in wiring.items()}
        return [ends[k] for k in last], [list(jnp.unstack(stack)) for stack in stacks]

    given = first.invars, *(operands[i] for i in varied)
    start, *columns = ([atom.aval for atom in atoms] for atoms in given)
    with first.ctx.manager:
        jaxpr = jax.make_jaxpr(scan)(start, columns)
    return Rolled(
        jaxpr,
        [atom for atoms in given for atom in atoms],
        [*(results[k][-1] for k in last), *(var for k in kept for var in results[k])],
    )
