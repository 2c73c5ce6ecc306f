"""The array namespaces in which a noise method can run: `JAX` and `NUMPY`.

In JAX a method sees one lane, under `vmap`. In NumPy it sees all lanes at once, along a leading axis that has
length 1 where they agree. A method runs in both if it does three things: it computes with `step.compute` and
elementwise functions, it works out the size of its noise through `derive`, and it adds the noise with
`step.perturb`.
"""

import abc
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .lanes import lane_zero


class ArrayNamespace(abc.ABC):
    """The functions of `jax.numpy` or of NumPy, and the few that depend on how lanes are laid out."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        # Storing the function spares later calls this slower lookup.
        return self.__dict__.setdefault(name, getattr(self._module, name))

    @abc.abstractmethod
    def derive(self, helper: Callable[..., Any], *values: Any) -> Any:
        """Return `helper(self, *values)`, where `helper` is a module's function that sizes some noise.

        JAX jits it, so that it is traced once for each shape. NumPy gives it lane 0 alone, which is near
        enough to the other lanes to size their noise.
        """

    @abc.abstractmethod
    def may_hold(self, test: Callable[[], Any]) -> bool:
        """Return False if `test()` is known to be false everywhere, so that a rare term can be skipped.

        JAX's values are not known while it traces, so it never calls `test`.
        """

    @abc.abstractmethod
    def lane_zero(self, value: Any) -> Any:
        """Return the value in the lane that has no noise."""

    @abc.abstractmethod
    def lazy_and(self, flag: Any, test: Callable[[], Any], is_costly: bool) -> Any:
        """Return `flag & test()` for two scalars. A costly test runs only if the flag is set."""


class _JaxNamespace(ArrayNamespace):
    def derive(self, helper: Callable[..., Any], *values: Any) -> Any:
        return _jit_helper(helper)(*values)

    def may_hold(self, test: Callable[[], Any]) -> bool:
        return True

    def lane_zero(self, value: Any) -> Any:
        return lane_zero(value)

    def lazy_and(self, flag: Any, test: Callable[[], Any], is_costly: bool) -> Any:
        # Under shard_map the branches of a cond could differ in type.
        if not is_costly or jax.sharding.get_abstract_mesh().manual_axes:
            return flag & test()
        return lax.cond(flag, lambda: flag & test(), lambda: flag)


class _NumpyNamespace(ArrayNamespace):
    def derive(self, helper: Callable[..., Any], *values: Any) -> Any:
        return helper(self, *[x[:1] if isinstance(x, np.ndarray) else x for x in values])

    def may_hold(self, test: Callable[[], Any]) -> bool:
        return bool(np.count_nonzero(test()))

    def lane_zero(self, value: Any) -> Any:
        return value[:1]

    def lazy_and(self, flag: Any, test: Callable[[], Any], is_costly: bool) -> Any:
        return flag and test()


JAX: ArrayNamespace = _JaxNamespace(jnp)
NUMPY: ArrayNamespace = _NumpyNamespace(np)


@functools.cache
def _jit_helper(helper: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(functools.partial(helper, JAX))
