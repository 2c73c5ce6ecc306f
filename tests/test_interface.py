import ast
import subprocess
import sys
from pathlib import Path

import pytest

from param_decomp import parity


def test_type_checkers_and_the_interpreter_see_the_same_names():
    imports = ast.parse(Path(parity.__file__).with_suffix(".pyi").read_bytes()).body
    # A stub exports an imported name only in the form `import x as x`.
    assert all(alias.asname == alias.name for node in imports for alias in node.names)
    declared = {node.names[0].name: f"{parity.__name__}.{node.module}" for node in imports}
    assert sorted(declared) == sorted(parity.__all__)
    for name, module in declared.items():
        assert getattr(parity, name) is getattr(sys.modules[module], name)
        assert getattr(parity, name).__doc__


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="assert_clos"):
        parity.assert_clos  # noqa: B018


def test_help_imports_neither_jax_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "param_decomp.parity", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "regen" in ran.stdout and "click" in imported
    assert imported.isdisjoint({"jax", "numpy"})
