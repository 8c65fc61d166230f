"""Radius searches in precomputed distances, dense or CSR. One work item handles one row."""

from typing import NamedTuple

from gpuclust_kernels.common.union_find import atomic_min, union_sets
from gpuclust_kernels.distances.rows import get_row_value
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable


class DistanceGraph(NamedTuple):
    distances: Array  # flat
    starts: Array  # (n_rows + 1,): the offset of each row in `distances`
    columns: Array  # the column of each distance; empty if the matrix is dense
    eps: float


@portable
def _get_neighbor(graph: DistanceGraph, i: int, entry: int) -> int:
    """Return the column of `entry`, which is in row `i`, if its distance is within `eps`, else -1."""
    if float(graph.distances[entry]) > graph.eps:
        return -1
    return int(graph.columns[entry]) if graph.columns.shape[0] > 0 else entry - int(graph.starts[i])


@portable
def sum_row_weights(i: int, graph: DistanceGraph, weights: Array, out: Array) -> None:
    """A row is its own neighbor, whether or not its diagonal entry is stored."""
    total = get_row_value(weights, i)
    for entry in range(graph.starts[i], graph.starts[i + 1]):
        j = _get_neighbor(graph, i, entry)
        if j >= 0 and j != i:
            total += get_row_value(weights, j)
    out[i] = total


@portable
def link_row(i: int, graph: DistanceGraph, is_core: Array, parent: Array) -> None:
    if is_core[i] != 0:
        for entry in range(graph.starts[i], graph.starts[i + 1]):
            j = _get_neighbor(graph, i, entry)
            if j >= 0 and is_core[j] != 0 and parent[j] != parent[i]:
                union_sets(parent, i, j)


@portable
def label_row(i: int, graph: DistanceGraph, labels: Array, is_square: bool, out: Array) -> None:
    """Reduce the labels of row `i`'s neighbors into `out`. If `is_square`, edges apply both ways."""
    for entry in range(graph.starts[i], graph.starts[i + 1]):
        j = _get_neighbor(graph, i, entry)
        if j >= 0:
            atomic_min(out, i, int(labels[j]))
            if is_square:
                atomic_min(out, j, int(labels[i]))
