"""Refusing what is passed as a function, but would run no code when called."""

import inspect


def require_function(fn: object, check: str) -> None:
    """Raise `TypeError` unless calling `fn` runs its body. `check` is the public name that was given it."""
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(
            f"{check} takes a function first, not {type(fn).__name__}. "
            f"Write {check}(step, state, ...), and not {check}(step(state, ...))."
        )
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(is_lazy(fn) for is_lazy in tests):
        raise TypeError(
            f"Calling {getattr(fn, '__name__', 'this function')} runs none of its body, as it yields or is "
            f"async, so {check} would see nothing. Pass a function that runs it to its end."
        )
