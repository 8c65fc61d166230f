"""The vector hardware that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can narrow it."""

import numpy as np
from numba import config
from numba.core.codegen import get_host_cpu_features

_feature_string = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
CPU_FEATURES = frozenset(name[1:] for name in _feature_string.split(",") if name.startswith("+"))

REGISTER_BYTES = 64 if "avx512f" in CPU_FEATURES else 32 if "avx" in CPU_FEATURES else 16
N_VECTOR_REGISTERS = 32 if CPU_FEATURES & {"avx512f", "neon"} else 16


def get_lane_count(dtype: type | np.dtype) -> int:
    """How many values of `dtype` one register holds."""
    return REGISTER_BYTES // np.dtype(dtype).itemsize
