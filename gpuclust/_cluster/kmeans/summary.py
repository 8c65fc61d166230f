"""The lines that k-means adds to the command's summary."""

from gpuclust._cluster.kmeans.estimator import KMeans
from gpuclust._io.summary import FitInput, SummaryField


def describe_fit(model: KMeans, fit_input: FitInput) -> list[SummaryField]:
    text = f"{model.inertia_:,.7g} after {model.n_iter_} iterations"
    centers = fit_input.to_input_units(model.cluster_centers_)
    return [
        SummaryField(
            "Inertia", text, {"inertia": model.inertia_, "iterations": model.n_iter_, "centers": centers}
        )
    ]
