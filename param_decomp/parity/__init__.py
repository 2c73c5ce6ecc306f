"""Numerical parity tests for JAX programs. docs/reference.md describes every name.

Names load on first use, so that `parity --help` and the pytest plugin never import JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .checks.functions import assert_parity as assert_parity
    from .checks.functions import locate as locate
    from .checks.variants import assert_variants as assert_variants
    from .comparison.close import assert_close as assert_close
    from .comparison.close import compare as compare
    from .comparison.report import Report as Report
    from .comparison.stacking import stack as stack
    from .comparison.stacking import unstack as unstack
    from .diagnosis.divergence import Divergence as Divergence
    from .errors import CollectiveError as CollectiveError
    from .errors import DispatchError as DispatchError
    from .errors import DonationError as DonationError
    from .errors import Inconclusive as Inconclusive
    from .errors import Mismatch as Mismatch
    from .errors import PinError as PinError
    from .execution.collectives import assert_collectives_agree as assert_collectives_agree
    from .execution.compiles import max_compiles as max_compiles
    from .execution.copies import fresh as fresh
    from .execution.dispatch import assert_nonblocking as assert_nonblocking
    from .execution.donation import assert_donates as assert_donates
    from .execution.processes import run_processes as run_processes
    from .execution.timing import time_dispatch as time_dispatch
    from .execution.trajectory import rollout as rollout
    from .pins.arrays import load as load
    from .pins.generator import Case as Case
    from .pins.generator import pin as pin
    from .pins.outlived import frozen as frozen
    from .rounding.baseline import Baseline as Baseline
    from .rounding.measuring import measure as measure

_HOMES = {
    "Baseline": "rounding.baseline",
    "Case": "pins.generator",
    "CollectiveError": "errors",
    "DispatchError": "errors",
    "Divergence": "diagnosis.divergence",
    "DonationError": "errors",
    "Inconclusive": "errors",
    "Mismatch": "errors",
    "PinError": "errors",
    "Report": "comparison.report",
    "assert_close": "comparison.close",
    "assert_collectives_agree": "execution.collectives",
    "assert_donates": "execution.donation",
    "assert_nonblocking": "execution.dispatch",
    "assert_parity": "checks.functions",
    "assert_variants": "checks.variants",
    "compare": "comparison.close",
    "fresh": "execution.copies",
    "frozen": "pins.outlived",
    "load": "pins.arrays",
    "locate": "checks.functions",
    "max_compiles": "execution.compiles",
    "measure": "rounding.measuring",
    "pin": "pins.generator",
    "rollout": "execution.trajectory",
    "run_processes": "execution.processes",
    "stack": "comparison.stacking",
    "time_dispatch": "execution.timing",
    "unstack": "comparison.stacking",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
