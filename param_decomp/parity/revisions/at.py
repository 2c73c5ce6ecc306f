"""`at`: a function as it was at a git revision, or under another release of a library."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import RevisionError
from ..processes.packages import parse_release
from ..settings import project_root, suggestion
from .commits import Commit, commit_at
from .namespace import Namespace, activate, import_in
from .objects import Translation, to_present_if_possible
from .releases import under_release

_NAME = re.compile(r"(?P<module>\w+(\.\w+)*):(?P<path>\w+(\.\w+)*)")
_REQUIREMENT = re.compile(r"[\w.\[\],-]+ *[=<>!~]=.*|[\w.-]+ *[<>].*")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class At:
    """A function of another version of the code. It is called, traced and transformed like any other."""

    namespace: Namespace
    name: str
    _function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        arguments = Translation((args, kwargs), self.namespace)
        try:
            with activate(self.namespace):
                result = self._function(*arguments.value[0], **arguments.value[1])
        except Exception as error:
            if arguments.has_copies:
                label = self.namespace.label
                error.add_note(
                    f"{self!r} was given objects that other code built. If their attributes have changed, "
                    f'build them with parity.at({label!r}, "module:Class")(...), and give the check convert=.'
                )
            raise
        return arguments.write_back(result)

    def is_unchanged_in(self, function: Callable[..., Any]) -> bool:
        """Whether a function is the present version of this one, and none of its files has been edited."""
        is_unchanged = isinstance(self.namespace, Commit) and self.namespace.is_unchanged
        return is_unchanged and to_present_if_possible(self._function) is function

    @property
    def __wrapped__(self) -> "At":
        """The function inside a `jit`, which is traced where the `jit` itself cannot be."""
        return dataclasses.replace(self, _function=self._function.__wrapped__)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return at, (self.namespace.label, self.name)

    def __repr__(self) -> str:
        return f"parity.at({self.namespace.label!r}, {self.name!r})"


def at(revision: str, name: str) -> Callable[..., Any]:
    """Return the function or class `"package.module:name"` as it was at a git revision, such as "HEAD".

    Given a requirement such as "optax==0.2.5", it is the present one under that release, which is installed
    in the cache folder on first use. Its imports come from the same revision, and so do the classes of its
    arguments. The working tree, the index and the present modules stay as they are. Raises `RevisionError`.
    """
    __tracebackhide__ = True
    if not (isinstance(revision, str) and isinstance(name, str) and (parts := _NAME.fullmatch(name))):
        raise TypeError(
            f'Write parity.at("HEAD", "package.module:function"), and not parity.at({revision!r}, {name!r}).'
        )
    with activate(None):
        namespace = _namespace_at(revision)
        if not namespace.owns(parts["module"]):
            raise RevisionError(
                f"{revision} has no version of its own of the module {parts['module']}. Name one of the "
                "project, or of the library whose release is given. It must be spelled as in an import."
            )
    function = _find(namespace, parts["module"], parts["path"])
    if not callable(function):
        raise RevisionError(f"{name} is a {type(function).__name__} at {revision}, and cannot be called.")
    return At(namespace, name, function)


def _namespace_at(revision: str) -> Namespace:
    __tracebackhide__ = True
    if release := parse_release(revision):
        return under_release(release)
    if _REQUIREMENT.fullmatch(revision):
        raise RevisionError(f"{revision!r} is not one release. Write an exact version, as in optax==0.2.5.")
    return commit_at(revision, project_root(Path.cwd()))


def _find(namespace: Namespace, module: str, path: str) -> Any:
    __tracebackhide__ = True
    label = namespace.label
    try:
        found: Any = import_in(namespace, module)
    except ModuleNotFoundError as error:
        if not (error.name and namespace.owns(error.name)):
            raise
        needed = "" if f"{module}.".startswith(f"{error.name}.") else f", and {module} imports it"
        raise RevisionError(
            f"The module {error.name} did not exist at {label}{needed}. If it has been renamed, give the "
            "name that it had then. A file that was not committed is no part of a revision."
        ) from None
    for key in path.split("."):
        with activate(namespace):
            owner, found = found, getattr(found, key, None)
        if found is None:
            known = [x for x in dir(owner) if not x.startswith("_") and callable(getattr(owner, x, None))]
            raise RevisionError(
                f"{module}:{path} did not exist at {label}. If it has been renamed, give the name that it "
                f"had then. {suggestion(key, known) if known else ''}".rstrip()
            )
    return found
