"""What can be said of two trees that share no path, such as a port's parameters and its checkpoint."""

import collections
import contextlib

import jax.numpy as jnp
import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport, Report
from .host import Unreadable, to_host
from .tolerances import is_inexact
from .trees import Leaves, signature
from .weight_hashes import Catalogue, WeightMatch

# With this many leaves or fewer, the plain list of what is missing and extra says enough.
_FEW = 2


def match_by_value(actual: Leaves, expected: Leaves) -> Report | None:
    """Report which expected array lies where. Returns None if the trees share a path, or no values."""
    if not actual.keys().isdisjoint(expected) or len(actual) + len(expected) <= _FEW:
        return None
    ours, theirs = _floats(actual), _floats(expected)
    dtypes = {array.dtype for array in (*ours.values(), *theirs.values())}
    narrowest = max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps), default=np.dtype(np.float32))
    with np.errstate(over="ignore"):
        catalogue = Catalogue.of({name: x.astype(narrowest, copy=False) for name, x in theirs.items()})
        finds = {name: catalogue.find(x.astype(narrowest, copy=False)) for name, x in ours.items()}
    holders: dict[str, list[tuple[str, WeightMatch]]] = collections.defaultdict(list)
    for name, some in finds.items():
        for find in some:
            holders[find.name].append((name, find))
    if not holders:
        return None

    matches, faults = [], []
    for name in catalogue.hashes:
        places = [_place(holder, ours[holder], find, theirs[name]) for holder, find in holders.get(name, ())]
        if not places:
            faults.append(Finding(Kind.ARRAY_NOT_FOUND, name=name, signature=signature(theirs[name])))
        elif any(not find.axes for _, find in holders[name]) or sum(f.share for _, f in holders[name]) >= 2:
            faults.append(Finding(Kind.ARRAY_MISPLACED, name=name, places=places))
        else:
            matches.append((name, places))
    for name in (name for name, some in finds.items() if not some and _varies(ours[name])):
        faults.append(Finding(Kind.ARRAY_UNEXPECTED, name=name, signature=signature(ours[name])))
    heading = Finding(Kind.NO_SHARED_PATH, matched=len(holders), total=len(catalogue.hashes))
    notes = [Finding(Kind.MATCHES_BY_VALUE, matches=matches)] if matches else []
    if unsought := len(expected) - len(catalogue.hashes):
        notes.append(Finding(Kind.NO_MATCH_SOUGHT, count=unsought))
    if len(dtypes) > 1:
        notes.append(Finding(Kind.MATCHED_AFTER_ROUNDING, dtype=str(narrowest)))
    return Report((LeafReport.broken((), "the tree", heading, *faults),), tuple(notes))


def _floats(leaves: Leaves) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in leaves.values():
        with contextlib.suppress(Unreadable):
            host = to_host(value)
            if isinstance(host, np.ndarray) and is_inexact(host.dtype) and host.dtype.kind != "c":
                arrays[name] = host
    return arrays


def _varies(array: np.ndarray) -> bool:
    return bool(array.size and (array != array.flat[0]).any())


def _place(name: str, array: np.ndarray, find: WeightMatch, weight: np.ndarray) -> str:
    if not find.axes:
        return f"{name}, with its rows and columns broken up, as by a reshape in place of a transpose"
    ways = []
    if array.size != weight.size:
        ways.append("as a part" if array.size > weight.size and find.share == 1 else "in part")
    if weight.ndim == 2 and min(weight.shape) > 1:
        # The two axes keep their order unless the first ends up last, or the second anywhere else.
        own, axis = next(iter(find.axes.items()))
        if (own == 0) == (axis == array.ndim - 1):
            ways.append("transposed")
    elif array.size == weight.size and array.shape != weight.shape:
        ways.append(f"as {list(array.shape)}")
    return ", ".join([name, *ways])
