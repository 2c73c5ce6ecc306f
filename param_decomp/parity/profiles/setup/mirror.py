"""Giving another Python environment the user's packages.

Whatever can run there as it is gets linked from the user's own files. That carries over private packages,
and the editable install of their project. Compiled packages are fetched for the target, at the same versions.
"""

import filecmp
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from ...errors import UnusableError
from . import inventory
from .installer import Installer, Target
from .inventory import Package
from .tools import Say

# These fit one jaxlib and one accelerator, and a build runs on the CPU.
_PLUGINS = re.compile(r"jax-.*-(plugin|pjrt)|jax-metal|libtpu.*")
# Gigabytes that an emulated machine could never use.
_GPU_LIBRARIES = re.compile(r"nvidia-.*|cuda-.*|triton")
_ESSENTIAL = ("jaxlib", "numpy", "scipy", "ml-dtypes", "psutil")


def mirror(
    site: Path, target: Target, installer: Installer, say: Say, without: Collection[str] = ()
) -> list[str]:
    """Fill the site-packages folder `site`. Returns a note for each package that had to be left out."""
    same = target == Target(inventory.OWN_PYTHON)
    wanted = [
        package
        for name, package in inventory.packages().items()
        if not (
            name in without or _PLUGINS.fullmatch(name) or (target.cpu and _GPU_LIBRARIES.fullmatch(name))
        )
    ]
    linked = [package for package in wanted if package.files and (package.is_pure or same)]
    others = [package for package in wanted if not (package.files and (package.is_pure or same))]
    say(f"Copying {len(linked)} of your packages")
    site.mkdir(parents=True, exist_ok=True)
    for package in linked:
        for path in package.files:
            _link(package.home / path, site / path)
    _copy_loose_paths(site)
    missing = [package for package in others if package.is_direct]
    if fetched := [package for package in others if not package.is_direct]:
        say(f"Fetching {len(fetched)} compiled packages")
        # These come first and alone, so that an index out of reach is one error and not one per package.
        essential = [package for package in fetched if package.name in _ESSENTIAL]
        try:
            _fetch([_exact(package) for package in essential], site, target, installer)
        except UnusableError as error:
            raise UnusableError(f"Cannot fetch {', '.join(map(_exact, essential))}: {error}") from None
        missing += _fetch_each([p for p in fetched if p not in essential], site, target, installer)
    if target.python == inventory.OWN_PYTHON:
        _adopt_bytecode(wanted, site)
    return [f"{package.name} is left out, since no wheel of it fits" for package in missing]


def changes(site: Path) -> list[str]:
    """A note for each package that `site` has at another version than the user."""
    theirs = inventory.packages()
    return [
        f"{name} {package.version} stands in for your {theirs[name].version}"
        for name, package in sorted(inventory.packages([site]).items())
        if name in theirs and theirs[name].version != package.version
    ]


def _fetch_each(packages: list[Package], site: Path, target: Target, installer: Installer) -> list[Package]:
    """Fetch what can be had, halving the list to find what cannot. Returns the latter."""
    attempts = [[_exact(package) for package in packages]]
    if len(packages) == 1:
        attempts.append([packages[0].name])
    for requirements in attempts:
        try:
            _fetch(requirements, site, target, installer)
        except UnusableError:
            continue
        return []
    if len(packages) == 1:
        return packages
    half = len(packages) // 2
    return [
        p for part in (packages[:half], packages[half:]) for p in _fetch_each(part, site, target, installer)
    ]


def _fetch(requirements: list[str], site: Path, target: Target, installer: Installer) -> None:
    if requirements:
        # pip will not add to a folder that two packages share.
        with tempfile.TemporaryDirectory(dir=site.parent) as staging:
            installer.fetch(requirements, Path(staging), target)
            for file in Path(staging).rglob("*"):
                _link(file, site / file.relative_to(staging))


def _exact(package: Package) -> str:
    # A local label such as +cpu belongs to one machine's build.
    return f"{package.name}=={package.version.partition('+')[0]}"


def _link(source: Path, destination: Path) -> None:
    """Hard links cost no space, and installers replace a file rather than write into it."""
    if source.is_file() and not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source.resolve(), destination)
        except OSError:
            shutil.copy2(source, destination)


def _adopt_bytecode(packages: list[Package], site: Path) -> None:
    """Bytecode is the same on every CPU, and takes an emulated one many times as long to make."""
    for source, copy in ((p.home / f, site / f) for p in packages for f in p.files if f.endswith(".py")):
        compiled = Path(importlib.util.cache_from_source(str(source)))
        if compiled.is_file() and copy.is_file() and filecmp.cmp(source, copy):
            # Bytecode is valid only beside a source file of the right date.
            copy.unlink()
            _link(source, copy)
            _link(compiled, Path(importlib.util.cache_from_source(str(copy))))


def _copy_loose_paths(site: Path) -> None:
    """Carry over folders added by `setup.py develop`, `conda develop` or by hand, which no package lists."""
    lines = [
        folder / line
        for folder in inventory.site_folders()
        for file in sorted(folder.glob("*.pth"))
        for line in file.read_text("utf-8-sig", errors="replace").splitlines()
        if line.strip() and not line.startswith(("#", "import ", "import\t"))
    ]
    (site / "parity-mirror.pth").write_text("".join(f"{line}\n" for line in lines), "utf-8")
