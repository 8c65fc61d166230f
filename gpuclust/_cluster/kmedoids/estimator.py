"""The PAM and CLARANS estimators."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_scalar

from gpuclust._cluster.kmedoids import algorithm as medoids
from gpuclust._cluster.kmedoids.base import KMedoids
from gpuclust._cluster.kmedoids.protocol import SwapSearch
from gpuclust._utils.arrays import is_on_device, to_host
from gpuclust._utils.progress import AddProgressBar
from gpuclust._utils.random_state import borrow_random_state

# A typical search, in passes over all pairs (PAM) or in multiples of `maxneighbor` (CLARANS). Each pair holds
# its distance computations, then its whole CPU time in the same unit. They affect only the speed.
EAGER_PASSES, MAXNEIGHBOR_MULTIPLES = (6, 20), (5, 100)


class PAM(KMedoids):
    """Partitioning around medoids: the k rows that locally minimize the sum of distances.

    It stores distances only if they fit in memory. Time is quadratic in the rows; `CLARANS` is linear.

    Parameters
    ----------
    n_clusters : int, default=8
    metric : str, default="euclidean"
        Any metric of `pairwise_distances`. With "precomputed", ``X[i, j]`` is the cost of assigning row ``i``
        to medoid ``j``; it need not be symmetric.
    p : float, optional
        The order of the Minkowski metric. Other metrics ignore it.
    method : {"fasterpam", "pam"}, default="fasterpam"
        "pam" makes the best of all swaps each time, at a pass over all pairs for each. "fasterpam" swaps
        eagerly and takes a few passes in all. Both end where no swap lowers the cost.
    init : {"auto", "build", "random"} or array of row numbers, default="auto"
        "auto" is "build" for "pam" and "random" for "fasterpam". "build" takes a pass for each medoid.
    random_state : int or RandomState, optional
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    medoid_indices_ : int64 array of shape (n_clusters,)
        In increasing order.
    cluster_centers_ : array of shape (n_clusters, d)
        The medoids' rows; None for "precomputed". For "gower" they are float64, with each category as its
        index in `categories_`.
    categories_ : list
        Set for "gower": each column's categories, or None if it is numeric or boolean.
    labels_ : int32 array of shape (n,)
    inertia_ : float
        The weighted sum of the distances, not their squares, to the nearest medoid.
    n_swaps_ : int
    backend_ : str
    n_features_in_ : int
    feature_names_in_ : array of str
        Set if the input had column names.

    Examples
    --------
    >>> model = PAM(2, random_state=0).fit([[0], [1], [2], [10], [11], [15]])
    >>> model.medoid_indices_, model.inertia_
    (array([1, 4]), 7.0)
    >>> model.predict([[3], [9]])
    array([0, 1], dtype=int32)
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        metric: str = "euclidean",
        p: float | None = None,
        method: str = "fasterpam",
        init: Any = "auto",
        random_state: Any = None,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.p = p
        self.method = method
        self.init = init
        self.random_state = random_state
        self.verbose = verbose
        self.backend = backend

    def _check_init(self) -> str | np.ndarray:
        if isinstance(self.init, str):
            if self.init not in ("auto", "build", "random"):
                raise ValueError(f"init must be 'auto', 'build', 'random' or row numbers; got {self.init!r}.")
            return self.init if self.init != "auto" else "build" if self.method == "pam" else "random"
        start = np.asarray(to_host(self.init) if is_on_device(self.init) else self.init)
        if start.dtype.kind not in "iu" or start.shape != (self.n_clusters,) or len(set(start)) < len(start):
            raise ValueError(f"init must hold {self.n_clusters} different row numbers; got {self.init!r}.")
        return start.astype(np.int64)

    def _estimate_candidate_count(self, n_rows: int) -> tuple[float, float]:
        if self.method not in ("fasterpam", "pam"):
            raise ValueError(f"method must be 'fasterpam' or 'pam'; got {self.method!r}.")
        init = self._check_init()
        if not isinstance(init, str) and not 0 <= init.min() <= init.max() < n_rows:
            raise ValueError(f"init's row numbers must be from 0 to {n_rows - 1}; got {self.init!r}.")
        n_stepwise_phases = (isinstance(init, str) and init == "build") + (self.method == "pam")
        n_passes = n_stepwise_phases * int(self.n_clusters)
        return float(n_rows) * (EAGER_PASSES[0] + n_passes), float(n_rows) * (EAGER_PASSES[1] + n_passes)

    def _run_searches(self, search: SwapSearch, rows: Any, add_progress_bar: AddProgressBar) -> Iterator[int]:
        start = self._check_init()
        k = int(self.n_clusters)
        random_state = borrow_random_state(self.random_state)
        if isinstance(start, str) and start == "build":
            start = medoids.build_medoids(search, rows, k, add_progress_bar("Medoids", k - 1))
        elif isinstance(start, str):
            start = medoids.sample_medoids(rows, k, random_state)
        if self.method == "pam":
            yield medoids.run_pam(search, start, rows, add_progress_bar("Swapping", None))
        else:
            yield medoids.run_fasterpam(search, start, rows, random_state, add_progress_bar("Passes", None))


