"""The steps of AGNES before and after the merging of distinct rows, as array operations for any backend."""

from abc import ABC, abstractmethod
from types import ModuleType

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, PrecomputedDistances, Rows
from gpuclust._cluster.agnes.protocol import CENTROID_LINKAGES, NON_REDUCIBLE_LINKAGES, DistinctRows, Merges


def _sort_merges(xp: ModuleType, merges: Merges, linkage: str) -> Array:
    """The order of `merges` by distance and then rank. Several plain sorts are faster than one `lexsort`."""
    if linkage in NON_REDUCIBLE_LINKAGES:
        return merges.ranks.argsort()
    order = merges.distances.argsort()
    distances, is_repeat = merges.distances.take(order), xp.zeros(len(order) + 1, bool)
    is_repeat[1:-1] = distances[1:] == distances[:-1]
    if len(tied := xp.flatnonzero(is_repeat[:-1] | is_repeat[1:])):
        by_rank = merges.ranks.take(order.take(tied)).argsort()
        keys = xp.sort((~is_repeat.take(tied)).cumsum().take(by_rank) << 32 | xp.arange(len(tied)))
        order[tied] = order.take(tied.take(by_rank.take(keys & 0xFFFFFFFF)))
    return order


def _sum_weights(backend: Backend, first_duplicates: Array, weights: np.ndarray) -> Array:
    """The total weight of each row's duplicates. The host sums unequal weights, to fix the order."""
    if len(weights) == 1:
        return backend.xp.bincount(first_duplicates) * float(weights[0])
    return backend.to_device(np.bincount(backend.to_host(first_duplicates), weights))


class ArrayBookkeeping(ABC):
    """Implements the methods of `Agglomeration` that need no distances."""

    _backend: Backend
    _X: Rows | PrecomputedDistances

    @abstractmethod
    def find_first_duplicates(self) -> Array: ...

    def collapse_duplicates(self, weights: np.ndarray) -> DistinctRows:
        backend, xp = self._backend, self._backend.xp
        rows = xp.arange(len(self._X), dtype=np.int32)
        first_duplicates = self.find_first_duplicates() if isinstance(self._X, Rows) else rows
        is_first = first_duplicates == rows
        if is_first.all():
            return DistinctRows(
                rows, xp.broadcast_to(backend.to_device(weights), (len(rows),)), rows[:0], rows[:0]
            )
        duplicates = xp.sort((first_duplicates.astype(np.int64) << 32 | rows)[~is_first]).astype(np.int32)
        distinct = rows[is_first]
        totals = _sum_weights(backend, first_duplicates, weights).take(distinct)
        return DistinctRows(distinct, totals, first_duplicates.take(duplicates), duplicates)

    def order_merges(
        self, merges: Merges, distinct: DistinctRows, linkage: str, height_scale: float
    ) -> tuple[Array, Array, Array]:
        xp = self._backend.xp
        order = _sort_merges(xp, merges, linkage)
        firsts, seconds, distances = (array.take(order) for array in merges[:3])
        heights = xp.sqrt(distances) * height_scale if linkage in CENTROID_LINKAGES else distances
        if not len(distinct.duplicates):
            return firsts, seconds, heights
        return (
            xp.concatenate([distinct.originals, distinct.rows.take(firsts)]),
            xp.concatenate([distinct.duplicates, distinct.rows.take(seconds)]),
            xp.concatenate([xp.zeros(len(distinct.duplicates)), heights]),
        )
