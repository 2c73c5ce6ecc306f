"""`TiedWeights`: a model's weights, where some have more than one name."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

_Layout = tuple[tuple[str, ...], tuple[tuple[str, str], ...]]


class TiedWeights(dict[str, Any]):
    """A dict that holds each weight once, under its first name, and answers to its other names too.

    JAX sees one leaf for a tied weight, so its gradient sums over all its uses, as in PyTorch.
    """

    def __init__(self, entries: Any = (), first_names: Mapping[str, str] | None = None) -> None:
        super().__init__(entries)
        self._first_names = dict(first_names or {})

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._first_names.get(name, name))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(self._first_names.get(name, name), value)

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self._first_names.get(name, name))

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TiedWeights, (dict(self), self._first_names)

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._first_names.get(name, name), default)

    def update(self, other: Any = (), /, **more: Any) -> None:
        for name, value in dict(other, **more).items():
            self[name] = value

    def copy(self) -> "TiedWeights":
        return TiedWeights(self, self._first_names)


def _flatten(weights: TiedWeights) -> tuple[Iterable[tuple[Any, Any]], _Layout]:
    """The leaves are sorted by name, as a plain dict's are."""
    leaves = [(jax.tree_util.DictKey(name), weights[name]) for name in sorted(weights)]
    return leaves, (tuple(weights), tuple(weights._first_names.items()))


def _unflatten(layout: _Layout, leaves: Iterable[Any]) -> TiedWeights:
    names, first_names = layout
    values = dict(zip(sorted(names), leaves, strict=True))
    return TiedWeights({name: values[name] for name in names}, dict(first_names))


jax.tree_util.register_pytree_with_keys(TiedWeights, _flatten, _unflatten)
