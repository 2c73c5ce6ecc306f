"""From a profile to the command line and the environment that run something under it."""

import dataclasses
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..accelerators import SIMULATED_DEVICE
from ..errors import UnusableError
from ..processes import environment
from ..processes.child import Child
from .setup import builds
from .table import NATIVE, Profile

_MODULES = {"parity": "param_decomp.parity", "pytest": "pytest"}


@dataclasses.dataclass(frozen=True)
class Launch:
    """A profile, resolved for one project."""

    profile: Profile
    root: Path
    environment: environment.Environment

    @property
    def python(self) -> str:
        if self.profile.is_built:
            return str(builds.python_of(self.profile))
        python = self.profile.python or sys.executable
        if self.profile.prefix or os.sep not in python:
            return python
        # A relative path is from the project's root, wherever the command was typed.
        return str(self.root / os.path.expanduser(python))

    def module(self, name: str, *arguments: str) -> list[str]:
        """Return the words that run a module with the profile's interpreter."""
        return [self.python, "-P", "-m", name, *arguments]

    def with_prefix(self, words: Sequence[str], extra: Mapping[str, str] | None = None) -> list[str]:
        """Put the profile's prefix before a command.

        Variables go as words of the command, since ssh and docker drop them.
        """
        if not self.profile.prefix:
            return list(words)
        variables = {**self.environment.variables, **(extra or {})}
        words = ["env", *(f"{name}={value}" for name, value in variables.items()), *words]
        if self.profile.directory or self.profile.shell:
            folder = Path(self.profile.directory or self.root, Path.cwd().relative_to(self.root))
            words = ["sh", "-c", 'cd "$0" && exec "$@"', folder.as_posix(), *words]
        prefix = [word.replace("{root}", str(self.root)) for word in self.profile.prefix]
        return [*prefix, shlex.join(words)] if self.profile.shell else [*prefix, *words]

    def start(self, words: Sequence[str], extra: Mapping[str, str] | None = None) -> Child:
        """Start a command under the profile, with `extra` variables for this command alone."""
        return Child(self.with_prefix(words, extra), {**self.environment.all_variables(), **(extra or {})})

    def run(self, words: Sequence[str]) -> int:
        """Run a user's command in the foreground, and return its exit status."""
        program, *arguments = words
        if program in _MODULES:
            words = self.module(_MODULES[program], *arguments)
        elif program in ("python", "python3"):
            words = [self.python, *arguments]
        elif self.profile.is_built:
            raise UnusableError(
                f"{program} would not use the Python of {self.profile.name}. "
                "Start with parity, pytest or python."
            )
        try:
            return subprocess.run(self.with_prefix(words), env=self.environment.all_variables()).returncode
        except OSError as error:
            raise UnusableError(f"Cannot start {program}: {error.strerror}.") from None


def launch(profile: Profile, root: Path) -> Launch:
    """Resolve a profile against the user's environment."""
    defaults = dict(profile.defaults)
    if profile.name != NATIVE:
        # Profiles run side by side, the cache's writes are not atomic, and its key omits most variables.
        defaults["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    wanted = profile.variables()
    if os.environ.get(SIMULATED_DEVICE):  # A column is simulated only if its heading says so.
        wanted.setdefault(SIMULATED_DEVICE, "")
    return Launch(profile, root, environment.build(wanted, defaults=defaults))
