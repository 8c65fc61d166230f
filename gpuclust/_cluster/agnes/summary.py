"""The lines that AGNES adds to the command's summary."""

from gpuclust._cluster.agnes.estimator import AGNES
from gpuclust._io.summary import FitInput, SummaryField


def describe_fit(model: AGNES, fit_input: FitInput) -> list[SummaryField]:
    if (coefficient := getattr(model, "agglomerative_coefficient_", None)) is None:
        return []
    text = f"{model.linkage} linkage, agglomerative coefficient {coefficient:.3f}"
    return [SummaryField("Tree", text, {"agglomerative_coefficient": coefficient})]
