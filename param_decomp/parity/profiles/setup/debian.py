"""Debian's or Ubuntu's packages for any architecture, unpacked into a folder without root."""

import dataclasses
import platform
import re
import shutil
import urllib.parse
from pathlib import Path

from ...errors import UnusableError
from ...processes.child import tail
from . import tools

# The system's hooks would clean or refresh the system's own caches.
_HOOKS = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success", "Post-Invoke-Stats")


def family() -> str | None:
    """Whether this system is a kind of "ubuntu" or of "debian"; None if it is neither."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    kin = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    has_tools = shutil.which("apt-get") and shutil.which("dpkg-deb")
    return next((name for name in ("ubuntu", "debian") if name in kin and has_tools), None)


@dataclasses.dataclass(frozen=True)
class Apt:
    """apt with the system's sources, and a state of its own in which nothing is installed."""

    state: Path

    def version(self, package: str) -> str | None:
        """The version of a package that apt would fetch, if any."""
        policy = self._run("apt-cache", "policy", package)
        found = re.search(rf"^{re.escape(package)}(:\w+)?:\n.*\n *Candidate: (\d\S*)", policy, re.M)
        return found[2] if found else None

    def unpack(self, packages: list[str], root: Path) -> None:
        """Unpack some packages, and all that they depend on, under `root`."""
        self._run("apt-get", "install", "--download-only", "--yes", "--no-install-recommends", *packages)
        for archive in sorted((self.state / "cache" / "archives").glob("*.deb")):
            tools.run("dpkg-deb", "--extract", archive, root)
            archive.unlink()

    def update(self) -> str:
        """Fetch the lists of packages. Returns apt's last words, which explain any list that is missing."""
        try:
            return tail(self._run("apt-get", "update"), 8)
        except UnusableError as error:
            # One third-party source without this architecture is enough for that, and may not matter.
            return str(error)

    def _run(self, program: str, *arguments: str) -> str:
        return tools.run(program, "-c", self.state / "apt.conf", *arguments, env={"LC_ALL": "C"})


def private_apt(state: Path, architecture: str, *, foreign: bool) -> Apt:
    """An `Apt` for one of Debian's architectures, such as "arm64", that writes only under `state`."""
    for folder in ("lists/partial", "cache/archives/partial"):
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    options = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::State::lists": state / "lists",
        "Dir::Cache": state / "cache",
        "Dir::Cache::archives": state / "cache" / "archives",
        "Dir::Cache::pkgcache": "pkgcache.bin",
        "Dir::Log": state,
        "APT::Architecture": architecture,
        "APT::Architectures::": architecture,
        "Acquire::Languages": "none",
        "Debug::NoLocking": "true",
    }
    if foreign and family() == "ubuntu":
        (state / "sources.list").write_text(_ubuntu_sources(architecture))
        options |= {"Dir::Etc::SourceList": state / "sources.list", "Dir::Etc::SourceParts": state / "none"}
    cleared = ["APT::Architectures", "Acquire::Languages", *(f"APT::Update::{hook}" for hook in _HOOKS)]
    lines = [*(f"#clear {key};" for key in cleared), *(f'{key} "{value}";' for key, value in options.items())]
    (state / "apt.conf").write_text("\n".join(lines) + "\n")
    return Apt(state)


def twin_archive(address: str, architecture: str) -> str:
    """Ubuntu keeps x86 and Arm apart: the address of the archive for `architecture` beside a given one."""
    parts = urllib.parse.urlsplit(address.rstrip("/"))
    path = re.sub(r"/ubuntu(-ports)?$", "/ubuntu" if architecture == "amd64" else "/ubuntu-ports", parts.path)
    # The main servers differ in their first label too; a mirror serves both from one host.
    label = "archive." if architecture == "amd64" else "ports."
    host = re.sub(r"^(.*\.)?(archive|security|ports)\.(?=ubuntu\.)", label, parts.netloc)
    return parts._replace(netloc=host, path=path).geturl()


def _ubuntu_sources(architecture: str) -> str:
    form = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = tools.run(
        "apt-get", "indextargets", "--no-release-info", "--format", form, "Identifier: Packages"
    )
    lines = set()
    for address, suite, component in re.findall(r"^(\S+) (\S+) (main|universe)$", listing, re.M):
        if address.startswith("mirror+file:"):
            address = Path(address.removeprefix("mirror+file:").rstrip("/")).read_text().split()[0]
        if re.fullmatch(r"/(.*/)?ubuntu(-ports)?/?", urllib.parse.urlsplit(address).path):
            lines.add(f"deb {twin_archive(address, architecture)} {suite} {component}\n")
    return "".join(sorted(lines))
