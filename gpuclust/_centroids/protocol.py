"""The interface of exact cluster sums."""

from typing import Any, NamedTuple, Protocol

from gpuclust._backends.data import Array


class CenterUpdate(NamedTuple):
    """The result of Lloyd's update step."""

    centers: Array  # an empty cluster's center is unchanged
    shifts: Any  # on the host: each center's squared displacement
    weights: Any  # on the host


class ClusterSums(Protocol):
    def update_centers(self, labels: Array, centers: Array) -> CenterUpdate:
        """Return the weighted means of the clusters, or for cosine their mean directions."""

    def get_limb_sums(self, labels: Array) -> Any:
        """Return the host array of sums, (n_clusters, n_limbs, n_features + 1). Such arrays add exactly."""
