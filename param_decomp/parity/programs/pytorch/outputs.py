"""What a PyTorch call returns, in containers that JAX knows."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax


class Fields(dict[str, Any]):
    """A dict that also gives its values by attribute and by position, as a `ModelOutput` does."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model's output has no {name!r}, but only {', '.join(self)}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


def _flatten_fields(fields: Fields) -> tuple[Iterable[tuple[Any, Any]], tuple[str, ...]]:
    return [(jax.tree_util.DictKey(key), value) for key, value in fields.items()], tuple(fields)


jax.tree_util.register_pytree_with_keys(
    Fields, _flatten_fields, lambda keys, xs: Fields(zip(keys, xs, strict=True))
)


def plain_containers(returned: Any) -> Any:
    """Convert a `ModelOutput` to `Fields`, any other mapping to a dict, and one of `torch.return_types` to a
    tuple.
    """
    if isinstance(returned, Mapping):
        kind = Fields if hasattr(returned, "to_tuple") else dict
        return kind({key: plain_containers(value) for key, value in returned.items()})
    if isinstance(returned, list):
        return list(map(plain_containers, returned))
    if isinstance(returned, tuple) and not hasattr(returned, "_fields"):
        return tuple(map(plain_containers, returned))
    return returned
