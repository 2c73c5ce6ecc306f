"""Wrapping a suite's assertions, and the functions by which an array gets into NumPy.

Each is wrapped as soon as its module is imported, before a test can bind it to a name of its own. This
module imports neither JAX nor NumPy, which a conftest.py may still want to set up.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

import pytest
import wrapt

from .forms import FORMS, Form, Sides, read_approx
from .sites import Route, current_frames, is_ours

_CONVERSIONS = {
    "numpy": ("array", "asarray", "asanyarray", "ascontiguousarray"),
    "torch": ("Tensor.numpy", "Tensor.tolist", "Tensor.item", "Tensor.__float__"),
}


class Observer(Protocol):
    """Is told what a suite does. Whatever a method raises is dropped."""

    def on_import(self) -> None: ...

    def on_conversion(self, source: Any, result: Any) -> None: ...

    def on_load(self, file: Any, result: Any) -> None: ...

    def on_assertion(self, read: Callable[[], Sides], route: Route, answer: Any) -> None: ...

    def pause(self) -> contextlib.AbstractContextManager[Any]: ...


class _Wrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Stands in for a function. It is pickled and copied by name, as the function is."""

    _self_path = ""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pkgutil.resolve_name, (self._self_path,)

    def __copy__(self) -> "_Wrapper":
        return self

    def __deepcopy__(self, memo: Any) -> "_Wrapper":
        return self


def wrap(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Put a wrapper in the style of `wrapt` around a module's function, or a method of one of its classes."""
    wrapt.wrap_object(module, name, _Wrapper, (wrapper,))._self_path = f"{module.__name__}:{name}"


class Hooks(threading.local):
    """Tells an observer of assertions and conversions, but not of those that they make themselves."""

    is_nested = False

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def install(self) -> None:
        for form in FORMS:
            self._wrap_on_import(form.module, form.name, functools.partial(self._assert, form))
        for module, names in _CONVERSIONS.items():
            for name in names:
                self._wrap_on_import(module, name, self._convert)
        self._wrap_on_import("numpy", "load", self._load)
        self._wrap_on_import("numpy.lib.npyio", "NpzFile.__getitem__", self._load)
        for module in ("jax", "torch"):
            wrapt.register_post_import_hook(lambda _: self._tell(self._observer.on_import), module)
        base: type[Any] = type(pytest.approx([0.0])).__mro__[1]
        for kind in base.__subclasses__():
            wrapt.wrap_function_wrapper(kind, "__eq__", self._compare_with_approx)
        wrap(pytest, "approx", self._make_approx)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        earlier, self.is_nested = self.is_nested, True
        try:
            yield
        finally:
            self.is_nested = earlier

    def _wrap_on_import(self, module: str, name: str, wrapper: Callable[..., Any]) -> None:
        def on_import(found: ModuleType) -> None:
            with contextlib.suppress(AttributeError):  # Another release of the library may lack it.
                wrap(found, name, wrapper)

        wrapt.register_post_import_hook(on_import, module)

    def _tell(self, method: Callable[..., None], *args: Any) -> None:
        with self.nested(), contextlib.suppress(Exception):
            method(*args)

    def _convert(self, convert: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = convert(*args, **kwargs)
        source = args[0] if instance is None and args else instance
        # This is on the path of every `np.asarray`, and most are given NumPy's own arrays.
        if type(source) is not type(result) and not self.is_nested:
            self._tell(self._observer.on_conversion, source, result)
        return result

    def _load(self, load: Any, archive: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = load(*args, **kwargs)
        self._tell(
            self._observer.on_load,
            archive.zip.filename if archive is not None else args[0] if args else kwargs["file"],
            result,
        )
        return result

    def _assert(self, form: Form, check: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self.is_nested or is_ours(sys._getframe(1).f_code):
            return check(*args, **kwargs)
        frames = current_frames()
        route = Route(frames, frames, _positional(form.read), form.is_predicate)
        return self._observe(
            functools.partial(check, *args, **kwargs), lambda: form.read(*args, **kwargs), route
        )

    def _make_approx(self, make: Any, _: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        approx = make(*args, **kwargs)
        approx.parity_made = args, kwargs, current_frames()
        return approx

    def _compare_with_approx(self, compare: Any, approx: Any, args: Any, _: Any) -> Any:
        __tracebackhide__ = True
        if self.is_nested or not hasattr(approx, "parity_made"):
            return compare(*args)
        given, keywords, frames = approx.parity_made
        route = Route(current_frames(), frames, _positional(read_approx)[1:], is_predicate=True)
        return self._observe(
            functools.partial(compare, *args), lambda: read_approx(*args, *given, **keywords), route
        )

    def _observe(self, check: Callable[[], Any], read: Callable[[], Sides], route: Route) -> Any:
        __tracebackhide__ = True
        try:
            with self.nested(), self._observer.pause():
                result = check()
        except AssertionError:
            self._tell(self._observer.on_assertion, read, route, False)
            raise
        self._tell(self._observer.on_assertion, read, route, result if route.is_predicate else True)
        return result


@functools.cache
def _positional(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))
