"""The families, by name. A rewrite is equal in exact arithmetic and about as stable.

A bug is either not equal, or equal and many times less precise.
"""

from . import (
    algebra,
    images,
    kernels,
    pieces,
    precision,
    quantisers,
    sampling,
    sequences,
    signals,
    solvers,
    training,
)

_GENERAL = (images, sequences, solvers, algebra, signals, sampling, training)

FAMILIES = {
    family.name: family
    for module in (*_GENERAL, kernels, quantisers, pieces, precision)
    for family in module.FAMILIES
}
