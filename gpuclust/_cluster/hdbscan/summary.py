"""The lines that HDBSCAN adds to the command's summary."""

from gpuclust._cluster.hdbscan.estimator import HDBSCAN
from gpuclust._io.summary import FitInput, SummaryField


def describe_fit(model: HDBSCAN, fit_input: FitInput) -> list[SummaryField]:
    size, min_samples = model.min_cluster_size, model.min_samples or model.min_cluster_size
    text = f"clusters of at least {size:,} rows, from neighborhoods of {min_samples:,}"
    return [SummaryField("Density", text, {"min_cluster_size": size, "min_samples": min_samples})]
