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

from . import jax_internals

# jax.numpy's own functions are jitted too. Most are shorter than this, and not worth a loop.
_LEAST_EQUATIONS = 32
# Operands that change from call to call are copied into a stack. This is 64 MiB of float32:
# room for batches, and none for a model's weights.
_MOST_STACKED = 1 << 24


class ScanEquation(NamedTuple):
    """A jaxpr that stands in for several equations."""

    jaxpr: Any
    invars: list[Any]
    outvars: list[Any]


@dataclasses.dataclass
class _Chain:
    """Calls that feed each other, and the equations that must wait until all of them have run."""

    calls: list[Any]
    results: set[Any]  # Of the calls, and of whatever waits for them.
    waiting: list[Any] = dataclasses.field(default_factory=list)

    def dependent_operands(self, eqn: Any) -> list[int]:
        return [
            i
            for i, atom in enumerate(eqn.invars)
            if not jax_internals.is_literal(atom) and atom in self.results
        ]

    def is_continued_by(self, eqn: Any) -> bool:
        if _callee(eqn) is not _callee(self.calls[0]):
            return False
        wiring = _carried_operands(self.calls[-1], eqn)
        is_regular = len(self.calls) == 1 or wiring == _carried_operands(*self.calls[:2])
        return bool(wiring) and is_regular and list(wiring) == self.dependent_operands(eqn)


def roll_repeated_calls(jaxpr: Any) -> Iterator[Any]:
    """Yield an open jaxpr's equations in a valid order, with one `ScanEquation` for each chain of calls."""
    atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
    return _schedule(jaxpr.eqns, collections.Counter(a for a in atoms if not jax_internals.is_literal(a)))


def _schedule(eqns: Sequence[Any], reads: collections.Counter[Any]) -> Iterator[Any]:
    counts = collections.Counter(id(callee) for callee in map(_callee, eqns) if callee is not None)
    chain: _Chain | None = None
    for eqn in eqns:
        if chain and chain.is_continued_by(eqn):
            chain.calls.append(eqn)
        elif counts[id(_callee(eqn))] > 1:
            yield from _chain_equations(chain, reads)
            chain = _Chain([eqn], set())
        elif chain and chain.dependent_operands(eqn):
            chain.waiting.append(eqn)
        else:
            yield eqn
            continue
        chain.results.update(eqn.outvars)
    yield from _chain_equations(chain, reads)


def _chain_equations(chain: _Chain | None, reads: collections.Counter[Any]) -> list[Any]:
    if chain is None:
        return []
    scan = _as_scan(chain.calls, reads) if len(chain.calls) > 1 else None
    return [*([scan] if scan else chain.calls), *chain.waiting]


def _callee(eqn: Any) -> Any:
    call = jax_internals.called_jaxpr(eqn) if eqn.primitive.name == "jit" else None
    return call[0] if call and _length(call[0]) >= _LEAST_EQUATIONS else None


def _length(jaxpr: Any) -> int:
    return sum(1 + sum(map(_length, jax_internals.sub_programs(eqn))) for eqn in jaxpr.eqns)


def _carried_operands(earlier: Any, later: Any) -> dict[int, int]:
    """Map each operand of the later call that is a result of the earlier one to the index of that result."""
    results = {id(var): i for i, var in enumerate(earlier.outvars)}
    return {i: results[id(atom)] for i, atom in enumerate(later.invars) if id(atom) in results}


def _as_scan(calls: Sequence[Any], reads: collections.Counter[Any]) -> ScanEquation | None:
    """Turn the calls into one scan, which carries what each passes to the next.

    Returns None if that would copy too much.
    """
    first, wiring = calls[0], _carried_operands(*calls[:2])
    primitive = jax_internals.JaxPrimitive.of(first)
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
            made = primitive(list(given.values()), first.params)
            return {i: made[k] for i, k in wiring.items()}, [made[k] for k in kept]

        rows = dict(zip(varied, map(jnp.stack, columns), strict=True))
        carry, stacks = jax.lax.scan(body, {i: start[i] for i in wiring}, rows, length=len(calls))
        ends = {k: carry[i] for i, k in wiring.items()}
        return [ends[k] for k in last], [list(jnp.unstack(stack)) for stack in stacks]

    given = first.invars, *(operands[i] for i in varied)
    start, *columns = ([atom.aval for atom in atoms] for atoms in given)
    with primitive.context():
        jaxpr = jax.make_jaxpr(scan)(start, columns)
    return ScanEquation(
        jaxpr,
        [atom for atoms in given for atom in atoms],
        [*(results[k][-1] for k in last), *(var for k in kept for var in results[k])],
    )
