"""Numerical parity tests for JAX programs. docs/reference.md describes every name.

Names load on first use, so that `parity --help` and the pytest plugin never import JAX.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .checks.baseline import Baseline as Baseline
    from .checks.baseline import measure as measure
    from .checks.functions import assert_parity as assert_parity
    from .checks.functions import locate as locate
    from .checks.variants import assert_variants as assert_variants
    from .comparison.close import assert_close as assert_close
    from .comparison.close import compare as compare
    from .comparison.layers import stack as stack
    from .comparison.layers import unstack as unstack
    from .distributed.cluster import run_processes as run_processes
    from .distributed.collectives import assert_collectives_agree as assert_collectives_agree
    from .engine.rules.table import register_rule as register_rule
    from .errors import CollectiveError as CollectiveError
    from .errors import DispatchError as DispatchError
    from .errors import DonationError as DonationError
    from .errors import Inconclusive as Inconclusive
    from .errors import Mismatch as Mismatch
    from .errors import PinError as PinError
    from .files.arrays import load as load
    from .pins.case import Case as Case
    from .pins.generator import pin as pin
    from .pins.pin import frozen as frozen
    from .programs.copies import fresh as fresh
    from .programs.pytorch.wrapper import from_torch as from_torch
    from .reports.divergence import Divergence as Divergence
    from .reports.report import Report as Report
    from .training.compiles import max_compiles as max_compiles
    from .training.dispatch import assert_nonblocking as assert_nonblocking
    from .training.dispatch import time_dispatch as time_dispatch
    from .training.donation import assert_donates as assert_donates
    from .training.donation import rollout as rollout
else:
    # The imports above are the one list of public names, so each name's module is read from them.
    _HOMES = {
        alias.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
