"""The packages that are installed here, and the installer that fetches others."""

import csv
import dataclasses
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from site import getsitepackages, getusersitepackages
from typing import NamedTuple

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from ..errors import UnusableError
from .child import run

VERSION = r"\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*"
REQUIREMENT = rf"(?P<name>[A-Za-z0-9][\w.-]*)==(?P<version>{VERSION})"


class Release(NamedTuple):
    """One version of a package, under its normalised name. As text it is a requirement."""

    name: str
    version: str

    @property
    def packages(self) -> tuple[str, ...]:
        """The packages that must have this version."""
        return ("jax", "jaxlib") if self.name in ("jax", "jaxlib") else (self.name,)

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


@dataclasses.dataclass(frozen=True)
class Package:
    """An installed distribution. `files` maps each path under `home` to its hash, and may be empty."""

    name: str
    version: str
    home: Path
    files: dict[str, str]
    # It holds no compiled code, so the same files serve any Python on any CPU.
    is_pure: bool
    # It came from a folder, a repository or a URL, so its name on an index may be a stranger's.
    is_direct: bool
    requires: frozenset[str]


def parse_release(text: str) -> Release | None:
    """Read a requirement such as "optax==0.2.5". Returns None for any other text."""
    match = re.fullmatch(REQUIREMENT, text)
    return Release(canonicalize_name(match["name"]), match["version"]) if match else None


def site_folders() -> list[Path]:
    """Return the folders that hold the user's packages, in the order in which Python searches them."""
    known = {*getsitepackages(), getusersitepackages()}
    return [Path(entry) for entry in dict.fromkeys(sys.path) if entry in known]


def packages(folders: Iterable[Path] | None = None) -> dict[str, Package]:
    """Return the packages in some folders, by default the user's, by normalised name."""
    found: dict[str, Package] = {}
    for folder in site_folders() if folders is None else folders:
        for distribution in importlib.metadata.distributions(path=[str(folder)]):
            if package := _read(distribution, folder):
                found.setdefault(package.name, package)
    return found


def versions_behind(files: Iterable[str]) -> dict[str, str]:
    """Return the version of each installed package that holds one of these files, wherever it lies."""
    paths = {Path(file) for file in files if Path(file).is_absolute()}
    parents = {parent for path in paths for parent in path.parents}
    versions: dict[str, str] = {}
    for home in (folder for folder in sorted(parents) if any(folder.glob("*.dist-info"))):
        inside = [path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)]
        versions |= {x.name: x.version for x in _packages_in(home) if not x.files.keys().isdisjoint(inside)}
    return versions


@functools.cache
def _packages_in(folder: Path) -> list[Package]:
    return list(packages([folder]).values())


def path_files() -> list[Path]:
    """Return the `.pth` files among the user's packages."""
    return [file for folder in site_folders() for file in sorted(folder.glob("*.pth"))]


def dependents(name: str, among: Mapping[str, Package]) -> set[str]:
    """Return the packages that need `name`, directly or through others."""
    reached = {name}
    while more := {other for other, package in among.items() if package.requires & reached} - reached:
        reached |= more
    return reached - {name}


def uv(*arguments: str | Path) -> None:
    """Run the uv that is installed with this package. It reads the user's own uv configuration."""
    try:
        program = find_uv_bin()
    except FileNotFoundError:
        raise UnusableError("The uv package has lost its program. Install uv again.") from None
    run(program, "--quiet", *arguments)


def _read(distribution: importlib.metadata.Distribution, home: Path) -> Package | None:
    """Read an installed distribution.

    Returns None for the folder that an interrupted install or uninstall leaves behind.
    """
    try:
        metadata = distribution.metadata
    except FileNotFoundError:
        return None
    if not metadata or "Name" not in metadata or "Version" not in metadata:
        return None
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    files = {row[0]: row[1] for row in rows if len(row) > 1 and not row[0].startswith(("..", "/"))}
    tags = re.findall(r"^Tag: *(\S+)", distribution.read_text("WHEEL") or "", re.M)
    needs = [
        line for line in metadata.get_all("Requires-Dist") or () if not re.search(r"\bextra\b *==", line)
    ]
    return Package(
        name=canonicalize_name(metadata["Name"]),
        version=metadata["Version"],
        home=home,
        files={path: digest for path, digest in files.items() if not path.endswith(".pyc")},
        is_pure=all(tag.endswith("-any") for tag in tags) and not any(path.endswith(".so") for path in files),
        is_direct=_is_direct(distribution),
        requires=frozenset(canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in needs),
    )


def _is_direct(distribution: importlib.metadata.Distribution) -> bool:
    # conda records the folder in which it built a package that anyone can fetch by name.
    from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return distribution.read_text("direct_url.json") is not None and not from_conda
