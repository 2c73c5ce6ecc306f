"""A background thread that takes pending summaries from the loop."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Self

from .summary import Summary


class Renderer:
    """Calls `render(step, summary)` in order, off the caller's thread. Use it in a `with` block.

    At most `capacity` summaries are held at once, since each keeps device memory. Past that `submit` waits
    rather than drop one. An error in `render` is raised by the next `submit`, or by `close`.
    """

    def __init__(self, render: Callable[[int, Summary], object], capacity: int = 8) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, not {capacity}.")
        self._render, self._capacity = render, capacity
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="renderer")
        self._held: collections.deque[Future[None]] = collections.deque()

    def submit(self, step: int, summary: Summary) -> None:
        while self._held and (self._held[0].done() or len(self._held) >= self._capacity):
            self._held.popleft().result()
        self._held.append(self._thread.submit(self._run, step, summary))

    def close(self) -> None:
        """Waits for all that is left, then raises the first error, if there was one."""
        self._thread.shutdown()
        held, self._held = self._held, collections.deque()
        for future in held:
            future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self.close()
        except Exception as also:
            if error is None:
                raise
            error.add_note(f"The renderer failed too: {also!r}")

    def _run(self, step: int, summary: Summary) -> None:
        try:
            self._render(step, summary)
        except Exception as error:
            error.add_note(f"Raised while rendering step {step} in the background.")
            raise
