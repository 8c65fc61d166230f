"""CLIQUE by enumerating every subspace, short enough to check by eye."""

from collections import Counter
from itertools import combinations

import numpy as np


def compute_bin_indices(X, n_intervals):
    X = X.astype(float)
    edges = [np.histogramdd(column, n_intervals)[1][0] for column in X.T]
    return np.column_stack(
        [(x[:, None] >= column_edges[1:-1]).sum(axis=1) for x, column_edges in zip(X.T, edges, strict=True)]
    )


def _find_components(units):
    while units:
        result = [min(units)]
        for unit in result:
            result += [u for u in units if np.abs(np.subtract(u, unit)).sum() == 1 and u not in result]
        units = units - set(result)
        yield sorted(result)


def find_clusters(X, n_intervals, threshold):
    """Each cluster as (dimensions, units, rows), in the estimator's order."""
    bin_indices, result = compute_bin_indices(X, n_intervals), []
    varying_columns = [j for j, column in enumerate(X.T) if column.min() < column.max()]
    for dimensions in (
        subset for k in range(len(varying_columns)) for subset in combinations(varying_columns, k + 1)
    ):
        cells = [tuple(cell) for cell in bin_indices[:, dimensions].tolist()]
        dense = {cell for cell, count in Counter(cells).items() if count / len(X) > threshold}
        for units in _find_components(dense):
            result.append((dimensions, units, [i for i, cell in enumerate(cells) if cell in units]))
    return sorted(result, key=lambda cluster: (-len(cluster[0]), -len(cluster[2]), cluster))


def _contains_projection(low, high):
    if not set(low[0]) < set(high[0]):
        return False
    return all(tuple(unit[high[0].index(j)] for j in low[0]) in low[1] for unit in high[1])


def assign_labels(result, n_rows, n_intervals):
    """Return the labels of the rows and of the clusters."""
    row_labels, cluster_labels = np.full(n_rows, -1), []
    for cluster in result:
        dimensions, units, rows = cluster
        unlabeled_rows = [row for row in rows if row_labels[row] < 0]
        fills_subspace = len(units) == n_intervals ** len(dimensions)
        if (
            unlabeled_rows
            and not fills_subspace
            and not any(_contains_projection(cluster, other) for other in result)
        ):
            row_labels[unlabeled_rows] = row_labels.max() + 1
            cluster_labels.append(row_labels.max())
        else:
            cluster_labels.append(-1)
    return row_labels, cluster_labels


def evaluate_rule(rule, X):
    """The rows that a rule selects, compared in the type of `X` as NumPy compares them."""
    expression = compile(rule, "rule", "eval")
    return [i for i, row in enumerate(X) if eval(expression, {f"x{j}": value for j, value in enumerate(row)})]
