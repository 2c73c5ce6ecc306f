"""A `pyproject.toml` that was saved with a byte order mark, which tomllib and so pytest refuse."""

import codecs
import shlex
import tomllib
from pathlib import Path

from ..settings import decoded

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# pytest takes the first of these that exists, or else the first of the others that has its section.
_OWN_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")
_SHARED_FILES = {"tox.ini": b"[pytest]", "setup.cfg": b"[tool:pytest]"}


def read_pyproject(root: Path) -> str:
    """The file's text however it was saved; empty if there is none. `settings` has found it valid."""
    return decoded(_content(root / "pyproject.toml"))


def pytest_options(root: Path, scratch: Path) -> list[str]:
    """Options that give pytest the project's settings, from a clean copy in `scratch` if it needs one."""
    if not _content(root / "pyproject.toml").startswith(_MARKS):
        return []
    text = read_pyproject(root)
    table = tomllib.loads(text).get("tool", {}).get("pytest", {})
    others = [name for name in _OWN_FILES if (root / name).is_file()]
    others += [
        name for name, section in _SHARED_FILES.items() if not table and section in _content(root / name)
    ]
    if others:
        return ["-c", str(root / others[0])]
    copy = scratch / "pyproject.toml"
    copy.write_bytes(text.encode())
    # These three would otherwise be taken from where the copy lies.
    paths = table.get("ini_options", table).get("pythonpath", [])
    paths = [str(root / path) for path in (shlex.split(paths) if isinstance(paths, str) else paths)]
    return [
        "-c",
        str(copy),
        f"--rootdir={root}",
        f"--confcutdir={root}",
        "-o",
        f"pythonpath={shlex.join(paths)}",
    ]


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
