"""The disk cache of compiled kernels, for both targets.

An entry is one file: a SHA-256 digest of its name and payload, then the payload. It is replaced atomically
and read whole, so processes need no lock, and one that prunes costs another at most a compilation. A payload
is executable code, so it is read only if no other user can have written it.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path
from types import FunctionType

MAX_UNUSED_SECONDS = 30 * 24 * 3600
MAX_CACHE_BYTES = 2**30  # an entry takes tens to hundreds of kilobytes
_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY_PATTERN = re.compile(r"[0-9a-f]{32}\.(nbc|cuda)(\.\w+\.tmp)?$")


def get_cache_directory() -> Path | None:
    """It may not exist yet. None if the user has no home directory."""
    try:
        root = os.getenv("NUMBA_CACHE_DIR") or os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    return Path(root, "gpuclust")


def make_entry_name(key: str, suffix: str) -> str:
    """`key` identifies every input of the compilation. `suffix` is "nbc" for the CPU, or "cuda"."""
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{suffix}"


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows has no owner or mode in `status`, and keeps a user's profile private
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _compute_digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def read_entry(directory: Path | None, name: str) -> bytes | None:
    """The payload, or None if the entry is missing, corrupt or not private."""
    try:
        if directory is None or not _is_private(directory.stat()):
            return None
        with open(directory / name, "rb") as file:
            # The open file is checked too, as the directory could have been swapped since its own check.
            if not _is_private(os.fstat(file.fileno())):
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _compute_digest(name, payload):
        return None
    with contextlib.suppress(OSError):  # a read-only cache is still usable
        os.utime(directory / name)
    return payload


def write_entry(directory: Path | None, name: str, payload: bytes) -> None:
    """A failure, such as a full or read-only disk, costs only a later compilation."""
    if directory is None:
        return
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            _warn_once(directory)
            return
        _prune_once(directory)
        with tempfile.NamedTemporaryFile(
            dir=directory, prefix=f"{name}.", suffix=".tmp", delete_on_close=False
        ) as file:
            file.write(_compute_digest(name, payload) + payload)
            file.close()
            os.replace(file.name, directory / name)


@cache
def _warn_once(directory: Path) -> None:
    warnings.warn(
        f"The kernel cache {directory} belongs to another user or is writable by others, so every process "
        "compiles its kernels again. Delete it, or set NUMBA_CACHE_DIR to a directory of your own.",
        stacklevel=2,
    )


def prune_entries(directory: Path) -> None:
    """Delete entries unused for `MAX_UNUSED_SECONDS`, and the least recently used beyond `MAX_CACHE_BYTES`.

    Only the time of last use counts, because other installed versions may share the directory.
    """
    entries = []
    for path in directory.rglob("*"):  # version 0.1 kept its entries in subdirectories
        with contextlib.suppress(FileNotFoundError):  # another process has pruned or renamed it
            if _ENTRY_PATTERN.search(path.name):
                status = path.lstat()
                entries.append((status.st_mtime, status.st_size, path))
    total_bytes, oldest_time = 0, time.time() - MAX_UNUSED_SECONDS
    for last_used_time, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if last_used_time < oldest_time or total_bytes > MAX_CACHE_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
                if path.parent != directory:
                    path.parent.rmdir()  # fails unless it is now empty


_prune_once = cache(prune_entries)


def get_kernel_key(value: object) -> str:
    """A name for a kernel that distinguishes the closures of one factory, the same in every process."""
    if isinstance(value, partial):
        value = value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, tuple):
        return f"({','.join(map(get_kernel_key, value))})"
    value = getattr(value, "__wrapped__", value)  # an intrinsic's own name omits its captured values
    if not isinstance(value, FunctionType):
        return repr(value)
    captured = ",".join(get_kernel_key(cell.cell_contents) for cell in value.__closure__ or ())
    return f"{value.__module__}.{value.__qualname__}({captured})"
