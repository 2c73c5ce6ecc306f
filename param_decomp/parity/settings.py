"""The `[tool.parity]` table of the nearest `pyproject.toml`. No setting is required."""

import codecs
import dataclasses
import difflib
import functools
import os
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import platformdirs
from msgspec import Meta

from .errors import UnusableError

_ROOT_FILES = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", "setup.py", ".git")
MATMUL_PRECISION = "PARITY_MATMUL_PRECISION"
"""The environment variable that outranks the `matmul_precision` setting."""
LOCATE = "PARITY_LOCATE"
"""The environment variable that, as "off", outranks `locate_seconds` with 0."""
EXPLORE = "PARITY_EXPLORE"
"""The environment variable that, as "on", makes every check prove and search as `assert_equivalent` does."""
MatmulPrecision = Annotated[
    Literal["highest", "high", "default", "float32", "tensorfloat32", "bfloat16"],
    Meta(description="one of highest, high, default, float32, tensorfloat32, bfloat16"),
]

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Settings:
    """A project's root and settings. docs/reference.md describes each."""

    root: Path
    generators: Annotated[tuple[str, ...], Meta(description="a list of folders")] = ("fixtures",)
    tests: Annotated[tuple[str, ...], Meta(description="a list of paths")] = ()
    matmul_precision: MatmulPrecision = "highest"
    locate_seconds: Annotated[
        float, Meta(ge=0, description="a number of seconds, or 0 to turn locating off")
    ] = 120.0
    locate_megabytes: Annotated[float, Meta(gt=0, description="a positive number of megabytes")] = 512.0
    trail_kilobytes: Annotated[
        float, Meta(ge=0, description="a number of kilobytes, or 0 for pins without a trail")
    ] = 256.0
    measure_seconds: Annotated[float, Meta(gt=0, description="a positive number of seconds")] = 600.0
    measure_megabytes: Annotated[float, Meta(gt=0, description="a positive number of megabytes")] = 256.0
    cache_megabytes: Annotated[float, Meta(ge=0, description="a number of megabytes, or 0 for no cache")] = (
        1000.0
    )
    search_calls: Annotated[float, Meta(gt=0, description="a positive number of first calls")] = 15.0
    review_seconds: Annotated[float, Meta(gt=0, description="a positive number of seconds")] = 60.0
    review_megabytes: Annotated[float, Meta(gt=0, description="a positive number of megabytes")] = 1000.0
    timeout: Annotated[float, Meta(gt=0, description="a positive number of seconds")] = 1800.0
    profiles: Annotated[Mapping[str, Any], Meta(description="a table of profiles")] = dataclasses.field(
        default_factory=dict
    )
    devices: Annotated[Mapping[str, Any], Meta(description="a table of devices")] = dataclasses.field(
        default_factory=dict
    )


def settings(start: Path | None = None) -> Settings:
    """Return the settings of the project that holds the folder `start`, by default the working folder."""
    root = project_root(start or Path.cwd())
    return _settings(
        root, _read_text(root / "pyproject.toml"), *map(os.environ.get, (MATMUL_PRECISION, LOCATE))
    )


def is_exploring() -> bool:
    """Return whether `parity check --explore` has asked for every check to go beyond its inputs."""
    if (chosen := os.environ.get(EXPLORE)) not in (None, "", "on"):
        raise UnusableError(f"{EXPLORE} must be on or unset, not {chosen!r}.")
    return bool(chosen)


def cache_folder() -> Path | None:
    """Return where measurements are kept; None if `PARITY_CACHE` is "off"."""
    chosen = os.environ.get("PARITY_CACHE")
    if not chosen:
        return platformdirs.user_cache_path("param-decomp-parity") / "measurements"
    try:
        return None if chosen == "off" else Path(chosen).expanduser()
    except RuntimeError:
        raise UnusableError(
            f"PARITY_CACHE is {chosen!r}, but this machine has no home folder for {Path(chosen).parts[0]!r}. "
            'Set it to the full path of a folder, or to "off".'
        ) from None


def cache_entries(folder: Path) -> list[Path]:
    """List the measurements in a cache folder.

    It may hold the user's files too, so only names that are digests count.
    """
    return list(folder.glob(f"{'[0-9a-f]' * 64}.npz"))


def pyproject(root: Path) -> dict[str, Any]:
    """Return all the tables of a project's `pyproject.toml`; none if there is no such file."""
    file = root / "pyproject.toml"
    return _parse_toml(file, _read_text(file))


def byte_order_advice(root: Path) -> str:
    """Return advice if `pyproject.toml` starts with a byte order mark, and "" if not.

    pytest then refuses to start, and says only "Invalid statement".
    """
    file = root / "pyproject.toml"
    if not (file.is_file() and file.read_bytes().startswith(codecs.BOM_UTF8)):
        return ""
    return f"{file} starts with a byte order mark, which pytest refuses. Save it as UTF-8 without one."


def project_root(start: Path) -> Path:
    """Return the nearest folder at or above `start` that is a project's root, or else `start` itself."""
    start = start.absolute()
    for folder in (start, *start.parents):
        if any((folder / marker).exists() for marker in _ROOT_FILES):
            return folder
    return start


def import_from(root: Path) -> None:
    """Put a project on `sys.path`: its root first, as `python -m pytest` does, and its src/ last."""
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    if (root / "src").is_dir() and str(root / "src") not in sys.path:
        sys.path.append(str(root / "src"))


def parse_table(table: object, kind: type[T], where: str, **given: Any) -> T:
    """Validate a TOML table and return it as a `kind`, which is a dataclass or a `msgspec.Struct`.

    `where` starts each error message.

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
    """Return a sentence that names the nearest known word, or else all of them."""
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig") if file.is_file() else ""
    except OSError as error:
        raise UnusableError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UnusableError(
            f"{file} is in another encoding than UTF-8, such as UTF-16 or Windows-1252. Save it as UTF-8."
        ) from None


def _parse_toml(file: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UnusableError(f"{file} is not valid TOML: {error}") from None


# Every check asks for the settings. Keyed by the text, the cache still sees an edit at once.
@functools.lru_cache(maxsize=8)
def _settings(root: Path, text: str, precision: str | None, locate: str | None) -> Settings:
    file = root / "pyproject.toml"
    tools = _parse_toml(file, text).get("tool", {})
    table = tools.get("parity", {}) if isinstance(tools, dict) else {}
    found = parse_table(table, Settings, f"{file}: [tool.parity]", root=root)
    if precision:
        chosen = parse_table({"matmul_precision": precision}, Settings, MATMUL_PRECISION, root=root)
        found = dataclasses.replace(found, matmul_precision=chosen.matmul_precision)
    if locate not in (None, "", "off"):
        raise UnusableError(f"{LOCATE} must be off or unset, not {locate!r}.")
    return dataclasses.replace(found, locate_seconds=0.0) if locate else found
