"""The CPU implementation of `gpuclust_kernels.sparse.teams`: a team has one member."""

import numpy as np
from numba.extending import overload

from gpuclust_kernels.runtime.cpu.compiler import OPTIONS
from gpuclust_kernels.runtime.lanes import load_lanes
from gpuclust_kernels.sparse import teams

SEGMENT_ROWS = 2048  # their float64 dot products take half of a level 1 cache


def _add_to_element(array, index, value):  # type: ignore[no-untyped-def]
    array[np.uint64(index)] += value


for _stub, _body in {
    teams.get_rank: lambda: 0,
    teams.get_size: lambda: 1,
    teams.synchronize_team: lambda: None,
    teams.sum_over_team: lambda value: value,
    teams.add_in_order: lambda total, term: total + term,
    teams.add_to_element: _add_to_element,
    teams.load_first_lanes: lambda array, offset, width: load_lanes(array, offset),
}.items():
    overload(_stub, jit_options=OPTIONS | {"forceinline": True}, strict=False)(
        (lambda body: lambda *args: body)(_body)
    )
