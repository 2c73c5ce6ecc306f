"""The pairs, by name. In each file, a private function calls the library and a public one rewrites it."""

from . import equinox_layers, flax_layers, haiku_layers, jax_routines, optimisers, solvers

PAIRS = {
    pair.name: pair
    for module in (flax_layers, equinox_layers, haiku_layers, optimisers, solvers, jax_routines)
    for pair in module.PAIRS
}
