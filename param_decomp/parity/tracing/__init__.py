"""The one jaxpr interpreter, and the one module that tells JAX versions apart."""
