"""The number of threads to use. It imports no compiler, so that a job without kernels can ask too."""

import os
from functools import cache


@cache
def _count_usable_cores(affinity: int) -> int:
    """The cores that the container's quota and an affinity mask of this size allow."""
    import joblib

    return int(joblib.cpu_count())


def get_thread_count() -> int:
    """GPUCLUST_NUM_THREADS if set, else the usable cores within the OpenMP and Numba limits."""
    if setting := os.getenv("GPUCLUST_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"GPUCLUST_NUM_THREADS must be a positive integer, not {setting!r}.")
        return int(setting)
    cores = _count_usable_cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)
    limits = (os.getenv(name, "").split(",")[0] for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    return min([cores, *(int(limit) for limit in limits if limit.isdecimal() and int(limit))])
