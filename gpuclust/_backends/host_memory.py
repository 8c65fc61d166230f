"""Finds how much host memory this process may use."""

import os
import re
import sys
from functools import cache
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def apply_memory_limit(available: int) -> int:
    """`available`, or GPUCLUST_MEMORY if that is less."""
    if not (setting := os.getenv("GPUCLUST_MEMORY")):
        return available
    parsed = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", setting.lower())
    if not parsed or not float(parsed[1]):
        raise ValueError(f"GPUCLUST_MEMORY must be a size such as 500MB or 8GiB, not {setting!r}.")
    unit = (1024 if parsed[3] else 1000) ** " kmgt".index(parsed[2] or " ")
    return min(available, int(float(parsed[1]) * unit))


def get_available_host_bytes() -> int:
    return apply_memory_limit(_get_machine_bytes())


@cache
def _get_machine_bytes() -> int:
    """The machine's memory, or its container's limit. Windows does not overcommit memory."""
    if sys.platform == "win32":
        return sys.maxsize
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def check_memory(required_bytes: int, available_bytes: int, job: str, hint: str) -> None:
    if required_bytes > available_bytes:
        raise MemoryError(
            f"{job} needs {required_bytes:,} bytes, and {available_bytes:,} are available. {hint}"
        )
