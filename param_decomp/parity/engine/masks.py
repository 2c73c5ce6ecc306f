"""What counts as a mask's fill, such as the -1e9 that hides an attention score.

A fill is so large that adding the data to it changes no bit, and that alike in every program. It would
drown the data in any statistic, so each of those leaves it out.
"""

from typing import Any

import numpy as np

# One over float32's unit roundoff. Every float32 from here on is a whole, even number.
LEAST_FILL = 2.0**24
# The median of this many elements is within about 1% in rank of the whole array's. It is a prime, so
# that the stride does not fall in step with an axis.
SAMPLE = 16381


def is_fill(size: Any, data: Any, dtype: Any = np.float32) -> Any:
    """Return where a magnitude is a fill, beside data of another magnitude. Takes NumPy or JAX arrays."""
    return (size >= LEAST_FILL) & (data < size * (np.finfo(dtype).eps / 2))


def fills(sizes: np.ndarray) -> np.ndarray:
    """Return which magnitudes are fills. A fill repeats, so the median distinct one stands for the data."""
    distinct = np.unique(sizes.reshape(-1)[:: sizes.size // SAMPLE + 1])
    return np.asarray(is_fill(sizes, distinct[(distinct.size - 1) // 2]))
