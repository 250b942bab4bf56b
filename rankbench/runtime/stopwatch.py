"""Wall-clock timing that excludes compilation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from time import perf_counter
from typing import Any

from numba.core import entrypoints, event, registry

_COMPILER_LOCK_EVENT = "numba:compiler_lock"


@cache
def start_numba() -> None:
    """Load Numba's extensions and its built-in implementations, as the first kernel call would."""
    entrypoints.init_all()
    registry.cpu_target.target_context.refresh()


class Stopwatch(event.Listener):  # type: ignore[misc]
    """Measure a `with` block, excluding pauses and the compiling and loading of Numba kernels.

    Attributes
    ----------
    seconds : float
        The measured wall time. It is complete when the block exits.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._pause_depth = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Stopwatch:
        start_numba()
        event.register(_COMPILER_LOCK_EVENT, self)
        self._interval_start = perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_interval(0)
        event.unregister(_COMPILER_LOCK_EVENT, self)

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude a `with` block from the measurement."""
        self._end_interval(+1)
        try:
            yield
        finally:
            self._end_interval(-1)

    def on_start(self, _: Any) -> None:
        self._end_interval(+1)

    def on_end(self, _: Any) -> None:
        self._end_interval(-1)

    def _end_interval(self, depth_change: int) -> None:
        # Pauses nest and overlap across threads, so an interval counts only at depth 0.
        with self._lock:
            now = perf_counter()
            if not self._pause_depth:
                self.seconds += now - self._interval_start
            self._interval_start = now
            self._pause_depth += depth_change


def exclude_from_timing() -> AbstractContextManager[object]:
    """Pause every running Stopwatch, for a compiler other than Numba."""
    return event.trigger_event(_COMPILER_LOCK_EVENT)  # type: ignore[no-any-return]


@contextmanager
def notify_on_compile(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` whenever Numba compiles a kernel that is not in its cache."""

    class CompileListener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: Any) -> None:
            callback()

        def on_end(self, _: Any) -> None:
            pass

    with event.install_listener("numba:compile", CompileListener()):
        yield
