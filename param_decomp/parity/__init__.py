"""Numerical parity tests for JAX programs. docs/reference.md describes every name.

Names load on first use, so that `parity --help` and the pytest plugin never import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
