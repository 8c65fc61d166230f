"""The subcommands other than the algorithms. Each function is named as its subcommand."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gpuclust._io.options import InputOptions
from gpuclust.cli._algorithms import ClusterCountAlgorithm, make_estimators
from gpuclust.cli._options import (
    Backend,
    ClusterCount,
    DistanceColumn,
    DistanceOptions,
    FitSettings,
    Json,
    MetricName,
    MinSamples,
    OutputOptions,
    OutputPath,
    PlotPath,
    ProfilePlotPath,
    Scheduler,
    Seed,
    Settings,
    parse_distance,
)

_DOCTOR_TITLE_WIDTH = 20


def compare(
    inputs: InputOptions,
    settings: Settings,
    distance: DistanceOptions,
    clusters: Annotated[
        int | None,
        Option(
            "--clusters", "-k", min=1, metavar="K", help="Default: the number of classes in --truth, or 8."
        ),
    ] = None,
    truth: Annotated[str | None, Option(metavar="COLUMN", help="Known classes to score against.")] = None,
    eps: Annotated[str, Option(metavar="DISTANCE", help="DBSCAN's radius.")] = "auto",
    min_samples: MinSamples = 5,
    only: Annotated[str | None, Option(metavar="A,B", help="The algorithms to run, if not all.")] = None,
    time_limit: Annotated[
        float, Option(min=0, metavar="SECONDS", help="Skip an algorithm estimated to take longer.")
    ] = 30,
    plot: PlotPath = None,
) -> None:
    """Run every algorithm on a file, and tabulate the results."""
    from gpuclust.cli._compare import run_comparison

    inputs, metric, p = distance.resolve(inputs)
    radius = eps if eps == "auto" else parse_distance(eps, metric, "--eps")
    make_models = partial(make_estimators, only, eps=radius, min_samples=min_samples, metric=metric, p=p)
    make_models(clusters or 1)  # rejects an invalid --only before the file is read
    run_comparison(make_models, clusters, truth, inputs, settings, (metric, p), time_limit, plot)


def choose_k(
    inputs: InputOptions,
    settings: Settings,
    distance: DistanceOptions,
    min_k: Annotated[int, Option(min=2, metavar="K", help="Minimum number of clusters.")] = 2,
    max_k: Annotated[int, Option(min=2, metavar="K", help="Maximum number of clusters.")] = 10,
    algorithm: Annotated[
        ClusterCountAlgorithm | None,
        Option(help="Default: kmeans if it takes the metric, else pam or clarans."),
    ] = None,
    plot: PlotPath = None,
) -> None:
    """Score a range of numbers of clusters, and suggest one."""
    from gpuclust.cli._selection import suggest_k

    inputs, metric, p = distance.resolve(inputs)
    if min_k > max_k:
        raise ValueError(f"--min-k {min_k} is above --max-k {max_k}.")
    suggest_k(algorithm, range(min_k, max_k + 1), inputs, settings, (metric, p), plot)


def kdist(
    inputs: InputOptions,
    settings: Settings,
    distance: DistanceOptions,
    min_samples: MinSamples = 5,
    plot: PlotPath = None,
) -> None:
    """Suggest DBSCAN's eps from the k-dist graph."""
    from gpuclust.cli._selection import suggest_eps

    inputs, metric, p = distance.resolve(inputs)
    suggest_eps(min_samples, inputs, settings, (metric, p), plot)


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A file from --save-model or gpuclust.save.")],
    inputs: InputOptions,
    output: OutputPath = None,
    plot: PlotPath = None,
    profile_plot: ProfilePlotPath = None,
    distance_column: DistanceColumn = False,
    backend: Backend = None,
    json: Json = False,
    scheduler: Scheduler = None,
) -> None:
    """Label new rows with a saved model."""
    from gpuclust.cli._predict import run_predict

    run_predict(
        model,
        inputs,
        FitSettings(backend=backend, json=json, scheduler=scheduler),
        OutputOptions(output, plot, profile_plot=profile_plot, distance_column=distance_column),
    )


def demo(clusters: ClusterCount = 64, backend: Backend = None, seed: Seed = 0, json: Json = False) -> None:
    """Cluster two photos' pixels, and compare with scikit-learn."""
    from gpuclust.cli._demo import run_demo

    run_demo(clusters, backend, seed, json)


def bench(
    only: Annotated[str | None, Option(metavar="A,B", help="The jobs to time, if not all.")] = None,
    scale: Annotated[float, Option(min=0, max=100, metavar="X", help="Multiplies each case's rows.")] = 1,
    json: Json = False,
) -> None:
    """Benchmark the backends and other installed libraries."""
    from gpuclust.cli._bench import run_bench

    run_bench(only, scale, json)


def warmup(
    only: Annotated[
        str | None, Option(metavar="A,B", help="The algorithms or 'functions', if not all.")
    ] = None,
    metric: Annotated[MetricName, Option(help="Each metric has its own kernels.")] = "euclidean",
    backend: Backend = None,
) -> None:
    """Compile kernels now, so that later jobs do not wait for them."""
    from gpuclust.cli._warmup import run_warmup

    run_warmup(only, metric, backend)


def doctor() -> None:
    """Check the packages, the driver and the GPU."""
    from gpuclust._diagnostics import run_diagnostics

    is_healthy = True
    for title, text, ok in run_diagnostics():
        print(f"{title:{_DOCTOR_TITLE_WIDTH}}{'' if ok else 'PROBLEM: '}{text}", flush=True)
        is_healthy &= ok
    if not is_healthy:
        raise Exit(1)


COMMANDS = compare, choose_k, kdist, predict, demo, bench, warmup, doctor
