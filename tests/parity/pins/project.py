"""Miniature projects, in which the command and pytest run in this process as if each were a new one."""

import contextlib
import dataclasses
import importlib
import io
import itertools
import os
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from param_decomp import parity
from param_decomp.parity.cli.main import main
from param_decomp.parity.files.pin_format import decode, encode
from param_decomp.parity.pins.generator import registered_pins
from param_decomp.parity.regen.outcomes import RegenOptions, regenerate

REPOSITORY = Path(__file__).parents[3]
HEADER = "import jax, jax.numpy as jnp, numpy as np, pytest\nfrom param_decomp import parity\n"
X = "np.linspace(0.5, 2, 6, dtype='float32')"


def generator(name, reference="lambda x: x * 2", args=X):
    """The source of a generator."""
    return f"\n@parity.pin\ndef {name}():\n    return parity.Case({reference}, {args})\n"


@dataclasses.dataclass
class Ran:
    status: int
    text: str


@dataclasses.dataclass
class Project:
    root: Path

    def __post_init__(self):
        self.write("pyproject.toml", "")

    def write(self, name, text):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def module(self, name, *parts):
        """A Python file with the usual imports."""
        return self.write(name, HEADER + "".join(map(textwrap.dedent, parts)))

    def pins(self):
        return {
            str(file.relative_to(self.root)): file.read_bytes() for file in sorted(self.root.rglob("*.npz"))
        }

    def parity(self, *args, folder="."):
        with self._as_a_new_process(folder):
            result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        return Ran(result.exit_code, result.output)

    def pytest(self, *args, folder="."):
        quick = ["-q", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:unraisableexception"]
        with self._as_a_new_process(folder), contextlib.redirect_stdout(io.StringIO()) as output:
            status = pytest.main([*quick, "--capture=no", *args])
        return Ran(status, output.getvalue())

    @contextlib.contextmanager
    def _as_a_new_process(self, folder):
        def is_projects(name):
            return name.partition(".")[0] in ("tests", "fixtures", "conftest")

        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if is_projects(name)}
        known = set(sys.modules)
        importlib.invalidate_caches()
        try:
            with (
                mock.patch.object(sys, "path", [p for p in sys.path if Path(p).resolve() != REPOSITORY]),
                # Bytecode is keyed by size and whole seconds, so it would hide a quick edit.
                mock.patch.object(sys, "dont_write_bytecode", True),
                mock.patch.dict(os.environ),
                contextlib.chdir(self.root / folder),
            ):
                yield
        finally:
            for name in set(sys.modules) - known:
                if is_projects(name) or str(self.root) in repr(vars(sys.modules[name]).get("__spec__")):
                    del sys.modules[name]
            sys.modules.update(hidden)


class Bench:
    """Generators that are defined inside a test, with their pins in a temporary folder."""

    def __init__(self, root):
        self.root = root
        self.file = root / "pins" / "module" / "case.npz"

    def define(self, function, **parameters):
        """The function as the generator `module/case`. Each call stands for a new version of the module."""
        namespace = function.__globals__ | {"__file__": str(self.root / "module.py")}
        moved = types.FunctionType(function.__code__, namespace, "case", None, function.__closure__)
        self.namespace = namespace
        return parity.pin(**parameters)(moved)

    def regen(self, **mode):
        """The outcome for the first pin of the latest generator, after regenerating all of them."""
        outcomes = [
            regenerate(pin, RegenOptions(**mode), self.root) for pin in registered_pins(self.namespace)
        ]
        return outcomes[0]

    def write(self, function, **parameters):
        made = self.define(function, **parameters)
        outcome = self.regen()
        assert outcome.status == "written", text_of(outcome)
        return made

    def edit_record(self, **fields):
        """Rewrite the pin as another set-up would have. A dict is merged into the field's own."""
        record = decode(self.file.read_bytes())
        fields = {k: {**getattr(record, k), **x} if isinstance(x, dict) else x for k, x in fields.items()}
        self.file.write_bytes(encode(dataclasses.replace(record, **fields)))


def text_of(outcome):
    return "\n".join(itertools.chain([outcome.status, outcome.headline], outcome.details))
