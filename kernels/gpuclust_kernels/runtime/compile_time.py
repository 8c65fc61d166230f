"""Measures the time that this process spends compiling kernels, and tells an interactive user about it."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

NOTICE_SECONDS = 2.0
NOTICE = (
    "gpuclust is compiling kernels for this machine. Later runs load them from a cache, "
    "which `gpuclust warmup` fills in advance."
)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.__stderr__ is not None and sys.__stderr__.isatty())


class CompileTimer:
    """The total of all compilations, for both targets. Loading a cached kernel does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._has_notified = False
        self._thread_state = threading.local()

    @contextlib.contextmanager
    def measure(self) -> Iterator[None]:
        """Time the compilation of one function. Those of its helpers nest, and are not counted twice."""
        state = self._thread_state
        is_outermost = not hasattr(state, "start_time")
        if is_outermost:
            state.start_time = time.perf_counter()
        try:
            self._notify_once(self.seconds + time.perf_counter() - state.start_time)
            yield
        finally:
            if is_outermost:
                self.seconds += time.perf_counter() - state.start_time
                del state.start_time

    def _notify_once(self, seconds: float) -> None:
        if seconds >= NOTICE_SECONDS and not self._has_notified and _is_interactive():
            self._has_notified = True
            print(NOTICE, file=sys.stderr, flush=True)


compile_timer = CompileTimer()
