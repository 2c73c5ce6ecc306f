"""A `Namespace`: another version of some modules, which can stand in for the present ones in this process.

Its modules are in `sys.modules`, under their own names, only while it is active. Each has an `__import__` of
its own too, for the code that runs later, such as a backward rule.
"""

import builtins
import contextlib
import importlib
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

FRAMEWORK = __name__.rpartition(".revisions")[0]

SearchPath = Callable[[str], Sequence[Path] | None]
"""Gives the folders in which to look for a top-level module, or None for one that all versions share."""

namespaces: list["Namespace"] = []
"""Every one that this process has made."""
# The last is active, and None stands for the present modules.
_stack: list["Namespace | None"] = [None]
_lock = threading.RLock()


class Namespace:
    """`label` names it in messages. `released` are the top-level modules of a library's other release."""

    def __init__(self, label: str, search_path: SearchPath, released: frozenset[str] = frozenset()) -> None:
        self.label, self.released, self._search_path = label, released, search_path
        self.builtins = vars(builtins) | {"__import__": self._import}
        self._folders: dict[str, Sequence[Path] | None] = {}
        self._modules: dict[str, ModuleType] = {}
        self._added_paths: list[str] = []
        # What it has displaced, while it is active.
        self._present_modules: dict[str, ModuleType] = {}
        self._present_path: list[str] = []
        namespaces.append(self)

    def owns(self, name: str) -> bool:
        """Return whether it has its own version of a module, or would have if that existed."""
        top = name.partition(".")[0]
        if top not in self._folders:
            is_shared = top in sys.stdlib_module_names or top == "__main__"
            folders = None if is_shared else self._search_path(top)
            # A name that nothing provides may be found later, once `sys.path` has grown.
            if folders is None and top not in sys.modules:
                return False
            self._folders[top] = folders
        return self._folders[top] is not None and not f"{name}.".startswith(f"{FRAMEWORK}.")

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Find one of its modules, for `sys.meta_path`. No later finder may supply the present one."""
        if not self.owns(name):
            return None
        spec = PathFinder.find_spec(name, path or [str(folder) for folder in self._folders.get(name) or ()])
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r} at {self.label}", name=name)
        if spec.submodule_search_locations is not None:  # A namespace package's would follow `sys.path`.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        __tracebackhide__ = True
        is_own = level > 0 or self.owns(name) or self.owns(name.partition(".")[0])
        # A shared library must not bind our modules for good, just because it was first imported from here.
        context = activate(self if is_own else None)
        with contextlib.nullcontext() if name in sys.modules and not is_own else context:
            return builtins.__import__(name, globals, locals, fromlist, level)

    def _own_in_sys_modules(self) -> dict[str, ModuleType]:
        return {name: module for name, module in list(sys.modules.items()) if self.owns(name)}

    def _swap_in(self) -> None:
        self._present_modules, self._present_path = self._own_in_sys_modules(), list(sys.path)
        for name in self._present_modules:
            del sys.modules[name]
        sys.modules.update(self._modules)
        sys.path[:0] = self._added_paths
        sys.meta_path.insert(0, self)

    def _swap_out(self) -> None:
        sys.meta_path.remove(self)
        self._modules = self._own_in_sys_modules()
        for name in self._modules:
            del sys.modules[name]
        sys.modules.update(self._present_modules)
        self._added_paths = [entry for entry in sys.path if entry not in self._present_path]
        sys.path[:] = self._present_path


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, namespace: Namespace) -> None:
        super().__init__(name, path)
        self._namespace = namespace

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        vars(module)["__builtins__"] = self._namespace.builtins
        parent, _, child = FRAMEWORK.rpartition(".")
        if module.__name__ == parent:
            vars(module)[child] = sys.modules[FRAMEWORK]
        super().exec_module(module)


@contextlib.contextmanager
def activate(namespace: Namespace | None) -> Iterator[None]:
    """A context in which every import gives a namespace's modules, or for None the present ones."""

    def change(edit: Callable[[], object]) -> None:
        # The lock is not held in between, since the code may wait for a host callback that imports.
        with _lock:
            before = _stack[-1]
            edit()
            if before is not (after := _stack[-1]):
                if before:
                    before._swap_out()
                if after:
                    after._swap_in()

    change(lambda: _stack.append(namespace))
    try:
        yield
    finally:
        change(lambda: _stack.pop(max(i for i, each in enumerate(_stack) if each is namespace)))


def module_in(namespace: Namespace | None, name: str) -> ModuleType | None:
    """Return a namespace's own version of a module, or for None the present one, if it has been imported."""
    active = _stack[-1]
    if active and active.owns(name):
        if namespace is active:
            return sys.modules.get(name)
        return (namespace._modules if namespace else active._present_modules).get(name)
    return (namespace._modules if namespace else sys.modules).get(name)


def import_in(namespace: Namespace | None, name: str) -> ModuleType:
    """Import a namespace's version of a module."""
    __tracebackhide__ = True
    with activate(namespace):
        return importlib.import_module(name)


def present_locations(top: str) -> list[Path]:
    """Return the file or the folders of a top-level module as it is now, without importing it."""
    if top in sys.modules:
        spec = vars(sys.modules[top]).get("__spec__") if isinstance(sys.modules[top], ModuleType) else None
    else:
        finders = (finder for finder in sys.meta_path if not isinstance(finder, Namespace))
        spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return [Path(place).parent.resolve() / Path(place).name for place in places if place]


def is_installed(path: Path) -> bool:
    """Return whether a path lies among the installed packages or in the standard library."""
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
