"""Finding a project's generators, in the files that pytest would collect and in `fixtures/`."""

import dataclasses
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import UnusableError
from ..files.disk import shown
from ..pins.registry import registered
from ..settings import Settings, import_from, suggestion
from .collection import USER_ERRORS, collect
from .patterns import is_selected, may_select

if TYPE_CHECKING:
    from ..pins.pin import Pin
    from .orphans import Unclaimed

# Importing a file runs it, so those that have nothing to do with pins are left alone.
_DEFINES = re.compile(rb"@[\w.]*\bpin\b|\bpin\(|\bpin as\b")
_RELEVANT = re.compile(_DEFINES.pattern + rb"|\.check\(|\bparam_decomp\b[\w. (,]*\bparity\b")


@dataclasses.dataclass(frozen=True)
class Found:
    """A project's pins by name, and the generator modules that could not be imported.

    `imported` is every file that was imported, and `folders` every folder that was searched.
    """

    pins: tuple["Pin", ...]
    errors: dict[Path, BaseException]
    imported: frozenset[Path]
    folders: frozenset[Path]

    def select(self, patterns: Sequence[str], others: Sequence["Unclaimed"] = ()) -> list["Pin"]:
        """The pins that match. Each pattern must match one, one of `others`, or a module that failed."""
        names = [pin.name for pin in self.pins]
        known: list[Pin | Unclaimed] = [*self.pins, *others]
        for pattern in patterns:
            is_known = any(is_selected(pin.name, pin.file, [pattern]) for pin in known)
            if not is_known and not self.errors_for([pattern]):
                hint = suggestion(pattern, names) if names else "No generator was found in this project."
                raise UnusableError(f"No pin matches {pattern!r}. {hint}")
        return [pin for pin in self.pins if is_selected(pin.name, pin.file, patterns)]

    def errors_for(self, patterns: Sequence[str]) -> dict[Path, BaseException]:
        """The failed imports that may hide a pin which the patterns ask for."""
        return {
            file: error
            for file, error in self.errors.items()
            if file.name == "conftest.py"
            or file.is_dir()
            or any(may_select(path.stem, patterns) for path in {file, *_files_in(error)})
        }


def discover(settings: Settings) -> Found:
    """Import the project's generator modules, each once. Call this before importing JAX."""
    root = settings.root.resolve()
    import_from(root)
    collection = collect(root, _is_relevant, [root / path for path in settings.tests])
    errors = {
        file.resolve(): error
        for file, error in collection.errors.items()
        if file.name == "conftest.py" or file.is_dir() or _hides_generator(file, error)
    }
    folders = {root, *(folder.resolve() for folder in collection.folders)}
    modules = _Modules()
    for folder, files in _generator_files(settings):
        folders.add(folder)
        for file in files:
            if file not in errors and file not in modules.refreshed():
                try:
                    _import(file, root)
                except USER_ERRORS as error:
                    errors[file] = error
    ours = {file: module for file, module in modules.refreshed().items() if _is_within(file, folders)}
    pins = [pin for module in ours.values() for pin in registered(module)]
    folders |= {pin.file.parents[2] for pin in pins}
    pins.sort(key=lambda pin: (pin.name, pin.file))
    return Found(tuple(pins), dict(sorted(errors.items())), frozenset(ours), frozenset(folders))


class _Modules:
    """The namespaces of the imported modules by their files, whatever names they were imported under."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._files: dict[Path, dict[str, object]] = {}

    def refreshed(self) -> dict[Path, dict[str, object]]:
        for name, module in list(sys.modules.items()):
            if name not in self._names:
                self._names.add(name)
                # Not getattr, which would wake lazy modules.
                namespace = (
                    object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
                )
                file = namespace.get("__file__")
                if isinstance(file, str) and not _is_installed(file):
                    self._files.setdefault(Path(file).resolve(), namespace)
        return self._files


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_within(file: Path, folders: set[Path]) -> bool:
    return not folders.isdisjoint(file.parents)


def _is_relevant(file: Path, signs: re.Pattern[bytes] = _RELEVANT) -> bool:
    if file.suffix != ".py":
        return False
    try:
        return (file.parent / "pins" / file.stem).is_dir() or bool(signs.search(file.read_bytes()))
    except OSError:
        return True  # Importing it will name the cause.


def _hides_generator(file: Path, error: BaseException) -> bool:
    """Whether the file that failed defines one, or a module does that it was importing at the time."""
    return any(_is_relevant(path, _DEFINES) for path in {file, *_files_in(error)})


def _files_in(error: BaseException) -> set[Path]:
    """The user's modules that the error passed through, or that could not be parsed."""
    names = [
        frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"
    ]
    names += [error.filename] if isinstance(error, SyntaxError) and error.filename else []
    return {Path(name) for name in names if not _is_installed(name)}


def _generator_files(settings: Settings) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder at or under those of the `generators` setting, with its files that may define one."""
    for name in settings.generators:
        top = (settings.root / name).resolve()
        if not top.is_dir() and settings.generators != Settings.generators:
            raise UnusableError(f"generators in [tool.parity] names {shown(top)}, which is not a folder.")
        for folder, below, names in os.walk(top):
            below[:] = sorted(name for name in below if name[0] != "." and name != "__pycache__")
            files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
            yield Path(folder), [file.resolve() for file in files if _is_relevant(file)]


def _import(file: Path, root: Path) -> None:
    """Import a file under the name that a test would use for it."""
    path = file.parent if file.name == "__init__.py" else file.with_suffix("")
    entries = {Path(entry).resolve() for entry in sys.path}
    # The nearest entry of sys.path that is not itself a package, as for pytest's own imports.
    bases = [base for base in path.parents if base in entries and not (base / "__init__.py").is_file()]
    for base in (*bases, *(base for base in path.parents if base in entries)):
        name = ".".join(path.relative_to(base).parts)
        if _leads_to(name, file):
            importlib.import_module(name)
            return
    # No import statement can reach the file: it is outside sys.path, or another package shadows its folder.
    name = "_parity_" + re.sub(r"\W", "_", os.path.relpath(path, root))
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _leads_to(name: str, file: Path) -> bool:
    """Whether importing `name` would run `file`. Nothing is imported to find out."""
    spec, places = None, None
    parts = name.split(".")
    for depth, part in enumerate(parts, start=1):
        known = sys.modules.get(".".join(parts[:depth]))
        spec = known.__spec__ if known is not None else PathFinder.find_spec(part, places)
        if spec is None:
            return False
        places = list(spec.submodule_search_locations or ())
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file
