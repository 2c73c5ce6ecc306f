"""The families, by name. A rewrite is equal in exact arithmetic and about as stable; a bug is not equal."""

from . import algebra, images, sampling, sequences, signals, solvers, training

FAMILIES = {
    family.name: family
    for module in (images, sequences, solvers, algebra, signals, sampling, training)
    for family in module.FAMILIES
}
