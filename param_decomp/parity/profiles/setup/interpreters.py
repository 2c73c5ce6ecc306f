"""Getting a Python of another version, or for another CPU."""

import contextlib
from pathlib import Path

from ...errors import UnusableError
from . import tools
from .installer import Target
from .inventory import Version, dotted
from .tools import Say

_CONDA_PLATFORMS = {"aarch64": "linux-aarch64", "x86_64": "linux-64"}


def installed(python: Version) -> Path | None:
    """An interpreter of that version that is on this machine already."""
    name = dotted(python)
    with contextlib.suppress(UnusableError):
        # pyenv puts a stub for every version on PATH, which runs only if asked in this way.
        ask = (f"python{name}", "-I", "-c", "import sys, venv; print(sys.executable)")
        return Path(tools.run(*ask, env={"PYENV_VERSION": name}, seconds=60).splitlines()[0])
    if uv := tools.find("uv"):
        with contextlib.suppress(UnusableError):
            return Path(tools.run(uv, "python", "find", "--no-project", name, seconds=60).splitlines()[0])
    return None


def fetched(target: Target, folder: Path, say: Say) -> Path:
    """An interpreter that is put into `folder` by whichever of conda and uv the user has."""
    name, failures = dotted(target.python), []
    conda = ["create", "--yes", "--quiet", "--prefix", str(folder), "-c", "conda-forge", f"python={name}"]
    uv = ["python", "install", "--no-bin", "--install-dir", str(folder), f"cpython-{name}"]
    if target.cpu:
        conda += ["--platform", _CONDA_PLATFORMS[target.cpu]]
        uv[-1] += f"-linux-{target.cpu}-gnu"
    for way, arguments in {"micromamba": conda, "mamba": conda, "conda": conda, "uv": uv}.items():
        if program := tools.find(way):
            say(f"Fetching Python {name} with {way}")
            try:
                tools.run(program, *arguments)
            except UnusableError as error:
                failures.append(f"\n{error}")
                continue
            for interpreter in (*folder.glob(f"bin/python{name}"), *folder.glob(f"*/bin/python{name}")):
                return interpreter
    raise UnusableError(
        f"Set-up can fetch Python {name} if uv or micromamba is installed.{''.join(failures)}"
    )
