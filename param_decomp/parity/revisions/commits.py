"""The project's modules as they were at a git commit, from a copy of its files in a temporary folder."""

import atexit
import filecmp
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..errors import RevisionError
from ..reports.paths import name_revision
from .namespace import Namespace, is_installed, present_locations

# Git sets these for a hook, which may be what runs the tests.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
# Under other values, filling an index of our own could write into .git, run a hook, or leave files out.
_SETTINGS = ("core.splitIndex=false", "core.fsmonitor=false", "core.sparseCheckout=false")
_SUBMODULE_MODE = "160000"


class Commit(Namespace):
    """`top` is the repository's working tree, and `root` is the project's root in it."""

    def __init__(self, label: str, commit: str, top: Path, root: Path) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="parity-revision-")).resolve()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        self._top, self._root, self._copy = top, root, scratch / "files"
        _copy_files(top, commit, self._copy, scratch / "index")
        name_revision(self._copy, label)
        super().__init__(label, self._folders_for)

    @property
    def is_unchanged(self) -> bool:
        """Whether each of its files that has been imported is the same in the working tree."""
        files = (Path(file) for module in self._modules.values() if (file := vars(module).get("__file__")))
        names = [str(file.relative_to(self._copy)) for file in files if file.is_relative_to(self._copy)]
        return len(filecmp.cmpfiles(self._copy, self._top, names, shallow=False)[0]) == len(names)

    def _folders_for(self, name: str) -> list[Path] | None:
        """A module is the project's if it lies in the working tree, or lay where the project's are found.

        The second holds for one that has been deleted, or that is imported from an installed copy.
        """
        present = present_locations(name)
        inside = [place.parent for place in present if self._holds(place)]
        now = [*inside, *filter(self._holds, _resolved(tuple(sys.path))), self._root, self._root / "src"]
        folders = [path for path in _resolved(tuple(sys.path)) if path.is_relative_to(self._copy)]
        folders += [self._copy / folder.relative_to(self._top) for folder in dict.fromkeys(now)]
        # A folder of logs or data may have the name of an installed package.
        is_regular = any(place.is_file() or (place / "__init__.py").is_file() for place in present)
        signs = [f"{name}.py", f"{name}/__init__.py", *([] if is_regular else [name])]
        return folders if inside or any((x / sign).exists() for x in folders for sign in signs) else None

    def _holds(self, path: Path) -> bool:
        return path.is_relative_to(self._top) and not is_installed(path)


def commit_at(revision: str, root: Path) -> Commit:
    """Open a revision of the repository that holds a project. Raises `RevisionError`."""
    __tracebackhide__ = True
    try:
        top = Path(_git(root, "rev-parse", "--show-toplevel")).resolve()
    except RevisionError as error:
        raise RevisionError(f"parity.at needs a git repository around {root}. {error}") from None
    try:
        named = _git(top, "rev-parse", "--verify", "--end-of-options", revision)
        commit = _git(top, "rev-parse", "--verify", f"{named}^{{commit}}")
    except RevisionError:
        raise RevisionError(_why_unknown(revision, top)) from None
    return _open(revision, commit, top, root.resolve())


_open = functools.cache(Commit)


def _why_unknown(revision: str, top: Path) -> str:
    if _git(top, "rev-parse", "--is-shallow-repository") == "true":
        return (
            f"{top} is a shallow clone, which does not hold the revision {revision!r}. Run `git fetch "
            "--unshallow`, or in GitHub Actions give actions/checkout `fetch-depth: 0`."
        )
    if not _git(top, "rev-list", "--all", "--max-count=1"):
        return f"{top} has no commit yet, so there is no {revision!r}. Commit the old code first."
    return (
        f"git knows no revision {revision!r} in {top}. Give a commit, a tag or a branch that has been "
        "fetched, such as 'HEAD' or 'origin/main', or a release such as 'optax==0.2.5'."
    )


def _copy_files(repository: Path, commit: str, folder: Path, index: Path) -> None:
    """Write a commit's files through an index of our own. `git archive` would obey export-ignore."""
    folder.mkdir(exist_ok=True)
    _git(repository, "read-tree", commit, index=index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    for entry in filter(None, _git(repository, "ls-tree", "-rz", commit).split("\0")):
        details, _, path = entry.partition("\t")
        mode, _, pinned = details.split()
        if mode == _SUBMODULE_MODE and (repository / path / ".git").exists():
            _copy_files(repository / path, pinned, folder / path, index)


def _git(repository: Path, *words: str, index: Path | None = None) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
    # Large files stay pointers, since they could take gigabytes and the network.
    env |= {"GIT_LFS_SKIP_SMUDGE": "1"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    options = [word for setting in (*_SETTINGS, f"core.hooksPath={os.devnull}") for word in ("-c", setting)]
    try:
        ran = subprocess.run(["git", *options, *words], cwd=repository, env=env, capture_output=True)
    except OSError as error:
        raise RevisionError(f"git cannot be started: {error.strerror}.") from None
    if ran.returncode:
        raise RevisionError(f"`git {words[0]}` in {repository} said: {os.fsdecode(ran.stderr).strip()}")
    return os.fsdecode(ran.stdout).removesuffix("\n")


@functools.lru_cache(maxsize=4)
def _resolved(entries: tuple[str, ...]) -> list[Path]:
    return [Path(entry).resolve() for entry in entries]
