"""Exact cluster sums on the compiled backends."""

import math

import numpy as np

from gpuclust._backends.compiled import CompiledBackend
from gpuclust._backends.data import Array, LimbPlan, Rows
from gpuclust._centroids.protocol import CenterUpdate
from gpuclust_kernels.centroids.sums import SumTerms, merge_sum_copies, update_center

INPUT_BYTES_PER_COPY_BYTE = 8  # limits the memory of the extra copies of the cluster sums


class ExactSums:
    """Keeps the sums between center updates, and moves only the rows that changed cluster."""

    def __init__(
        self,
        backend: CompiledBackend,
        X: Rows,
        weights: Array,
        n_clusters: int,
        limbs: LimbPlan,
        multiplicities: Array | None = None,
    ) -> None:
        """On the CPU, `multiplicities` can give the number of times that each row counts."""
        self.multiplicities = multiplicities
        self._backend, self.is_spherical, xp = backend, X.squares is not None, backend.xp
        rounding_constants, unit = limbs
        squares = X.squares if self.is_spherical else xp.ones(1)
        self.terms = SumTerms(X.values, weights, squares, unit, backend.to_device(rounding_constants))
        kernels = backend.import_kernels("centroids.sums")
        shape = n_clusters, len(rounding_constants), kernels.get_padded_width(X.values.shape[1] + 1)
        max_extra_copies = X.values.nbytes // INPUT_BYTES_PER_COPY_BYTE // (8 * math.prod(shape))
        self.limb_sums = kernels.allocate_sums(1 + max_extra_copies, shape)
        self.counted_labels = xp.full(len(X), -1, np.int32)

    def move_rows(self, labels: Array) -> None:
        args = self.terms, labels, self.counted_labels, self.limb_sums
        options = {} if self.multiplicities is None else {"multiplicities": self.multiplicities}
        self._backend.import_kernels("centroids.sums").move_rows(*args, **options)

    def _accumulate_sums(self, labels: Array) -> Array:
        backend, sums = self._backend, self.limb_sums
        self.move_rows(labels)
        if len(sums) > 1:
            backend.for_each(merge_sum_copies, sums[0].size, len(sums) / 2, sums.reshape(len(sums), -1))
        return sums[:1]

    def get_limb_sums(self, labels: Array) -> np.ndarray:
        return np.array(
            self._backend.to_host(self._accumulate_sums(labels))[0, ..., : self.terms.X.shape[1] + 1]
        )

    def update_centers(self, labels: Array, centers: Array) -> CenterUpdate:
        backend = self._backend
        new_centers, stats = backend.xp.empty_like(centers), backend.xp.empty((2, len(centers)))
        args = self._accumulate_sums(labels), self.terms.unit, self.is_spherical, centers, new_centers, stats
        backend.for_each(update_center, len(centers), 2 * centers.shape[1], *args)
        return CenterUpdate(new_centers, *backend.to_host(stats))
