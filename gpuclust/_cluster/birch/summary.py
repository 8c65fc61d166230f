"""The lines that BIRCH adds to the command's summary."""

from gpuclust._cluster.birch.estimator import BIRCH
from gpuclust._io.summary import FitInput, SummaryField


def describe_fit(model: BIRCH, fit_input: FitInput) -> list[SummaryField]:
    subcluster_count, radius = len(model.subcluster_centers_), model.threshold_
    text = f"{subcluster_count:,}, of radius at most {radius:.4g}"
    return [SummaryField("Subclusters", text, {"subclusters": subcluster_count, "threshold": radius})]
