"""The nearest center under cosine, when a dense row or a center is zero."""

from typing import Any

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric
from gpuclust._distances.zero_rows import append_indicator
from gpuclust._nearest_center.protocol import CenterSearch


class EmbeddedSearch:
    """Gives the centers the extra column of `embed_zero_rows`, which the rows of `search` have."""

    def __init__(self, backend: Backend, search: CenterSearch) -> None:
        self._backend, self._search = backend, search
        self._was_zero: Any = False

    def assign(self, centers: Array, shifts: Any = None) -> Array:
        zero_mask = self._backend.make_rows(centers, Metric("cosine")).zero_mask
        is_zero = np.zeros(len(centers), bool) if zero_mask is None else self._backend.to_host(zero_mask)
        shifts, self._was_zero = None if shifts is None else shifts + (is_zero != self._was_zero), is_zero
        return self._search.assign(append_indicator(centers, zero_mask), shifts)
