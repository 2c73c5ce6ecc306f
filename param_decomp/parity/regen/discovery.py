"""Finding a project's generators, in the files that pytest would collect and in `fixtures/`.

Test files are imported by pytest's own collection, so that the command and pytest cannot differ in
conftest.py, `pythonpath`, `testpaths`, the import mode or ignored paths. Importing this module must not
import JAX, which a conftest.py may have to set up first.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import UnusableError
from ..files.disk import shown
from ..settings import Settings, byte_order_advice, import_from

if TYPE_CHECKING:
    from ..pins.pin import Pin

# Importing a file runs it, so those that have nothing to do with pins are left alone.
_DEFINES = re.compile(rb"@[\w.]*\bpin\b|\bpin\(|\bpin as\b")
_RELEVANT = re.compile(_DEFINES.pattern + rb"|\.check\(|\bparam_decomp\b[\w. (,]*\bparity\b")
# What importing or running a user's code can raise, short of Ctrl-C.
USER_ERRORS = (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception)
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


@dataclasses.dataclass(frozen=True)
class Discovery:
    """A project's pins by name, and the generator modules that could not be imported.

    `imported` is every file that was imported, and `folders` every folder that was searched.
    """

    pins: tuple["Pin", ...]
    errors: dict[Path, BaseException]
    imported: frozenset[Path]
    folders: frozenset[Path]


def discover(settings: Settings) -> Discovery:
    """Import the project's generator modules, each once. Call this before importing JAX."""
    root = settings.root.resolve()
    import_from(root)
    collection = _collect(root, _is_relevant, [root / path for path in settings.tests])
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
                except USER_ERRORS as error:  # Importing a generator's module runs the user's code.
                    errors[file] = error
    # This imports JAX, so it waits until the project's conftest.py has had its chance to set JAX up.
    from ..pins.generator import registered

    ours = {file: module for file, module in modules.refreshed().items() if _is_within(file, folders)}
    pins = [pin for module in ours.values() for pin in registered(module)]
    folders |= {pin.file.parents[2] for pin in pins}
    pins.sort(key=lambda pin: (pin.name, pin.file))
    return Discovery(tuple(pins), dict(sorted(errors.items())), frozenset(ours), frozenset(folders))


@dataclasses.dataclass(eq=False)
class _Collector:
    """A pytest plugin that imports the files that `is_wanted` accepts, and collects no test from them."""

    is_wanted: Callable[[Path], bool]
    extra_paths: Sequence[Path]
    folders: set[Path] = dataclasses.field(default_factory=set)
    errors: dict[Path, BaseException] = dataclasses.field(default_factory=dict)
    import_path: list[str] = dataclasses.field(default_factory=list)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    interruption: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # The settings may name the report and the log of a real run.
        config.option.xmlpath, config.option.log_file = None, os.devnull
        config.args += [str(path) for path in self.extra_paths if path.exists()]

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        is_wanted = collection_path.is_dir() or self.is_wanted(collection_path)
        return None if is_wanted else True  # None leaves the choice to the project's own settings.

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.Directory):
            self.folders.add(collector.path)
        if not isinstance(collector, pytest.File):
            return None
        if isinstance(collector, pytest.Module):
            try:
                _ = collector.obj
            except USER_ERRORS as error:  # Importing a test file runs the user's code.
                self.errors[collector.path] = _unwrapped(error)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_exception_interact(self, node: pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        """A folder fails to collect when its conftest.py does."""
        if call.excinfo is not None:
            error = call.excinfo.value
            self.errors[getattr(error, "path", None) or node.path] = _unwrapped(error)

    def pytest_collection_finish(self) -> None:
        self.import_path, self.environment = list(sys.path), dict(os.environ)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interruption = excinfo.value


def _collect(root: Path, is_wanted: Callable[[Path], bool], extra_paths: Sequence[Path]) -> _Collector:
    """Import as `pytest` would from `root`, and leave `sys.path` and the environment as a test finds them."""
    collection, output = _Collector(is_wanted, extra_paths), io.StringIO()
    with tempfile.TemporaryDirectory() as cache, contextlib.chdir(root), contextlib.redirect_stdout(output):
        options = ["--collect-only", "--quiet", "--capture=no", "--assert=plain", "--maxfail=0"]
        options += ["--continue-on-collection-errors", "-o", f"cache_dir={cache}"]
        options += ["-p", "no:unraisableexception"]  # It ends with five passes of the garbage collector.
        status = pytest.main(options, [collection])
    if isinstance(collection.interruption, KeyboardInterrupt):
        raise collection.interruption
    if not collection.import_path or status not in _FINISHED:
        advice = byte_order_advice(root) if status == pytest.ExitCode.USAGE_ERROR else ""
        raise UnusableError(
            f"pytest could not collect the tests in {root}, so their generators cannot be found. "
            f"{advice or '`pytest --collect-only` shows the cause.'}\n{output.getvalue()}".strip()
        )
    sys.path[:] = collection.import_path
    os.environ.update(collection.environment)
    return collection


def _unwrapped(error: BaseException) -> BaseException:
    """The user's own error, from inside the one that pytest raises about it."""
    is_wrapper = type(error).__module__.startswith("_pytest") and isinstance(error, Exception)
    return (getattr(error, "cause", None) or error.__cause__ or error) if is_wrapper else error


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
    return any(_is_relevant(path, _DEFINES) for path in {file, *files_in(error)})


def files_in(error: BaseException) -> set[Path]:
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
    except BaseException:  # Whatever the user's module raises, it must not stay half imported.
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
