"""Moving arguments from one version of the code to another.

A module carries its code with it. Handed as it is to an old function, it would run today's methods on both
sides of a check. So whatever leads to a class or function of another version is copied, with the target's in
its place. All else is shared, the arrays too.
"""

import collections
import contextlib
import copy
import enum
import fnmatch
import functools
import inspect
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..comparison.trees import is_tensor
from ..errors import RevisionError
from ..programs.notices import notices
from ..reports.findings import Finding, Kind
from .namespace import FRAMEWORK, Namespace, import_in, module_in, namespaces

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_COLLECTIONS = (list, set, collections.deque)
# What a test defines for itself has no earlier version, unless the function under test lies beside it.
_TEST_MODULES = ("test_*", "*_test", "conftest")
_HEAP_TYPE = 1 << 9  # The flag of a class that is not built into Python.


class _Parts(NamedTuple):
    """What an object refers to."""

    attributes: dict[str, Any]
    items: list[Any]

    @property
    def all(self) -> list[Any]:
        return [*self.attributes.values(), *self.items]


class Translation:
    """`value` is the given one in the classes and functions of `target`, or of the present code for None."""

    def __init__(self, value: Any, target: Namespace | None) -> None:
        __tracebackhide__ = True
        self._target = target
        self._parts: dict[int, tuple[Any, _Parts]] = {}  # Holding each object keeps its id from being reused.
        self._made: dict[int, Any] = {}
        self._filled: list[tuple[Any, Any, _Parts]] = []
        self._stale = self._find_stale(value)
        self.value = self._translate(value)

    @property
    def has_copies(self) -> bool:
        return bool(self._stale)

    def write_back(self, result: Any) -> Any:
        """Do to the originals what a call has done to the copies. Returns its result, with the originals."""
        originals = {id(self._made[key]): self._parts[key][0] for key in self._made}

        def original(node: Any) -> Any:
            return originals.get(id(node), node)

        for source, made, before in self._filled:
            after = _parts_of(made)
            names, same = after.attributes.keys(), [*map(id, after.all)] == [*map(id, before.all)]
            if not (same and names == before.attributes.keys()):
                for name in before.attributes.keys() - names:
                    object.__delattr__(source, name)
                attributes = {name: original(x) for name, x in after.attributes.items()}
                _fill(source, _Parts(attributes, [*map(original, after.items)]))

        def restore(node: Any) -> Any:
            is_plain = type(node) is tuple and id(node) not in originals
            return tuple(map(restore, node)) if is_plain else original(node)

        return restore(result) if originals else result

    def _find_stale(self, root: Any) -> set[int]:
        """Find the objects that are another version's code, and all that lead to one."""
        parents, pending, found = collections.defaultdict(list), [root], []
        while pending:
            node = pending.pop()
            if id(node) in self._parts or type(node) in _ATOMS:
                continue
            self._parts[id(node)] = node, _parts_of(node)
            if self._is_foreign(node):
                found.append(id(node))
            for child in [*self._parts[id(node)][1].all, *([] if _is_named(node) else [type(node)])]:
                parents[id(child)].append(id(node))
                pending.append(child)
        stale = set(found)
        while found:
            found += (new := set(parents[found.pop()]) - stale)
            stale |= new
        return stale

    def _is_foreign(self, node: Any) -> bool:
        if not (_is_named(node) or inspect.isfunction(node)):
            return False
        if isinstance(node, type) and any(map(self._is_foreign, node.__bases__)):
            return True
        if (home := _home_of(node)) or not self._target:
            return home is not self._target
        module = _module_name(node)
        is_test = any(fnmatch.fnmatchcase(module.rpartition(".")[2], name) for name in _TEST_MODULES)
        return self._target.owns(module) and (not is_test or module_in(self._target, module) is not None)

    def _translate(self, node: Any) -> Any:
        __tracebackhide__ = True
        if id(node) not in self._stale:
            return node
        if id(node) not in self._made:
            self._made[id(node)] = self._counterpart(node) if _is_named(node) else self._copy(node)
        return self._made[id(node)]

    def _copy(self, node: Any) -> Any:
        __tracebackhide__ = True
        kind, parts = self._translate(type(node)), self._parts[id(node)][1]
        if isinstance(node, enum.Enum):
            if node.name not in kind.__members__:
                raise self._refusal(f"{kind.__name__}.{node.name}, which does not exist")
            return kind[node.name]
        if isinstance(
            node, tuple | frozenset | functools.partial | types.MethodType | jax.tree_util.PyTreeDef
        ):
            return _rebuild(node, kind, [*map(self._translate, parts.items)])
        if inspect.isfunction(node):
            return self._copy_function(node)
        try:
            made = self._made[id(node)] = _allocate(node, kind)
        except TypeError:
            raise self._refusal(
                f"a {kind.__name__} around code of the project, which cannot be rebuilt around the code"
            ) from None
        if kind is not type(node) and _constructor(kind) != _constructor(type(node)):
            _note_constructor(kind)
        attributes = {name: self._translate(x) for name, x in parts.attributes.items()}
        _fill(made, _Parts(attributes, [*map(self._translate, parts.items)]))
        self._filled.append((node, made, _parts_of(made)))
        return made

    def _counterpart(self, node: Any) -> Any:
        """Look up the target's module, class or function of the same name."""
        __tracebackhide__ = True
        module, name = _module_name(node), _name_in(_home_of(node), node)
        name = node.__qualname__ if name is None else name
        found = _look_up(self._module(module), name)
        if found is node or (found is None and "<locals>" in name):
            raise self._refusal(
                f"{module}.{name}, which builds on another version's code and cannot be found"
            )
        if found is None:
            raise self._refusal(f"{module}.{name}, which does not exist")
        return found

    def _copy_function(self, function: Any) -> Any:
        """Make a closure anew. One of another version takes the target's code of the same name."""
        __tracebackhide__ = True
        code, scope = function.__code__, function.__globals__
        if self._is_foreign(function):
            module, name = _module_name(function), code.co_qualname
            # The values that it has captured came from the present release, and so would its results.
            if self._target and module.partition(".")[0] in self._target.released:
                raise self._refusal(f"{module}.{name}, which another release has made, and not the one")
            ours = _codes_named(scope, name)
            theirs = _codes_named(scope := vars(self._module(module)), name)
            places = [i for i, x in enumerate(ours) if _place(x) == _place(code)]
            if (
                len(ours) != len(theirs)
                or len(places) != 1
                or theirs[places[0]].co_freevars != code.co_freevars
            ):
                raise self._refusal(f"{module}.{name}, a closure that has no clear counterpart")
            code = theirs[places[0]]
        cells = function.__closure__ and tuple(map(self._translate, function.__closure__))
        made = types.FunctionType(
            code, scope, function.__name__, self._translate(function.__defaults__), cells
        )
        made.__kwdefaults__ = self._translate(function.__kwdefaults__)
        vars(made).update(vars(function))
        return made

    def _module(self, name: str) -> types.ModuleType:
        __tracebackhide__ = True
        try:
            return import_in(self._target, name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise self._refusal(f"code of the module {name}, which does not exist") from None

    def _refusal(self, what: str) -> RevisionError:
        if self._target is None:
            return RevisionError(
                f"The arguments of the present code hold {what} now. Have convert= put an object of the "
                "present code in its place."
            )
        return RevisionError(
            f"The arguments hold {what} at {self._target.label}. Build that argument there, as with "
            f'parity.at({self._target.label!r}, "module:Class")(...), or inside the function.'
        )


def to_present(value: Any) -> Any:
    """Return a value with no code of another version in it. It is the same object if it had none."""
    __tracebackhide__ = True
    return Translation(value, None).value if namespaces else value


def to_present_if_possible(value: Any) -> Any:
    """Do as `to_present` does, but leave a value as it is if its code is gone."""
    with contextlib.suppress(RevisionError):
        return to_present(value)
    return value


def _constructor(kind: type) -> object:
    """Return what tells two versions of a class's constructor apart, whatever their lines and comments."""

    def outline(value: Any) -> object:
        if inspect.isfunction(value):
            return outline((value.__code__, value.__defaults__, tuple((value.__kwdefaults__ or {}).items())))
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_names, outline(value.co_consts)
        if isinstance(value, tuple):
            return tuple(map(outline, value))
        return repr(value) if type(value) in _ATOMS else getattr(value, "__name__", type(value).__name__)

    return [outline(inspect.unwrap(getattr(kind, name, len))) for name in ("__init__", "__post_init__")]


def _note_constructor(kind: type) -> None:
    finding = Finding(Kind.CONSTRUCTOR_NOT_COMPARED, name=f"{kind.__module__}:{kind.__qualname__}")
    if finding not in notices().caveats:
        notices().caveats.append(finding)


def _is_named(node: Any) -> bool:
    """Whether this is a module, a class, or a function that its module holds, as a jitted one may be."""
    if isinstance(node, type | types.ModuleType):
        return True
    if not (inspect.isfunction(node) or (callable(node) and "__wrapped__" in _attributes(node))):
        return False
    return any(_holds(namespace, node) for namespace in (*namespaces, None))


def _home_of(node: Any) -> Namespace | None:
    """Return the namespace that a module, class or function comes from, or None for the present code."""
    if _holds(None, node):
        return None
    members = vars(node).values() if isinstance(node, type) else [node]
    scopes = [member.__globals__.get("__builtins__") for member in members if inspect.isfunction(member)]
    return next((x for x in namespaces if _holds(x, node) or any(s is x.builtins for s in scopes)), None)


def _holds(namespace: Namespace | None, node: Any) -> bool:
    return _name_in(namespace, node) is not None


def _name_in(namespace: Namespace | None, node: Any) -> str | None:
    """Return the name under which a namespace's module holds something, or "" if it is that module."""
    is_module = inspect.ismodule(node)
    module = module_in(namespace, node.__name__ if is_module else getattr(node, "__module__", ""))
    name = "" if is_module else getattr(node, "__qualname__", "?")
    if module is None or _look_up(module, name) is node:
        return None if module is None else name
    # A lambda, or `step = jax.jit(update)`, stands under another name than its own.
    return next((key for key, value in vars(module).items() if value is node), None)


def _module_name(node: Any) -> str:
    """Name the module that defines something. `functools.wraps` gives a closure the name of another."""
    if inspect.isfunction(node) and not _is_named(node):
        return str(node.__globals__.get("__name__"))
    return str(node.__name__ if inspect.ismodule(node) else node.__module__)


def _look_up(module: types.ModuleType, qualified_name: str) -> Any:
    found: Any = module
    for name in filter(None, qualified_name.split(".")):
        found = getattr(found, name, None)
    return found


def _codes_named(scope: dict[str, Any], qualified_name: str) -> list[types.CodeType]:
    """List the functions of this name in a module's source, in their order there."""

    def within(code: types.CodeType) -> Iterator[types.CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield constant
                yield from within(constant)

    file = scope["__file__"]
    codes = within(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
    return [code for code in codes if code.co_qualname == qualified_name]


def _place(code: types.CodeType) -> object:
    return code.co_firstlineno, list(code.co_positions())


def _attributes(node: Any) -> dict[str, Any]:
    """Return an object's attributes, those in slots too, without running any of its code."""
    attributes: dict[str, Any] = {}
    for kind in type(node).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(node)
    with contextlib.suppress(AttributeError):
        attributes |= object.__getattribute__(node, "__dict__")
    return attributes


def _parts_of(node: Any) -> _Parts:
    is_data = isinstance(node, np.ndarray | np.generic | jax.Array | enum.Enum) or is_tensor(node)
    if is_data or _is_named(node) or str(type(node).__module__).startswith(FRAMEWORK):
        return _Parts({}, [])
    match node:
        case types.FunctionType():
            return _Parts({}, [*(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__])
        case types.CellType():
            with contextlib.suppress(ValueError):
                return _Parts({}, [node.cell_contents])
        case types.MethodType():
            return _Parts({}, [node.__func__, node.__self__])
        case functools.partial():
            return _Parts({}, [node.func, node.args, node.keywords])
        case jax.tree_util.PyTreeDef():
            return _Parts({}, [node.unflatten([0] * node.num_leaves)])
        case dict():
            return _Parts(_attributes(node), [x for pair in node.items() for x in pair])
    return _Parts(
        _attributes(node), list(node) if isinstance(node, (tuple, frozenset, *_COLLECTIONS)) else []
    )


def _rebuild(node: Any, kind: Any, items: list[Any]) -> Any:
    """Make an object that cannot be filled afterwards."""
    if isinstance(node, functools.partial):
        return kind(items[0], *items[1], **items[2])
    if isinstance(node, types.MethodType):
        return types.MethodType(*items)
    if isinstance(node, jax.tree_util.PyTreeDef):
        return jax.tree.structure(items[0])
    if hasattr(kind, "_fields"):
        return kind(**{name: x for name, x in zip(node._fields, items, strict=True) if name in kind._fields})
    return kind(items)


def _allocate(node: Any, kind: Any) -> Any:
    if isinstance(node, types.CellType):
        return types.CellType()
    if kind is type(node) and isinstance(node, (dict, *_COLLECTIONS)):
        return copy.copy(node)
    base = next(base for base in kind.__mro__ if not base.__flags__ & _HEAP_TYPE)
    return base.__new__(kind, node) if isinstance(node, _ATOMS) else base.__new__(kind)


def _fill(node: Any, parts: _Parts) -> None:
    for name, value in parts.attributes.items():
        if isinstance(slot := inspect.getattr_static(type(node), name, None), types.MemberDescriptorType):
            slot.__set__(node, value)
        else:
            # A class with slots has no place for a field that is newer than it, and never reads one.
            with contextlib.suppress(AttributeError):
                object.__getattribute__(node, "__dict__")[name] = value
    if isinstance(node, types.CellType):
        (node.cell_contents,) = parts.items
    elif isinstance(node, dict):
        node.clear()
        node.update(dict(zip(parts.items[::2], parts.items[1::2], strict=True)))
    elif isinstance(node, _COLLECTIONS):
        node.clear()
        (node.update if isinstance(node, set) else node.extend)(parts.items)
