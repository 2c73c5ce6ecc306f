"""Users' functions: calling them on fresh copies, and tracing them into our own operations."""
