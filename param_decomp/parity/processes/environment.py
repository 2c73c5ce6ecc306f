"""The one place that builds the environment of xdist workers and of every child process.

Three layers, weakest first: our defaults, what the user set, and what the child is for (a profile's
settings, a number of devices). `XLA_FLAGS` merges flag by flag; other variables are replaced whole.
"""

import dataclasses
import os
import re
from collections.abc import Mapping

# JAX takes three quarters of a GPU's memory when it starts, which leaves none for a second process.
DEFAULTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

# XLA splits on white space, except inside a quoted value.
_FLAG = re.compile(r"""[^\s=]+=(?:"(?:\\.|[^"\\])*"|'[^']*')|\S+""")


@dataclasses.dataclass(frozen=True)
class Environment:
    """The variables to set on top of the user's, and a note for each setting of theirs that gave way."""

    variables: dict[str, str]
    notes: tuple[str, ...]

    def all_variables(self) -> dict[str, str]:
        return {**os.environ, **self.variables}


def build(
    wanted: Mapping[str, str] | None = None,
    *,
    defaults: Mapping[str, str] | None = None,
    user: Mapping[str, str] | None = None,
) -> Environment:
    """Layer `wanted` over `user` (by default this process's environment), and both over the defaults."""
    user = os.environ if user is None else user
    wanted, defaults = dict(wanted or {}), {**DEFAULTS, **(defaults or {})}
    weak, theirs, strong = (parse_flags(layer.get("XLA_FLAGS", "")) for layer in (defaults, user, wanted))
    variables = {**{name: user.get(name, value) for name, value in defaults.items()}, **wanted}
    if flags := {**weak, **theirs, **strong}:
        variables["XLA_FLAGS"] = " ".join(flags.values())
    given_way = [
        *((flag, theirs[name]) for name, flag in strong.items() if theirs.get(name, flag) != flag),
        *(
            (f"{name}={value}", f"{name}={user[name]}")
            for name, value in wanted.items()
            if name != "XLA_FLAGS" and user.get(name, value) != value
        ),
    ]
    return Environment(variables, tuple(f"{new} replaces your {old}" for new, old in given_way))


def with_devices(count: int) -> Environment:
    """Return an environment in which JAX has `count` CPU devices and no others."""
    return build(
        {
            "JAX_PLATFORMS": "cpu",
            # The variable outranks the flag in JAX, and survives a conftest.py that assigns XLA_FLAGS.
            "JAX_NUM_CPU_DEVICES": str(count),
            "XLA_FLAGS": f"--xla_force_host_platform_device_count={count}",
        }
    )


def missing_settings(wanted: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """Return the settings of `wanted` that the environment `found` lacks."""
    flags = parse_flags(found.get("XLA_FLAGS", ""))
    return [
        *(flag for name, flag in parse_flags(wanted.get("XLA_FLAGS", "")).items() if flags.get(name) != flag),
        *(f"{k}={value}" for k, value in wanted.items() if k != "XLA_FLAGS" and found.get(k) != value),
    ]


def parse_flags(text: str) -> dict[str, str]:
    """Return each flag of an `XLA_FLAGS` value by its name. As in XLA, the last mention of a flag counts."""
    # XLA reads a value that does not start with "-" as the name of a file of flags.
    if text.strip() and not text.lstrip().startswith("-") and os.path.isfile(text):
        with open(text, encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    return {flag.partition("=")[0]: flag for flag in _FLAG.findall(text)}
