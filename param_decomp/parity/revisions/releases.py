"""The project's present modules, under another release of a library that is kept in the cache folder."""

import functools
import hashlib
import importlib.metadata
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..errors import RevisionError, UnusableError
from ..processes.packages import Package, Release, dependents, packages, uv
from ..reports.paths import name_revision
from .namespace import Namespace, is_installed, present_locations


@functools.cache
def under_release(release: Release) -> Namespace:
    """Install a release if need be. Whatever imports it, of the project or a library, is imported anew."""
    __tracebackhide__ = True
    theirs = packages()
    fetched: dict[str, Package] = {}
    wanted = [Requirement(str(release))]
    while wanted:
        requirement = wanted.pop()
        if (name := canonicalize_name(requirement.name)) not in fetched:
            fetched[name] = _fetch(requirement, release, theirs)
            wanted += _unmet_needs(fetched[name], theirs)
    homes = {module: package.home for package in fetched.values() for module in _top_modules([package])}
    users = _top_modules(theirs[name] for name in dependents(release.name, theirs) if theirs[name].is_pure)

    def folders_for(name: str) -> list[Path] | None:
        if name in homes:
            return [homes[name]]
        present = present_locations(name)
        is_own = any(name in users or not is_installed(place) for place in present)
        return [place.parent for place in present] if is_own else None

    return Namespace(str(release), folders_for, frozenset(homes))


def _fetch(requirement: Requirement, release: Release, theirs: Mapping[str, Package]) -> Package:
    __tracebackhide__ = True
    name, wanted = canonicalize_name(requirement.name), f"{requirement.name}{requirement.specifier}"
    if name == "jax" or "jax" in dependents(name, theirs) or (name in theirs and not theirs[name].is_pure):
        needs = "" if name == release.name else f", which needs {wanted}"
        raise RevisionError(
            f"parity.at cannot load {release}{needs}: one process can hold only one version of JAX, of what "
            "that imports, or of a compiled package. Pin the function, and run "
            f"`parity check --profile {release}`."
        )
    key = hashlib.sha256(f"{name}{requirement.specifier} {sys.implementation.cache_tag}".encode()).hexdigest()
    folder = (
        platformdirs.user_cache_path("param-decomp-parity").absolute() / "releases" / f"{name}-{key[:12]}"
    )
    if not folder.is_dir():
        try:
            _install(wanted, folder)
        except (UnusableError, OSError) as error:
            raise RevisionError(f"Cannot install {wanted} in {folder.parent}: {error}") from None
    if (package := packages([folder]).get(name)) is None:
        raise RevisionError(f"{folder} should hold {wanted}, and is damaged. Delete it.")
    name_revision(folder, str(Release(name, package.version)))
    return package


def _install(requirement: str, folder: Path) -> None:
    """Install into a draft and rename that, so that workers who race never see half a package."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        place = ("--python", sys.executable, "--target", draft)
        uv("pip", "install", "--no-deps", "--compile-bytecode", *place, requirement)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


def _unmet_needs(package: Package, theirs: Mapping[str, Package]) -> list[Requirement]:
    """List what a fetched package requires, and the user has at no version that it accepts."""
    (distribution,) = importlib.metadata.distributions(path=[str(package.home)])
    needs = map(Requirement, distribution.requires or ())
    return [
        need
        for need in needs
        if need.marker is None or need.marker.evaluate({"extra": ""})
        if not (own := theirs.get(canonicalize_name(need.name)))
        or not need.specifier.contains(own.version, prereleases=True)
    ]


def _top_modules(some: Iterable[Package]) -> set[str]:
    files = (file for package in some for file in package.files if file.endswith((".py", ".so")))
    return {file.partition("/")[0].partition(".")[0] for file in files}
