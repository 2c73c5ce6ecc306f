"""pip and uv behind one interface, each with the indexes and settings that the user has given it."""

import dataclasses
import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import UnusableError
from . import inventory, tools
from .inventory import Version

# jaxlib's wheels need glibc 2.27, and every supported Debian and Ubuntu has at least this.
_GLIBC_MINOR = 28


@dataclasses.dataclass(frozen=True)
class Target:
    """What wheels must run on. `cpu` is as `uname -m` prints it, or None for this machine's."""

    python: Version
    cpu: str | None = None


@dataclasses.dataclass(frozen=True)
class Installer:
    """uv at the given path, or else this interpreter's pip."""

    uv: str | None

    def fetch(self, requirements: Sequence[str], folder: Path, target: Target, *options: str) -> None:
        """Unpack the wheels of exactly these requirements into a folder."""
        fitting = ["--no-deps", "--only-binary=:all:", f"--python-version={inventory.dotted(target.python)}"]
        if target.cpu and self.uv:
            fitting.append(f"--python-platform={target.cpu}-manylinux_2_{_GLIBC_MINOR}")
        elif target.cpu:
            # pip takes each tag literally, and does not know that older ones will do.
            tags = [*(f"manylinux_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "manylinux2014"]
            fitting += [f"--platform={tag}_{target.cpu}" for tag in tags]
        unpack, python = [f"--target={folder}", *options, *fitting], Path(sys.executable)
        if self.uv:
            self.install([*unpack, *requirements], python)
            return
        # The `pip install` that comes with Python 3.11 holds Requires-Python against the interpreter that
        # runs it. `pip download` holds it against the target, so that chooses the wheels.
        with tempfile.TemporaryDirectory() as wheels:
            download = ("download", "--quiet", "--no-input", f"--dest={wheels}")
            tools.run(python, "-m", "pip", *download, *fitting, *requirements)
            self.install([*unpack, "--ignore-requires-python", *map(str, Path(wheels).iterdir())], python)

    def install(self, arguments: Sequence[str], python: Path) -> None:
        """Install into an interpreter's environment. Both tools keep what is there if it fits."""
        if self.uv:
            tools.run(self.uv, "pip", "install", "--quiet", "--python", python, *arguments)
        else:
            elsewhere = () if python == Path(sys.executable) else ("--python", str(python))
            options = ("--quiet", "--no-input", "--no-compile")
            tools.run(sys.executable, "-m", "pip", *elsewhere, "install", *options, *arguments)


def choose(packages: dict[str, inventory.Package]) -> Installer:
    """The tool that installed the user's jax, which is the one that they have configured."""
    uv, has_pip = tools.find("uv"), importlib.util.find_spec("pip") is not None
    if not uv and not has_pip:
        raise UnusableError("Setting up a profile needs pip or uv. Run `python -m ensurepip`.")
    by_uv = "jax" in packages and packages["jax"].installer == "uv"
    return Installer(uv if by_uv or not has_pip else None)
