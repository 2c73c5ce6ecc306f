"""Operations as simpler ones: PyTorch's own forms, and ours where its kernels depart from those."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from .tensors import is_float, pause_recording, tensors_in

_Form = Callable[..., Any]
# A decomposition that is off by this many times the dtype's epsilon, of the largest value in play, is taken
# for another function. That is far above rounding. What stays under it is still held to the noise.
_MOST_EPSILONS = {2: 16, 4: 2**10, 8: 2**20}


def decomposition_of(op: Any) -> _Form | None:
    name = op.overloadpacket.__name__
    if name.startswith("_foreach_") and (single := getattr(torch.ops.aten, name[9:], None)):
        return functools.partial(_for_each, single)
    if own := _OWN_FORMS.get(name):
        return functools.partial(own, op)
    return decomposition_table.get(op)


def agrees(result: torch.Tensor, steps: Any, operands: Any) -> bool:
    """Return whether a decomposition has given one of its operation's results, but for rounding."""
    if not isinstance(steps, torch.Tensor) or steps.numel() != result.numel():
        return False
    steps = steps.reshape(result.shape).to(result.dtype)
    if not is_float(result) or result.element_size() == 1:
        return torch.equal(steps, result)
    floats = (
        x for x in (result, *tensors_in(operands)) if is_float(x) and x.numel() and x.element_size() > 1
    )
    largest = max((x.abs().nan_to_num(0, 0).max().item() for x in floats), default=0)
    precision = torch.finfo(result.dtype)
    allowed = _MOST_EPSILONS[precision.bits // 8] * precision.eps * largest
    return torch.allclose(steps, result, rtol=0, atol=allowed, equal_nan=True)


def _for_each(single: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Apply an operation on one tensor to lists of tensors, as an optimiser does."""
    count = next(len(x) for x in args if isinstance(x, list))
    rows = ([x[i] if isinstance(x, list) else x for x in args] for i in range(count))
    if single in (torch.ops.aten.addcmul, torch.ops.aten.addcdiv):
        return [single(*row[:3], value=row[3] if row[3:] else 1) for row in rows]
    return [single(*row, **kwargs) for row in rows]


def _masked_select(op: Any, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def _nearest(op: Any, x: torch.Tensor, *options: Any) -> torch.Tensor:
    """Learn from the kernel which element it takes for each place. That depends on the sizes and strides."""
    with pause_recording():
        numbers = torch.arange(x.shape[2:].numel()).reshape(x.shape[2:])
        numbered = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32)).copy_(numbers)
        places = op(numbered, *options)[0, 0].long()
    return x.flatten(2)[..., places]


def _linear(op: Any, x: torch.Tensor, sizes: Sequence[int], aligns_corners: bool, *scales: Any) -> Any:
    """The kernel copies an axis that keeps its length, whatever its scale."""
    kept = (
        None if old == new else scale for old, new, scale in zip(x.shape[2:], sizes, scales, strict=False)
    )
    return decomposition_table[op](x, sizes, aligns_corners, *kept)


_OWN_FORMS: dict[str, _Form] = {
    "masked_select": _masked_select,
    **{
        f"{name}{n}d": _nearest for name in ("upsample_nearest", "_upsample_nearest_exact") for n in (1, 2, 3)
    },
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
}
