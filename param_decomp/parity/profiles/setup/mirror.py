"""The user's packages, and their mirror in another Python environment.

Whatever can run there as it is gets linked from the user's own files. That carries over private packages,
and the editable install of their project. Compiled packages are fetched for the target, at the same versions.
"""

import dataclasses
import filecmp
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from ...errors import UnusableError
from ...processes.packages import Package, packages, path_files, uv

# Reports one step of a set-up to the user.
ReportStep = Callable[[str], None]
# Major and minor, which is all that a wheel depends on.
PythonVersion = tuple[int, int]
OWN_PYTHON: PythonVersion = sys.version_info[:2]
# This package's `requires-python`.
OLDEST_PYTHON = (3, 11)

# These fit one jaxlib and one accelerator, and a build runs on the CPU.
_PLUGINS = re.compile(r"jax-.*-(plugin|pjrt)|jax-metal|libtpu.*")
# Gigabytes that an emulated machine could never use.
_GPU_LIBRARIES = re.compile(r"nvidia-.*|cuda-.*|triton")
# The compiled packages without which no check can run.
_ESSENTIAL = ("jaxlib", "numpy", "scipy", "ml-dtypes", "msgspec", "psutil")
# jaxlib's wheels need glibc 2.27, and every supported Debian and Ubuntu has at least this.
_LINUX = "manylinux_2_28"


@dataclasses.dataclass(frozen=True)
class WheelTarget:
    """What wheels must run on. `cpu` is as `uname -m` prints it, or None for this machine's."""

    python: PythonVersion
    cpu: str | None = None


def format_version(version: PythonVersion) -> str:
    return f"{version[0]}.{version[1]}"


def site_of(env: Path, python: PythonVersion) -> Path:
    """Return the site-packages folder of a virtual environment."""
    return env / "lib" / f"python{format_version(python)}" / "site-packages"


def fill(
    site: Path, target: WheelTarget, report_step: ReportStep, without: Collection[str] = ()
) -> list[str]:
    """Give the folder `site` the user's packages. Returns a note for each that had to be left out."""
    wanted = [
        package
        for name, package in packages().items()
        if name not in without and not _PLUGINS.fullmatch(name)
        if not (target.cpu and _GPU_LIBRARIES.fullmatch(name))
    ]
    linked = [p for p in wanted if p.files and (p.is_pure or target == WheelTarget(OWN_PYTHON))]
    compiled = [package for package in wanted if package not in linked]
    missing = [package for package in compiled if package.is_direct]
    site.mkdir(parents=True, exist_ok=True)
    # Fetching comes before linking, so that it cannot write through a link into the user's own files.
    if public := [package for package in compiled if not package.is_direct]:
        report_step(f"Fetching {len(public)} compiled packages")
        missing += _fetch_available(public, site, target)
    report_step(f"Copying {len(linked)} of your packages")
    for package in linked:
        for path in package.files:
            _link(package.home / path, site / path)
    _copy_loose_paths(site)
    if target.python == OWN_PYTHON:
        _adopt_bytecode(wanted, site)
    notes = [f"{package.name} is left out, since no wheel of it fits" for package in missing]
    if target.python != OWN_PYTHON:
        notes.append(
            f"Python {format_version(target.python)} stands in for your {format_version(OWN_PYTHON)}"
        )
    return notes


def changes(site: Path, without: Collection[str] = ()) -> list[str]:
    """Return a note for each package that `site` has at another version than the user."""
    theirs = packages()
    return [
        f"{name} {package.version} stands in for your {theirs[name].version}"
        for name, package in sorted(packages([site]).items())
        if name in theirs and name not in without and theirs[name].version != package.version
    ]


def fetch(requirements: list[str], site: Path, target: WheelTarget, *options: str) -> None:
    """Unpack the wheels of exactly these requirements into a folder."""
    fitting = ["--only-binary=:all:", f"--python-version={format_version(target.python)}"]
    if target.cpu:
        fitting.append(f"--python-platform={target.cpu}-{_LINUX}")
    place = ["--python", sys.executable, "--target", str(site)]
    uv("pip", "install", "--no-deps", *place, *fitting, *options, *requirements)


def _fetch_available(wanted: list[Package], site: Path, target: WheelTarget) -> list[Package]:
    """Fetch each package at the user's version, or else at another. Returns those that have no wheel."""

    def can_fetch(*requirements: str) -> bool:
        try:
            fetch(list(requirements), site, target)
        except UnusableError:
            return False
        return True

    # These come first and alone, so that an index out of reach is one error and not a note per package.
    if essential := [_exact(package) for package in wanted if package.name in _ESSENTIAL]:
        try:
            fetch(essential, site, target)
        except UnusableError as error:
            what = f"{', '.join(essential)} for Python {format_version(target.python)}"
            raise UnusableError(f"Cannot fetch {what}: {error}") from None
    rest = [package for package in wanted if package.name not in _ESSENTIAL]
    if not rest or can_fetch(*map(_exact, rest)):
        return []
    return [package for package in rest if not (can_fetch(_exact(package)) or can_fetch(package.name))]


def _exact(package: Package) -> str:
    # A local label such as +cpu belongs to one machine's build.
    return f"{package.name}=={package.version.partition('+')[0]}"


def _link(source: Path, destination: Path) -> None:
    """Hard-link a file, or else copy it.

    A link costs no space, and is safe because installers replace a file rather than write into it.
    """
    if source.is_file() and not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source.resolve(), destination)
        except OSError:  # The cache is on another disk.
            shutil.copy2(source, destination)


def _adopt_bytecode(wanted: list[Package], site: Path) -> None:
    """Reuse the user's bytecode.

    It is the same on every CPU, and takes an emulated one many times as long to make.
    """
    for source, copy in ((p.home / f, site / f) for p in wanted for f in p.files if f.endswith(".py")):
        compiled = Path(importlib.util.cache_from_source(str(source)))
        if compiled.is_file() and copy.is_file() and filecmp.cmp(source, copy):
            # Bytecode is valid only beside a source file of the right date.
            copy.unlink()
            _link(source, copy)
            _link(compiled, Path(importlib.util.cache_from_source(str(copy))))


def _copy_loose_paths(site: Path) -> None:
    """Carry over folders added by `setup.py develop`, `conda develop` or by hand, which no package lists."""
    lines = [
        file.parent / line
        for file in path_files()
        for line in file.read_text("utf-8-sig", errors="replace").splitlines()
        if line.strip() and not line.startswith(("#", "import ", "import\t"))
    ]
    (site / "parity-mirror.pth").write_text("".join(f"{line}\n" for line in lines), "utf-8")
