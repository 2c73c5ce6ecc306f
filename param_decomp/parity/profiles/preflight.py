"""Before any test: does a profile start, is it what it claims to be, and does it change any bits?"""

import dataclasses
import re
import threading

from packaging.version import Version

from ..errors import UnusableError
from ..processes import machine
from ..processes.child import Child
from .launch import Launch
from .setup import builds
from .table import Profile

# An emulated JAX starts in about 15 s, and a container may have to be pulled first.
_SECONDS = 600.0
_BAD_FLAG = re.compile(r"Unknown flags? in XLA_FLAGS: (.*)|Couldn't interpret (value .* for flag \w+)")


class UnavailableError(UnusableError):
    """A profile cannot run on this machine as it stands. Unlike a crash, `--profile all` skips it."""


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    """What the probe saw under a profile."""

    machine: dict[str, str]
    canary: dict[str, str]


def inspect(launch: Launch, seconds: float, stop: threading.Event | None = None) -> ProbeResult:
    """Probe a profile. It installs nothing, and runs none of the project's code."""
    profile, seconds = launch.profile, min(seconds, _SECONDS)
    if profile.needs not in (None, machine.architecture()):
        raise UnavailableError(f"It has a meaning only on {profile.needs}.")
    if profile.is_built and (problem := builds.problem(profile)):
        raise UnavailableError(problem)
    try:
        words = launch.module(f"{__package__}.probe", *(profile.release.packages if profile.release else ()))
        child = launch.start(words, {"JAX_ENABLE_COMPILATION_CACHE": "false"})
    except UnusableError as error:
        raise UnavailableError(str(error)) from None
    with child:
        for event in child.follow(seconds, stop):
            findings = ProbeResult(event["machine"], event["canary"])
            _confirm(profile, findings.machine)
            return findings
        if child.status is None:
            stack = "" if stop and stop.is_set() else child.stack()
            raise UnusableError(f"It did not start within {seconds:g} s.\n{stack}".strip())
        raise _startup_error(profile, child)


def _confirm(profile: Profile, found: dict[str, str]) -> None:
    """Raise unless the probe found the machine that the profile asks for.

    Something in the environment, such as PYTHONPATH, can make a profile native in all but name.
    """
    if profile.emulates and found["architecture"] != profile.emulates:
        raise UnusableError(f"It runs on {found['architecture']}, not on {profile.emulates}.")
    if (release := profile.release) and Version(found[release.name]) != Version(release.version):
        name = release.name
        raise UnusableError(f"It imports {name} {found[name]}. Is another {name} on PYTHONPATH?")
    if profile.platform not in (None, "cpu") and found["device"] == "cpu":
        raise UnavailableError(_no_device(profile))


def _no_device(profile: Profile) -> str:
    return f"JAX finds no {profile.platform} device. It needs the hardware, and JAX's plugin for it."


def _startup_error(profile: Profile, child: Child) -> UnusableError:
    output = child.output()
    if bad := _BAD_FLAG.search(output):
        what = f"know {bad[1].strip()}" if bad[1] else f"accept the {bad[2]}"
        return UnavailableError(f"This jaxlib does not {what} in XLA_FLAGS.")
    if profile.platform and "Unable to initialize backend" in output:
        return UnavailableError(f"{_no_device(profile)}\n{output.strip().splitlines()[-1]}")
    if child.signal:
        return UnusableError(f"It did not start: the probe {child.describe_exit()}")
    message = f"It did not start: the probe {child.describe_exit()}"
    if profile.prefix or profile.python:
        message += "\nIts `python` setting must name an interpreter that has this project installed."
    return UnavailableError(message)
