"""A distance matrix that does not fit in memory, one row block at a time."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

from sklearn.utils import check_scalar

from gpuclust._backends.data import Array
from gpuclust._distances.api import check_operands, iter_matrix_blocks
from gpuclust._utils.validation import check_metric


def pairwise_distances_chunked(
    X: Any,
    Y: Any = None,
    metric: str = "euclidean",
    *,
    reduce_func: Callable[[Array, int], Any] | None = None,
    working_memory: float | None = None,
    p: float | None = None,
    backend: str | None = None,
) -> Iterator[Any]:
    """Yield the matrix of `pairwise_distances` in blocks of rows.

    Parameters
    ----------
    X, Y, metric, p, backend
        As for `pairwise_distances`.
    reduce_func : callable, optional
        Called with each row block and the index of its first row. Its results are yielded instead.
    working_memory : float, optional
        The size of a row block in MiB. Defaults to 128, or an eighth of free memory if that is less.

    Examples
    --------
    >>> list(pairwise_distances_chunked([[0], [3], [7]], reduce_func=lambda rows, first: rows.max(axis=1)))
    [array([7., 4., 7.])]
    """
    checked_metric, size = check_metric(metric, p), None
    if working_memory is not None:
        size = 1 + int(2**20 * check_scalar(working_memory, "working_memory", Real, min_val=0, max_val=2**40))
    blocks = iter_matrix_blocks(*check_operands(X, Y, checked_metric, backend), checked_metric, backend, size)
    return (block if reduce_func is None else reduce_func(block, first) for first, block in blocks)
