"""`where=`: masks that say which elements to compare. The others are set to zero on both sides."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport
from .host import Unreadable, to_host
from .trees import Leaf, Leaves, Masks, Path, flatten


def masks_of(where: Any, root: Path = ()) -> Masks:
    """Collect the masks in a user's `where=`, which is one mask or a tree of them. None masks nothing."""
    __tracebackhide__ = True
    masks = {}
    for path, (name, value) in flatten(where, root, "where").items():
        masks[path] = np.array(to_host(value))
        if masks[path].dtype != bool:
            raise TypeError(
                f"{name} must be boolean, not {masks[path].dtype}. For ones and zeros, give mask != 0."
            )
    return masks


def apply_masks(leaves: Leaves, masks: Masks) -> Leaves:
    """Zero the leaves where their masks are false. A leaf that its mask does not fit stays as it is."""
    result = dict(leaves)
    for path, (name, value) in leaves.items() if masks else ():
        mask = _mask_for(path, masks)
        if mask is None:
            continue
        if not mask.ndim and not mask:
            del result[path]
        elif mask.ndim and (aligned := aligned_with(mask, getattr(value, "shape", ()))) is not None:
            result[path] = Leaf(name, _zero_outside(value, aligned))
    return result


def aligned_with(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Add axes at the mask's end, so that it broadcasts to `shape`. Returns None if it cannot."""
    fits = mask.ndim <= len(shape) and all(m in (1, n) for m, n in zip(mask.shape, shape, strict=False))
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)) if fits else None


def require_fit(expected: Leaves, masks: Masks) -> None:
    """Raise ValueError unless each mask fits some leaves, and all of those that are more than a scalar.

    It must fit in one way only. A pin's stored outputs do not come here, so its masks keep their meaning.
    """
    __tracebackhide__ = True
    for place, mask in masks.items():
        under = [leaf for path, leaf in expected.items() if path[: len(place)] == place]
        shapes = {name or "the value": tuple(getattr(value, "shape", ())) for name, value in under}
        misfits = [name for name, shape in shapes.items() if aligned_with(mask, shape) is None]
        if not under:
            raise ValueError(
                f"where= has a mask at {list(place)}, but there is no such output. A list counts as a tree, "
                "so give one mask as an array."
            )
        if name := next((n for n in misfits if shapes[n] or len(misfits) == len(shapes)), None):
            raise ValueError(
                f"A mask of shape {mask.shape} does not fit the leading axes of {name}, of shape "
                f"{shapes[name]}. Give a tree like the outputs, with None for a leaf to compare whole."
            )
        for name, shape in shapes.items():
            _require_one_fit(mask.shape, name, shape)


def _require_one_fit(mask: tuple[int, ...], name: str, shape: tuple[int, ...]) -> None:
    """Refuse a mask that fits later axes as well as the leading ones. An axis of length 1 shows intent."""
    __tracebackhide__ = True
    later = [n for n in range(1, len(shape)) if shape[n : n + len(mask)] == mask]
    if mask and 1 not in mask and later:
        others = " or ".join(str([*[1] * n, *mask]) for n in later)
        raise ValueError(
            f"A mask of shape {mask} is ambiguous for {name}, of shape {shape}: it fits more than one run of "
            f"axes. Reshape it to {[*mask, 1]} for the leading axes, or to {others} for later ones."
        )


def empty_masks(masks: Masks) -> tuple[LeafReport, ...]:
    """Fail each mask that leaves nothing. A plain False in a tree leaves a leaf out on purpose."""
    return tuple(
        LeafReport.broken(path, "where", Finding(Kind.EMPTY_MASK))
        for path, mask in masks.items()
        if not mask.any() and (mask.ndim or path in ((), ("output",)))
    )


def are_the_same(one: Masks, other: Masks) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(one[path], other[path]) for path in one)


def describe(masks: Masks) -> str | None:
    """Say how much the masks keep, in a few words."""
    kept, size = sum(int(m.sum()) for m in masks.values()), sum(m.size for m in masks.values())
    return f"{kept:,} of {size:,} positions" if masks else None


def _mask_for(path: Path, masks: Masks) -> np.ndarray | None:
    return next((masks[path[:n]] for n in range(len(path) + 1) if path[:n] in masks), None)


def _zero_outside(value: Any, mask: np.ndarray) -> Any:
    if isinstance(value, jax.core.Tracer):  # This also makes the cotangents of the masked elements zero.
        return jnp.where(mask, value, jnp.zeros_like(value)) if isinstance(value.dtype, np.dtype) else value
    try:
        host = to_host(value)
    except Unreadable:  # The comparison will say why.
        return value
    return np.where(mask, host, np.zeros((), host.dtype)) if isinstance(host, np.ndarray) else value
