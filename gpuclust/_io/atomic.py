"""Atomic file output: a reader sees the old content or the new, and a failure leaves no temporary file."""

import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def handle_termination_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` for each termination signal that is not ignored, as SIGHUP is under nohup.

    Python runs signal handlers only in the main thread, so this has no effect in another.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in TERMINATION_SIGNALS:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield


@contextmanager
def _defer_termination_signals() -> Iterator[None]:
    received: list[int] = []
    try:
        with handle_termination_signals(lambda signal_number, _: received.append(signal_number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def atomic_write_all(paths: Iterable[Path]) -> Iterator[dict[Path, Path]]:
    """Yield a temporary path for each of `paths`, with its suffix in lower case.

    If the block succeeds, every path is replaced by what was written there: a file, or a directory in place
    of an empty one. Otherwise none is. A signal during the renames or the cleanup takes effect after them.
    """
    temp_directories, temp_paths = ExitStack(), {}
    try:
        with _defer_termination_signals():
            for path in paths:
                directory = TemporaryDirectory(dir=path.resolve().parent, prefix=".gpuclust-")
                temp_paths[path] = Path(
                    temp_directories.enter_context(directory), "new" + path.suffix.lower()
                )
        yield temp_paths
        with _defer_termination_signals(), temp_directories:
            for path in filter(Path.exists, temp_paths):
                shutil.copymode(path, temp_paths[path])
            for path, temp_path in temp_paths.items():
                temp_path.replace(path.resolve())
    finally:
        with _defer_termination_signals():
            temp_directories.close()


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces the file `path` if the block succeeds."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file, so it cannot be replaced.")
    if not target.resolve().parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, because its directory does not exist.")
    with atomic_write_all([target]) as temp_paths:
        yield temp_paths[target]
