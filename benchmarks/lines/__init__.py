"""How well a failed check names the faulty source line. The bugs are model-labelled.

A set of bugs is `sets/<name>.py` or `sets/<name>/__init__.py`, and holds a list named `BUGS`.
"""

from .rewrites import RewriteBug
from .zoo import MODELS, RealBug, ZooBug

Bug = RewriteBug | ZooBug | RealBug

__all__ = ["MODELS", "Bug", "RealBug", "RewriteBug", "ZooBug"]
