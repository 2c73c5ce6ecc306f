"""Finding a project's generators, and saying why one could not be imported or run.

They are in `fixtures/`, and in the files that pytest would collect. Test files are imported by pytest's own
collection, so that the command and pytest cannot differ in conftest.py, `pythonpath`, `testpaths`, the import
mode or ignored paths. Importing this module must not import JAX, which a conftest.py may set up first.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import itertools
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest
from packaging.utils import canonicalize_name

from ..errors import UnusableError
from ..reports.paths import display_path
from ..settings import Settings, byte_order_advice, import_from, pyproject, settings

if TYPE_CHECKING:
    from ..pins.pin import Pin

# Importing a file runs it, so those that have nothing to do with pins are left alone.
_DEFINES = re.compile(rb"@[\w.]*\bpin\b|\bpin\(|\bpin as\b")
_RELEVANT = re.compile(_DEFINES.pattern + rb"|\.check\(|\bparam_decomp\b[\w. (,]*\bparity\b")
# What importing or running a user's code can raise, short of Ctrl-C.
USER_ERRORS = (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception)
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)

_FRAMEWORK = str(Path(__file__).parents[1])
_JAX_FOOTER = "-" * 20  # Starts the note in which JAX says that it hid its own frames.


@dataclasses.dataclass(frozen=True)
class Discovery:
    """A project's pins by name, and the generator modules that could not be imported.

    `imported` is every file that was imported, `folders` every folder that was searched, and `start` the
    folder in which the command was typed.
    """

    project: Settings
    start: Path
    pins: tuple["Pin", ...]
    errors: dict[Path, BaseException]
    imported: frozenset[Path]
    folders: frozenset[Path]


@contextlib.contextmanager
def discover_generators() -> Iterator[Discovery]:
    """Import the project's generator modules, each once. Enter this before importing JAX.

    The context works in the project's root, so that a generator which opens a relative path gives one pin
    from any subfolder.
    """
    project, start = settings(), Path.cwd()
    with contextlib.chdir(project.root):
        yield _discover(project, start)


def _discover(project: Settings, start: Path) -> Discovery:
    root = project.root.resolve()
    import_from(root)
    collection = _collect(root, [root / path for path in project.tests])
    errors = {
        file.resolve(): error
        for file, error in collection.errors.items()
        if file.name == "conftest.py" or file.is_dir() or _hides_generator(file, error)
    }
    folders = {root, *(folder.resolve() for folder in collection.folders)}
    modules = _Modules()
    for folder, files in _generator_files(project):
        folders.add(folder)
        for file in files:
            if file not in errors and file not in modules.by_file():
                try:
                    _import(file, root)
                except USER_ERRORS as error:  # Importing a generator's module runs the user's code.
                    errors[file] = error
    # This imports JAX, so it waits until the project's conftest.py has had its chance to set JAX up.
    from ..pins.generator import registered_pins

    ours = {file: module for file, module in modules.by_file().items() if _is_within(file, folders)}
    pins = [pin for module in ours.values() for pin in registered_pins(module)]
    folders |= {pin.file.parents[2] for pin in pins}
    pins.sort(key=lambda pin: (pin.name, pin.file))
    errors = dict(sorted(errors.items()))
    return Discovery(project, start, tuple(pins), errors, frozenset(ours), frozenset(folders))


@dataclasses.dataclass(eq=False)
class _Collector:
    """A pytest plugin that imports the files that may concern pins, and collects no test from them."""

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
        is_wanted = collection_path.is_dir() or _is_relevant(collection_path)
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
                self.errors[collector.path] = _unwrap_error(error)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_exception_interact(self, node: pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        """Record the error of a folder that fails to collect, as it does when its conftest.py fails."""
        if call.excinfo is not None:
            error = call.excinfo.value
            self.errors[getattr(error, "path", None) or node.path] = _unwrap_error(error)

    def pytest_collection_finish(self) -> None:
        self.import_path, self.environment = list(sys.path), dict(os.environ)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interruption = excinfo.value


def _collect(root: Path, extra_paths: Sequence[Path]) -> _Collector:
    """Import as `pytest` would from `root`, and leave `sys.path` and the environment as a test finds them."""
    collection, output = _Collector(extra_paths), io.StringIO()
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


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the user's own error, from inside the one that pytest raises about it."""
    is_wrapper = type(error).__module__.startswith("_pytest") and isinstance(error, Exception)
    return (getattr(error, "cause", None) or error.__cause__ or error) if is_wrapper else error


