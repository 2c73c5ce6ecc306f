"""The `[tool.parity]` table of the nearest `pyproject.toml`. No setting is required."""

import codecs
import dataclasses
import difflib
import functools
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .errors import UnusableError

_ROOT_MARKERS = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
_PRECISIONS = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A project's root and settings. docs/reference.md describes each."""

    root: Path
    generators: tuple[str, ...] = ("fixtures",)
    tests: tuple[str, ...] = ()
    matmul_precision: str = "highest"
    locate_seconds: float = 120.0
    locate_megabytes: float = 512.0
    timeout: float = 1800.0
    profiles: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def _is_paths(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


_EXPECTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "generators": (_is_paths, "a list of folders"),
    "tests": (_is_paths, "a list of paths"),
    "matmul_precision": (lambda value: value in _PRECISIONS, f"one of {', '.join(_PRECISIONS)}"),
    "locate_seconds": (_is_amount, "a number of seconds, or 0 to turn locating off"),
    "locate_megabytes": (lambda value: _is_amount(value) and value > 0, "a positive number of megabytes"),
    "timeout": (lambda value: _is_amount(value) and value > 0, "a positive number of seconds"),
    "profiles": (lambda value: isinstance(value, dict), "a table of profiles"),
}


def settings(start: Path | None = None) -> Settings:
    """The settings of the project that holds the folder `start`, by default the working folder."""
    root = project_root(start or Path.cwd())
    file = root / "pyproject.toml"
    try:
        content = file.read_bytes() if file.is_file() else b""
    except OSError as error:
        raise UnusableError(f"Cannot read {file}: {error.strerror}.") from None
    return _parse(root, content)


def project_root(start: Path) -> Path:
    """The nearest folder at or above `start` that marks a project; `start` itself if none does."""
    start = start.absolute()
    for folder in (start, *start.parents):
        if any((folder / marker).exists() for marker in _ROOT_MARKERS):
            return folder
    return start


def import_from(root: Path) -> None:
    """Put a project on `sys.path`: its root first, as `python -m pytest` does, and its src/ last."""
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    if (root / "src").is_dir() and str(root / "src") not in sys.path:
        sys.path.append(str(root / "src"))


def suggestion(word: str, known: list[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def decoded(content: bytes) -> str:
    """The text of a file that was saved as UTF-8, or with any byte order mark that editors write."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig")


@functools.lru_cache(maxsize=8)
def _parse(root: Path, content: bytes) -> Settings:
    file = root / "pyproject.toml"
    try:
        tools = tomllib.loads(decoded(content)).get("tool", {})
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UnusableError(f"{file} is not valid TOML: {error}") from None
    table = tools.get("parity", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UnusableError(f"{file}: tool.parity must be a table, written [tool.parity].")
    for key, value in table.items():
        if key not in _EXPECTED:
            raise UnusableError(
                f"{file}: unknown setting {key!r} in [tool.parity]. {suggestion(key, list(_EXPECTED))}"
            )
        accepts, expected = _EXPECTED[key]
        if not accepts(value):
            raise UnusableError(f"{file}: {key} in [tool.parity] must be {expected}, not {value!r}.")
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in table.items()}
    return Settings(root, **values)
