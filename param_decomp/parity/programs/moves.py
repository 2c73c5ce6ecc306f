"""The operations that only move values, by name, in grades from those that change least.

Each element of their result is an element of an operand. A reader takes the union of the grades that it
needs. `engine.rules.table.is_exact` asks the wider question of whether an operation rounds at all.
"""

COPIES = frozenset({"copy", "device_put", "stage"})
"""They give the same array again. `jnp.asarray` and its like do this to a NumPy array."""

LABELS = frozenset({"name", "optimization_barrier", "stop_gradient"})
"""They give the same array again, and tell a transformation or the compiler something about it."""

CASTS = frozenset({"convert_element_type"})
"""They give the same elements in another dtype, which may round them."""

REARRANGES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
"""They give all the elements along other axes."""

SELECTS = frozenset({"dynamic_slice", "gather", "slice", "split", "unstack"})
"""They give some of the elements of one array."""

JOINS = frozenset({"concatenate", "dynamic_update_slice", "scatter"})
"""They put the elements of several arrays into one, as when a cache takes a new entry."""

LAYOUT_CHANGES = COPIES | CASTS | REARRANGES
"""They change only how an array is stored: where, in which dtype, or along which axes."""
