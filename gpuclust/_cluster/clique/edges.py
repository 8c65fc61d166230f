"""The edges of a grid, and the units of their distances from the data. All backends share them."""

import numpy as np

WINDOW_BITS = 8  # distances are recorded within a window of 2**-8 of an interval around each edge
EDGE_DISTANCE_STEPS = 2**30  # per window, so that a distance fits an int32
MIN_INTERVAL_ULPS = 2**13  # rounding then moves an edge by far less than its window
MIN_INTERVAL_WIDTH = 1e-290  # keeps a distance step, and the inverse of a window, in the normal range


def compute_equal_edges(bounds: np.ndarray, n_intervals: int) -> np.ndarray:
    """A row of edges for each (low, high) in `bounds`, rounded as by `numpy.histogramdd`."""
    low, high = (bounds + np.where(bounds[:, :1] == bounds[:, 1:], [-0.5, 0.5], 0)).T[:, :, None]
    indices, step = np.arange(n_intervals + 1.0), (high - low) / n_intervals
    edges = np.where(step > 0, indices * step, indices / n_intervals * (high - low)) + low
    edges[:, -1:] = high
    return np.minimum(edges, high)  # a subnormal step can round up so far that it overshoots


def compute_edge_windows(edges: np.ndarray) -> np.ndarray:
    """The edge window of each column, or 0 where rounding makes its intervals unequal."""
    step = (edges[:, -1] - edges[:, 0]) / (edges.shape[1] - 1)
    is_uniform = step > np.maximum(
        MIN_INTERVAL_ULPS * np.spacing(abs(edges[:, [0, -1]]).max(axis=1)), MIN_INTERVAL_WIDTH
    )
    return np.where(is_uniform, step / 2**WINDOW_BITS, 0.0)
