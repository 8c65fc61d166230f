"""The options that subcommands share, and their parsers. Imported by --help, so it must stay light."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from gpuclust._io.options import InputOptions
from gpuclust._io.summary import EARTH_RADIUS_KM

MetricName = Literal[
    "euclidean",
    "sqeuclidean",
    "manhattan",
    "chebyshev",
    "minkowski",
    "cosine",
    "correlation",
    "hamming",
    "gower",
    "haversine",
    "precomputed",
]
MetricOptions = tuple[str, float | None]  # the effective --metric, and --p
ClusterCount = Annotated[int, Option("--clusters", "-k", min=1, metavar="K", help="Number of clusters.")]
MinSamples = Annotated[
    int, Option(min=1, metavar="N", help="Minimum rows within eps of a core row, including itself.")
]
Backend = Annotated[
    Literal["auto", "cuda", "cpu", "reference"] | None,
    Option(help="Compute backend. Default: GPUCLUST_BACKEND or auto."),
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Seed for initialization and sampling.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OutputPath = Annotated[
    Path | None,
    Option("--output", "-o", help="Rows and their cluster (.csv, .tsv, .xlsx, .parquet) or labels (.npy)."),
]
PlotPath = Annotated[Path | None, Option(help="Plot the result (.png, .svg, .pdf).")]
ProfilePlotPath = Annotated[Path | None, Option(help="Plot each cluster's means (.png, .svg, .pdf).")]
DistanceColumn = Annotated[
    bool, Option("--distance-column", help="Add each row's distance to its center to --output.")
]
Scheduler = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Run on this Dask cluster. Input is Parquet, and --output is a directory."
    ),
]
_KM_PER_UNIT = {"km": 1.0, "m": 0.001, "mi": 1.609344, "mile": 1.609344, "miles": 1.609344}


@dataclass(frozen=True)
class DistanceOptions:
    """The options of every subcommand whose algorithm takes any metric."""

    metric: Annotated[
        MetricName,
        Option(help="gower takes text and missing values; haversine, degrees; precomputed, distances."),
    ] = "euclidean"
    p: Annotated[
        float | None, Option("--p", min=1, metavar="P", help="The order of the minkowski metric.")
    ] = None
    lat: Annotated[str | None, Option("--lat", metavar="COLUMN", help="Latitude in degrees.")] = None
    lon: Annotated[str | None, Option("--lon", metavar="COLUMN", help="Longitude in degrees.")] = None

    def resolve(self, inputs: InputOptions) -> tuple[InputOptions, str, float | None]:
        """Return the input options, the metric and p. --lat and --lon imply the columns and the metric."""
        if self.lat is None and self.lon is None:
            return inputs, self.metric, self.p
        if self.lat is None or self.lon is None or self.lat == self.lon:
            raise ValueError("--lat and --lon must be given together, and name two different columns.")
        if inputs.columns or self.metric not in ("euclidean", "haversine"):
            raise ValueError(
                "--lat and --lon select the columns and the metric. Omit --columns and --metric."
            )
        return replace(inputs, columns=[self.lat, self.lon]), "haversine", self.p


@dataclass(frozen=True)
class Settings:
    standardize: Annotated[
        bool, Option("--standardize", help="Scale each column to mean 0 and standard deviation 1.")
    ] = False
    impute: Annotated[
        bool, Option("--impute", help="Fill missing values with the median, or the most frequent category.")
    ] = False
    categorical: Annotated[
        list[str] | None, Option(metavar="A,B", help="Also cluster on these columns, one-hot encoded.")
    ] = None
    weight: Annotated[str | None, Option(metavar="COLUMN", help="Count each row this many times.")] = None
    backend: Backend = None
    seed: Seed = 0
    json: Json = False


@dataclass(frozen=True)
class FitSettings(Settings):
    scheduler: Scheduler = None


def uses_dask(settings: Settings) -> bool:
    return isinstance(settings, FitSettings) and bool(settings.scheduler)


@dataclass(frozen=True)
class OutputOptions:
    output: OutputPath = None
    plot: PlotPath = None
    save_model: Annotated[Path | None, Option(help="Save the model, for predict or gpuclust.load.")] = None
    profile_plot: ProfilePlotPath = None
    distance_column: DistanceColumn = False

    def get_paths(self) -> dict[str, Path]:
        """The output files, by option."""
        paths = {
            "--output": self.output,
            "--plot": self.plot,
            "--profile-plot": self.profile_plot,
            "--save-model": self.save_model,
        }
        return {option: path for option, path in paths.items() if path is not None}


@dataclass(frozen=True)
class KMeansOutputOptions(OutputOptions):
    centers: Annotated[
        Path | None, Option(help="The centers in the input's units, in any format of --output.")
    ] = None

    def get_paths(self) -> dict[str, Path]:
        return super().get_paths() | ({"--centers": self.centers} if self.centers else {})


@dataclass(frozen=True)
class TreeOutputOptions(OutputOptions):
    steps: Annotated[bool, Option("--steps", help="Print the table of merges or splits.")] = False
    name_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Name the rows in the dendrogram and in --steps.")
    ] = None


def parse_only_option(only: str | None, valid_names: Collection[str]) -> list[str]:
    """Return the names that --only lists, or all `valid_names` if it is not given."""
    names = [name.strip().lower() for name in only.split(",")] if only else valid_names
    if unknown := [name for name in names if name not in valid_names]:
        raise ValueError(f"--only takes {', '.join(valid_names)}; got {unknown[0]!r}.")
    return list(dict.fromkeys(names))


def parse_distance(text: str, metric: str, option: str) -> float:
    """Parse `text`, the value of `option`, in the metric's unit, which is radians for haversine."""
    unit = next((unit for unit in _KM_PER_UNIT if text.lower().endswith(unit)), "")
    try:
        value = float(text.lower().removesuffix(unit))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(
            f"{option} must be a distance such as 0.5, or for coordinates 2km, 500m or 3mi; got {text!r}."
        )
    if unit and metric != "haversine":
        raise ValueError(
            f"{option} {text} needs coordinates: pass --lat and --lon or --metric haversine, or omit the "
            "unit."
        )
    if metric == "haversine" and not unit:
        raise ValueError(f"{option} needs a unit for coordinates: {text}km, {text}m or {text}mi.")
    return value * _KM_PER_UNIT[unit] / EARTH_RADIUS_KM if unit else value
