"""The `[tool.parity]` table of the nearest `pyproject.toml`. No setting is required."""

import codecs
import dataclasses
import difflib
import functools
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from .errors import UnusableError

_ROOT_MARKERS = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
_Precision = Literal["highest", "high", "default", "float32", "tensorfloat32", "bfloat16"]

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A project's root and settings. docs/reference.md describes each."""

    root: Path
    generators: Annotated[tuple[str, ...], Meta(description="a list of folders")] = ("fixtures",)
    tests: Annotated[tuple[str, ...], Meta(description="a list of paths")] = ()
    matmul_precision: Annotated[_Precision, Meta(description=f"one of {', '.join(get_args(_Precision))}")] = (
        "highest"
    )
    locate_seconds: Annotated[
        float, Meta(ge=0, description="a number of seconds, or 0 to turn locating off")
    ] = 120.0
    locate_megabytes: Annotated[float, Meta(gt=0, description="a positive number of megabytes")] = 512.0
    timeout: Annotated[float, Meta(gt=0, description="a positive number of seconds")] = 1800.0
    profiles: Annotated[Mapping[str, Any], Meta(description="a table of profiles")] = dataclasses.field(
        default_factory=dict
    )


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


def checked(table: object, kind: type[T], where: str, **given: Any) -> T:
    """A TOML table as a `kind`, which is a dataclass or a `msgspec.Struct`. `where` starts each message.

    The table may set the fields that are written `Annotated[type, Meta(description=...)]`, and the
    description completes "KEY must be ...". Other fields come from `given`, or keep their defaults.
    """
    if not isinstance(table, dict):
        raise UnusableError(f"{where} must be a table, not {table!r}.")
    hints = get_type_hints(kind, include_extras=True)
    known = [key for key, hint in hints.items() if get_origin(hint) is Annotated]
    values = {}
    for key, value in table.items():
        if key not in known:
            raise UnusableError(f"{where} has an unknown setting {key!r}. {suggestion(key, known)}")
        try:
            values[key] = msgspec.convert(value, hints[key])
        except msgspec.ValidationError:
            expected = get_args(hints[key])[-1].description
            raise UnusableError(f"{where}: {key} must be {expected}, not {value!r}.") from None
    return kind(**given, **values)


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
    return checked(table, Settings, f"{file}: [tool.parity]", root=root)
