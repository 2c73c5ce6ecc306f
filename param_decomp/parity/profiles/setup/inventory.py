"""The packages of the user's own environment, which a profile's build mirrors."""

import csv
import dataclasses
import hashlib
import importlib.metadata
import re
import site
import sys
from collections.abc import Iterable
from pathlib import Path

# A Python version without its patch number.
Version = tuple[int, int]
OWN_PYTHON: Version = sys.version_info[:2]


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
    installer: str


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def site_folders() -> list[Path]:
    """The folders in which the user's packages are installed, in the order in which Python searches."""
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [Path(entry) for entry in dict.fromkeys(sys.path) if entry in known]


def packages(folders: Iterable[Path] | None = None) -> dict[str, Package]:
    """The packages in some folders, by default the user's, by normalised name."""
    found: dict[str, Package] = {}
    for folder in site_folders() if folders is None else folders:
        for distribution in importlib.metadata.distributions(path=[str(folder)]):
            if package := _read(distribution, folder):
                found.setdefault(package.name, package)
    return found


def summary() -> list[str]:
    """One line for Python and for each of the user's packages, which changes when that does."""
    lines = [f"python {dotted(OWN_PYTHON)}"]
    for name, package in sorted(packages().items()):
        # A project is reinstalled many times under one version.
        content = [item for item in package.files.items() if ".dist-info/" not in item[0]]
        digest = hashlib.sha256(repr(sorted(content)).encode()).hexdigest()[:12] if package.is_direct else ""
        lines.append(f"{name} {package.version} {digest}".strip())
    return lines


def dependents(name: str, among: dict[str, Package]) -> set[str]:
    """The packages that need `name`, directly or through others."""
    reached = {name}
    while more := {other for other, package in among.items() if package.requires & reached} - reached:
        reached |= more
    return reached - {name}


def _read(distribution: importlib.metadata.Distribution, home: Path) -> Package | None:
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
        name=_normalised(metadata["Name"]),
        version=metadata["Version"],
        home=home,
        files={path: digest for path, digest in files.items() if not path.endswith(".pyc")},
        is_pure=all(tag.endswith("-any") for tag in tags) and not any(path.endswith(".so") for path in files),
        is_direct=_is_direct(distribution),
        requires=frozenset(_normalised(re.split(r"[^\w.-]", line)[0]) for line in needs),
        installer=(distribution.read_text("INSTALLER") or "").strip(),
    )


def _is_direct(distribution: importlib.metadata.Distribution) -> bool:
    # conda records the folder in which it built a package that anyone can fetch by name.
    from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
    return distribution.read_text("direct_url.json") is not None and not from_conda


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
