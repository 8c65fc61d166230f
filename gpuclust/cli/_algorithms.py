"""One subcommand for each algorithm: its options, and the estimator that they configure."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

import gpuclust
from gpuclust._io.options import InputOptions
from gpuclust._registry import ALGORITHMS
from gpuclust.cli._options import (
    ClusterCount,
    DistanceOptions,
    FitSettings,
    KMeansOutputOptions,
    MinSamples,
    OutputOptions,
    TreeOutputOptions,
    parse_distance,
    parse_only_option,
)

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# The algorithms that take a number of clusters, for choose-k.
ClusterCountAlgorithm = Literal["kmeans", "pam", "clarans", "agnes", "diana", "birch"]
EuclideanOnly = Annotated[Literal["euclidean"], Option(help="The only metric of this algorithm.")]
TreeClusterCount = Annotated[
    int | None, Option("--clusters", "-k", min=1, metavar="K", help="Number of clusters. Default: 2.")
]
DistanceThreshold = Annotated[
    str | None, Option(metavar="DISTANCE", help="Cut the tree at this height, instead of -k.")
]
Linkage = Literal["ward", "single", "complete", "average", "weighted", "centroid", "median"]
# A radius depends on the scale of the data. A subcluster count does not, and bounds the labeling time.
DEFAULT_MAX_SUBCLUSTERS = 2000


def _run_fit(
    model: "BaseEstimator", inputs: InputOptions, settings: FitSettings, outputs: OutputOptions
) -> None:
    from gpuclust.cli._fit import run_fit

    run_fit(model, inputs, settings, outputs)


def get_default_linkage(metric: str) -> Linkage:
    return "ward" if metric == "euclidean" else "average"


def _make_cut_parameters(clusters: int | None, height: str | None, metric: str) -> dict[str, Any]:
    if height is None:
        return {"n_clusters": clusters or 2}
    if clusters:
        raise ValueError("-k and --distance-threshold both specify where to cut the tree. Pass only one.")
    return {"n_clusters": None, "distance_threshold": parse_distance(height, metric, "--distance-threshold")}


def kmeans(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: KMeansOutputOptions,
    clusters: Annotated[
        int | None,
        Option(
            "--clusters", "-k", min=1, metavar="K", help="Number of clusters. Default: 8, or as in --init."
        ),
    ] = None,
    metric: Annotated[
        Literal["euclidean", "cosine"], Option(help="cosine is spherical k-means.")
    ] = "euclidean",
    init: Annotated[
        str,
        Option(metavar="METHOD|FILE", help="k-means++, k-means||, random, or a table of initial centers."),
    ] = "k-means++",
    n_init: Annotated[
        int, Option(min=1, metavar="N", help="Number of initializations; the best is kept.")
    ] = 1,
    max_iter: Annotated[int, Option(min=1, metavar="N", help="Maximum iterations per initialization.")] = 300,
    refine: Annotated[
        bool | None,
        Option("--refine/--no-refine", help="Move misplaced centers. Default: on, unless --init is a file."),
    ] = None,
) -> None:
    """Convex clusters around their means; the fastest."""
    is_method = init in ("k-means++", "k-means||", "random")
    model = gpuclust.KMeans(
        metric=metric, n_init=n_init, max_iter=max_iter, refine=is_method if refine is None else refine
    )
    if is_method:
        model.set_params(init=init, n_clusters=clusters or model.n_clusters)
    else:  # the file is read after the input, whose columns it must have
        model.set_params(init=Path(init), n_clusters=clusters)
    _run_fit(model, inputs, settings, outputs)


def pam(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    distance: DistanceOptions,
    clusters: ClusterCount = 8,
    method: Annotated[Literal["fasterpam", "pam"], Option(help="pam is the slower original.")] = "fasterpam",
) -> None:
    """Clusters around medoid rows, with any metric."""
    inputs, metric, p = distance.resolve(inputs)
    _run_fit(gpuclust.PAM(clusters, metric=metric, p=p, method=method), inputs, settings, outputs)


def clarans(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    distance: DistanceOptions,
    clusters: ClusterCount = 8,
    numlocal: Annotated[int, Option(min=1, metavar="N", help="Number of searches; the best is kept.")] = 2,
    maxneighbor: Annotated[
        int | None, Option(min=1, metavar="N", help="Consecutive failed swaps that end a search.")
    ] = None,
) -> None:
    """Like pam, by random search, for millions of rows."""
    inputs, metric, p = distance.resolve(inputs)
    model = gpuclust.CLARANS(clusters, metric=metric, p=p, numlocal=numlocal, maxneighbor=maxneighbor)
    _run_fit(model, inputs, settings, outputs)


def agnes(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: TreeOutputOptions,
    distance: DistanceOptions,
    clusters: TreeClusterCount = None,
    distance_threshold: DistanceThreshold = None,
    linkage: Annotated[Linkage | None, Option(help="Default: ward if Euclidean, else average.")] = None,
) -> None:
    """Hierarchical clustering, agglomerative (bottom-up)."""
    inputs, metric, p = distance.resolve(inputs)
    linkage = linkage or get_default_linkage(metric)
    model = gpuclust.AGNES(
        **_make_cut_parameters(clusters, distance_threshold, metric), linkage=linkage, metric=metric, p=p
    )
    _run_fit(model, inputs, settings, outputs)


def diana(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: TreeOutputOptions,
    distance: DistanceOptions,
    clusters: TreeClusterCount = None,
    distance_threshold: DistanceThreshold = None,
    split: Annotated[
        Literal["average", "nearest"], Option(help="The rule for joining a splinter group.")
    ] = "average",
    full_tree: Annotated[bool, Option("--full-tree", help="Split to single rows, for a dendrogram.")] = False,
) -> None:
    """Hierarchical clustering, divisive (top-down)."""
    inputs, metric, p = distance.resolve(inputs)
    model = gpuclust.DIANA(
        **_make_cut_parameters(clusters, distance_threshold, metric), split=split, metric=metric, p=p
    )
    if full_tree or outputs.steps or (outputs.name_column is not None and outputs.plot):
        model.set_params(compute_full_tree=True)
    _run_fit(model, inputs, settings, outputs)


def birch(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    clusters: ClusterCount = 3,
    max_subclusters: Annotated[
        int, Option(min=1, metavar="N", help="Maximum number of subclusters.")
    ] = DEFAULT_MAX_SUBCLUSTERS,
    threshold: Annotated[
        float, Option(min=0, metavar="R", help="Initial maximum radius of a subcluster.")
    ] = 0,
    branching_factor: Annotated[int, Option(min=2, metavar="N", help="Maximum entries in a tree node.")] = 50,
    metric: EuclideanOnly = "euclidean",
) -> None:
    """Summarize the rows in one pass; cluster the summary."""
    model = gpuclust.BIRCH(
        n_clusters=clusters,
        max_subclusters=max_subclusters,
        threshold=threshold,
        branching_factor=branching_factor,
    )
    _run_fit(model, inputs, settings, outputs)


def dbscan(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    distance: DistanceOptions,
    eps: Annotated[
        str, Option(metavar="DISTANCE", help="The radius; for coordinates, such as 2km, 500m or 3mi.")
    ] = "auto",
    min_samples: MinSamples = 5,
) -> None:
    """Dense clusters of any shape, and noise."""
    inputs, metric, p = distance.resolve(inputs)
    radius = eps if eps == "auto" else parse_distance(eps, metric, "--eps")
    _run_fit(
        gpuclust.DBSCAN(radius, min_samples=min_samples, metric=metric, p=p),
        inputs,
        settings,
        outputs,
    )


def hdbscan(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    distance: DistanceOptions,
    min_cluster_size: Annotated[int, Option(min=2, metavar="N", help="Minimum rows in a cluster.")] = 5,
    min_samples: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Rows in a density estimate. Default: --min-cluster-size."),
    ] = None,
    max_cluster_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Maximum rows in a cluster that eom selects.")
    ] = None,
    selection: Annotated[
        Literal["eom", "leaf"], Option(help="Select the most stable clusters, or the smallest.")
    ] = "eom",
    eps: Annotated[
        str | None, Option(metavar="DISTANCE", help="Undo splits below this distance, such as 2km.")
    ] = None,
    allow_single_cluster: Annotated[
        bool, Option("--allow-single-cluster", help="Allow one cluster as the result.")
    ] = False,
) -> None:
    """Like dbscan, for clusters of different densities."""
    inputs, metric, p = distance.resolve(inputs)
    model = gpuclust.HDBSCAN(
        min_cluster_size,
        min_samples,
        cluster_selection_epsilon=0.0 if eps is None else parse_distance(eps, metric, "--eps"),
        max_cluster_size=max_cluster_size,
        metric=metric,
        cluster_selection_method=selection,
        allow_single_cluster=allow_single_cluster,
        p=p,
    )
    _run_fit(model, inputs, settings, outputs)


def clique(
    inputs: InputOptions,
    settings: FitSettings,
    outputs: OutputOptions,
    intervals: Annotated[
        int | None, Option(min=1, metavar="N", help="Intervals per column. Default: tuned.")
    ] = None,
    density_threshold: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="FRACTION", help="Minimum fraction of rows in a dense unit. Default: tuned."
        ),
    ] = None,
    max_dimensions: Annotated[
        int | None, Option(min=1, metavar="N", help="Maximum columns in a rule.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="Drop subspaces that cover few rows.")] = False,
    metric: EuclideanOnly = "euclidean",
) -> None:
    """Dense regions in subsets of the columns, as rules."""
    threshold = "auto" if density_threshold is None else density_threshold
    model = gpuclust.CLIQUE(intervals or "auto", threshold, max_dimensions=max_dimensions, prune=prune)
    _run_fit(model, inputs, settings, outputs)


def make_estimators(
    only: str | None, k: int, eps: float | str, min_samples: int, metric: str, p: float | None
) -> "dict[str, BaseEstimator | str]":
    """For compare and choose-k: by subcommand, its estimator or the reason why it cannot use `metric`."""
    metric_parameters: dict[str, Any] = {"metric": metric, "p": p}
    skip_reason = f"cannot use the {metric} metric"
    models = {
        "kmeans": gpuclust.KMeans(k, metric=metric, refine=True)
        if metric in ("euclidean", "cosine")
        else skip_reason,
        "pam": gpuclust.PAM(k, **metric_parameters),
        "clarans": gpuclust.CLARANS(k, **metric_parameters),
        "agnes": gpuclust.AGNES(k, linkage=get_default_linkage(metric), **metric_parameters),
        "diana": gpuclust.DIANA(k, **metric_parameters),
        "birch": gpuclust.BIRCH(
            n_clusters=k, threshold=0, max_subclusters=max(DEFAULT_MAX_SUBCLUSTERS, 4 * k)
        )
        if metric == "euclidean"
        else skip_reason,
        "dbscan": gpuclust.DBSCAN(eps, min_samples=min_samples, **metric_parameters),
        "hdbscan": gpuclust.HDBSCAN(max(min_samples, 2), min_samples, **metric_parameters),
        "clique": skip_reason if metric in ("precomputed", "gower") else gpuclust.CLIQUE(),
    }
    return {name: models[name] for name in parse_only_option(only, models)}


# Each function is named as its record in the registry.
COMMANDS = [globals()[name] for name in ALGORITHMS]