class _Modules:
    """The namespaces of the imported modules by their files, whatever names they were imported under."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._files: dict[Path, dict[str, object]] = {}

    def by_file(self) -> dict[Path, dict[str, object]]:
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
    """Return whether the file that failed defines one, or a module does that it was importing at the time."""
    return any(_is_relevant(path, _DEFINES) for path in {file, *files_in(error)})


def files_in(error: BaseException) -> set[Path]:
    """Return the user's modules that the error passed through, or that could not be parsed."""
    names = [
        frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"
    ]
    names += [error.filename] if isinstance(error, SyntaxError) and error.filename else []
    return {Path(name) for name in names if not _is_installed(name)}


def _generator_files(project: Settings) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder at or under those of the `generators` setting, with its files that may define one."""
    for name in project.generators:
        top = (project.root / name).resolve()
        if not top.is_dir() and project.generators != Settings.generators:
            raise UnusableError(
                f"generators in [tool.parity] names {display_path(top)}, which is not a folder."
            )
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
    """Return whether importing `name` would run `file`. Nothing is imported to find out."""
    spec, places = None, None
    parts = name.split(".")
    for depth, part in enumerate(parts, start=1):
        known = sys.modules.get(".".join(parts[:depth]))
        spec = known.__spec__ if known is not None else PathFinder.find_spec(part, places)
        if spec is None:
            return False
        places = list(spec.submodule_search_locations or ())
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file


def skip_reason(error: BaseException, root: Path) -> str | None:
    """Return the reason if the generator skipped itself or needs an extra that is not installed, and else
    None.

    Only what pyproject.toml declares optional counts. Any other module that is missing may be the
    project's own, renamed or deleted, and that is how generators rot.
    """
    if isinstance(error, pytest.skip.Exception):
        return error.msg or "it was skipped"
    package = _absent_package(error)
    extras = _extras(root, package) if package else []
    return f"it needs {package}, from the extra {' or '.join(map(repr, extras))}" if extras else None


def format_user_error(error: BaseException) -> str:
    """Format an error with the user's own frames, and none of ours, pytest's or the import system's."""
    if isinstance(error, UnusableError | pytest.Collector.CollectError):
        return str(error)
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in described.stack if not _is_internal(frame.filename)]
    # A library's frames below the last of the user's say little, and there can be dozens.
    while len(frames) > 1 and "site-packages" in frames[-1].filename:
        frames.pop()
    lines = [*traceback.StackSummary.from_list(frames).format(), *described.format_exception_only()]
    lines = list(itertools.takewhile(lambda line: not line.startswith(_JAX_FOOTER), lines))
    if package := _absent_package(error):
        lines.append(
            f"If {package} is optional, declare it under [project.optional-dependencies], or import it with "
            "pytest.importorskip; the pin is then reported as not run."
        )
    return "".join(lines).rstrip()


def _is_internal(file: str) -> bool:
    return file.startswith((_FRAMEWORK, "<frozen")) or bool(re.search(r"[/\\](_pytest|importlib)[/\\]", file))


def _absent_package(error: BaseException) -> str | None:
    """Return the top-level package that an import did not find at all."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    package = error.name.partition(".")[0]
    try:
        return package if importlib.util.find_spec(package) is None else None
    except (ImportError, ValueError):
        return package


def _extras(root: Path, package: str) -> list[str]:
    """Return the extras and dependency groups that ask for a package, unless the project requires it."""
    tables = pyproject(root)
    try:
        project = tables.get("project", {})
        groups = tables.get("dependency-groups", {}) | project.get("optional-dependencies", {})
        required = [project.get("name", ""), *project.get("dependencies", [])]
        wanted = _distribution(package)
        if wanted in map(_distribution, required):
            return []
        return [name for name, needs in groups.items() if wanted in map(_distribution, needs)]
    except (TypeError, AttributeError):  # Tables of the wrong shape declare no extra, so excuse nothing.
        return []


def _distribution(requirement: object) -> str:
    """Return the normalised name at the start of a requirement."""
    name = re.split(r"[^\w.-]", requirement.strip())[0] if isinstance(requirement, str) else ""
    return canonicalize_name(name)
