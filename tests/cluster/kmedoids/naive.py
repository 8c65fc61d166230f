"""k-medoids from the textbook, recomputing the whole cost for every swap."""

import numpy as np


def compute_cost(D, medoids, weights=1):
    return (D[:, list(medoids)].min(axis=1) * weights).sum()


def replace_medoid(medoids, slot, row):
    return [*medoids[:slot], row, *medoids[slot + 1 :]]


def find_best_swap(D, medoids, weights=1):
    """The lowest cost that one swap reaches, and its medoids."""
    rows = np.flatnonzero(np.broadcast_to(weights, len(D)))
    others = (replace_medoid(medoids, slot, row) for row in rows for slot in range(len(medoids)))
    return min((compute_cost(D, other, weights), other) for other in others)


def run_pam(D, k, weights=1):
    medoids = []
    for _ in range(k):
        medoids.append(min(range(len(D)), key=lambda row: compute_cost(D, [*medoids, row], weights)))
    while (best := find_best_swap(D, medoids, weights))[0] < compute_cost(D, medoids, weights):
        medoids = best[1]
    return sorted(medoids)


def run_clarans(D, medoids, candidates, maxneighbor):
    """Test one swap at a time. `candidates` yields a row and its slots, and a swap skips its other slots."""
    n_failures = 0
    for row, slots in candidates:
        for slot in slots:
            if compute_cost(D, replace_medoid(medoids, slot, row)) < compute_cost(D, medoids):
                medoids, n_failures = replace_medoid(medoids, slot, row), 0
                break
            if (n_failures := n_failures + 1) == maxneighbor:
                return sorted(medoids)
