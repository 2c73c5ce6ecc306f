"""A model's weights: their names, a copy of the model that has others, and proof that it uses those."""

import collections
import copy
import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .tensors import is_dense, reads_only_shapes, tensors_in


def state_of(model: Any) -> dict[str, torch.Tensor]:
    """Return the tensors of a model's `state_dict`, under all their names.

    A hook may detach or clone them. The model's own tensor then stands in the place of what the hook made.
    """
    if not isinstance(model, nn.Module):
        return {}
    own = dict(model.named_buffers(remove_duplicate=False)) | dict(
        model.named_parameters(remove_duplicate=False)
    )
    known = set(own.values())

    def source(name: str, entry: torch.Tensor) -> torch.Tensor:
        if entry in known or not is_dense(entry):
            return entry
        if name in own and _are_equal(own[name], entry):
            return own[name]
        found = [x for x in known if is_dense(x) and x.dtype == entry.dtype and x.is_set_to(entry)]
        found = found or [x for x in known if _are_equal(x, entry)]
        return found[0] if len(found) == 1 else entry

    state = model.state_dict(keep_vars=True)
    return {name: source(name, x) for name, x in state.items() if isinstance(x, torch.Tensor)}


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return is_dense(a) and (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(a.cpu(), b.cpu())


def first_names(state: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Map each name of a weight to its first. The name that it had before `torch.compile` counts too."""
    first = {x: name for name, x in reversed(list(state.items()))}
    names = {name: first[x] for name, x in state.items()}
    return names | {
        plain: names[name] for name in names if (plain := name.replace("_orig_mod.", "")) not in names
    }


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    """Return the tensors of a model's `state_dict`. One that has several names stands under the first."""
    state = state_of(model)
    return {name: state[name] for name in first_names(state).values()}


def is_buffer(weight: torch.Tensor) -> bool:
    return not isinstance(weight, nn.Parameter)


def copy_model(model: Any, weights: Mapping[torch.Tensor, torch.Tensor], are_others: bool) -> Any:
    """Deep-copy a model to the CPU, with new tensors for these weights. What was tied stays tied.

    If those `are_others` in value, a tensor that shares a weight's memory and cannot follow it is not copied.
    `OriginalsGuard` then refuses to read it.
    """
    if not isinstance(model, nn.Module):
        return model
    copies: dict[int, Any] = {id(old): new for old, new in weights.items()}
    owners = collections.defaultdict(list)
    for old in weights:
        owners[_memory(old)].append(old)
    for x in tensors_in([vars(module) for module in model.modules()]):
        if id(x) in copies:
            continue
        views = [view for old in owners[_memory(x)] if (view := _same_view(x, old, weights[old])) is not None]
        if not views and are_others and owners[_memory(x)]:
            copies[id(x)] = x
        else:
            new = views[0] if views else x.detach().to("cpu", copy=True)
            copies[id(x)] = new if is_buffer(x) else nn.Parameter(new, x.requires_grad)
    copied = copy.deepcopy(model, copies)
    for module in model.modules():
        if (twin := copies.get(id(module))) is None:
            continue
        if compiled := vars(module).get("_compiled_call_impl"):  # `Module.compile` is lost in a copy.
            vars(twin)["_compiled_call_impl"] = compiled
        for holder in (vars(twin), *(x for x in vars(twin).values() if isinstance(x, dict))):
            for key, x in holder.items():
                if (
                    isinstance(x, types.FunctionType | types.MethodType)
                    and (bound := _rebind(x, copies)) != x
                ):
                    holder[key] = bound
    return copied


def _memory(tensor: torch.Tensor) -> object:
    """Return a key that is the same for tensors that share their memory."""
    return tensor.untyped_storage() if is_dense(tensor) else id(tensor)


def _same_view(view: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
    """Make of a new weight the view that a module keeps of the old one, such as its transpose."""
    start = view.storage_offset() - old.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    if view.dtype != old.dtype or not old.is_contiguous() or not 0 <= start <= last < old.numel():
        return None
    return (new if view.requires_grad else new.detach()).as_strided(view.shape, view.stride(), start)


def _rebind(value: Any, copies: dict[int, Any]) -> Any:
    """Point a function's closure at the copies of modules and tensors, which `deepcopy` does not.

    A decorated or compiled `forward` is such a function.
    """
    if isinstance(value, nn.Module | torch.Tensor):
        return copies.get(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebind(value.__func__, copies), _rebind(value.__self__, copies))
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return value
    if id(value) in copies:
        return copies[id(value)]
    copies[id(value)] = value  # A function may be in its own closure.
    cells = tuple(_rebind_cell(cell, copies) for cell in value.__closure__)
    if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
        made = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        made.__kwdefaults__ = value.__kwdefaults__
        functools.update_wrapper(made, value)
        made.__dict__ = {key: _rebind(x, copies) for key, x in vars(value).items()}
        copies[id(value)] = made
    return copies[id(value)]


def _rebind_cell(cell: types.CellType, copies: dict[int, Any]) -> types.CellType:
    try:
        old = cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return cell
    new = _rebind(old, copies)
    return cell if new is old or (isinstance(old, types.MethodType) and new == old) else types.CellType(new)


def require_replaced(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """Refuse a copy of a model whose `state_dict` does not have these very tensors."""
    found = state_of(model)
    kept = [name for name, x in weights.items() if found[name].data_ptr() != x.data_ptr()]
    scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    if kept and any(map(state_of, scripted)):
        raise TypeError(
            "This model keeps its own weights when it is copied, as TorchScript does, so apply cannot give "
            "it others. Wrap the module from before it was scripted, or call the program without weights."
        )
    if kept:
        raise TypeError(
            f"apply cannot replace {kept[0]}: the model's state_dict computes it, in a hook or for a "
            "quantised layer, and it is none of the model's own tensors. Call the program without weights."
        )


class OriginalsGuard(TorchDispatchMode):
    """Refuses any operation that reads one of these weights, since the call was given others."""

    def __init__(self, originals: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = {_memory(x): name for name, x in originals.items()}
        self._refusal: TypeError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off already, and turning it off for each operation takes time.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = tensors_in((args[reads_only_shapes(op.overloadpacket.__name__) :], kwargs))
        if names := [self._names[key] for key in map(_memory, read) if key in self._names]:
            self._refusal = TypeError(
                f"The call reaches the original model's {names[0]} through a closure or a global, so it "
                "would not use the weights given to apply. Use the model that `call` is given."
            )
            raise self._refusal
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if self._refusal:  # The model may have caught it, and TorchScript turns it into another.
            raise self._refusal from None
