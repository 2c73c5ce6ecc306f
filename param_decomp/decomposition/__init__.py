"""Parameter decomposition of a Llama-family decoder: the model that the framework proves itself on.

docs/internals/model.md describes it. Shapes are written with B for batch, T for tokens, C for components and
L for layers.
"""