class CLARANS(KMedoids):
    """k-medoids by randomized search, in time and memory that are linear in the rows.

    Each search starts from random medoids, tries random swaps, makes the first that lowers the cost, and ends
    after `maxneighbor` failures in a row. The best search wins.

    Parameters
    ----------
    n_clusters : int, default=8
    metric, p
        As for `PAM`.
    numlocal : int, default=2
        The number of searches.
    maxneighbor : int, optional
        Defaults to 1.25% of all swaps, kept between 250 and 1,000 times `n_clusters`.
    random_state : int or RandomState, optional
    verbose : int or bool, default=0
        Show a progress bar on standard error.
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        Defaults to the GPUCLUST_BACKEND environment variable, or else "auto".

    Attributes
    ----------
    medoid_indices_, cluster_centers_, labels_, inertia_, n_swaps_, backend_
        As for `PAM`, from the best search.

    Examples
    --------
    >>> CLARANS(2, random_state=0).fit_predict([[0], [1], [2], [10], [11], [15]])
    array([0, 0, 0, 1, 1, 1], dtype=int32)
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        metric: str = "euclidean",
        p: float | None = None,
        numlocal: int = 2,
        maxneighbor: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        backend: str | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.p = p
        self.numlocal = numlocal
        self.maxneighbor = maxneighbor
        self.random_state = random_state
        self.verbose = verbose
        self.backend = backend

    _supports_partitions = True

    def _get_maxneighbor(self, n_rows: int) -> int:
        if self.maxneighbor is None:
            return medoids.get_default_maxneighbor(n_rows, int(self.n_clusters))
        return int(check_scalar(self.maxneighbor, "maxneighbor", Integral, min_val=1, max_val=2**62))

    def _estimate_candidate_count(self, n_rows: int) -> tuple[float, float]:
        n_searches = check_scalar(self.numlocal, "numlocal", Integral, min_val=1)
        n_failed = n_searches * max(medoids.MIN_FAILED_ROWS, self._get_maxneighbor(n_rows) / self.n_clusters)
        return n_failed * MAXNEIGHBOR_MULTIPLES[0], n_failed * MAXNEIGHBOR_MULTIPLES[1]

    def _run_searches(self, search: SwapSearch, rows: Any, add_progress_bar: AddProgressBar) -> Iterator[int]:
        random_state = borrow_random_state(self.random_state)
        on_progress = add_progress_bar("Searches", self.numlocal)
        for _ in range(self.numlocal):
            yield medoids.run_random_search(
                search, rows, int(self.n_clusters), self._get_maxneighbor(len(rows)), random_state
            )
            on_progress()
