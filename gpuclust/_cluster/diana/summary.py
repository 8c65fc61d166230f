"""The lines that DIANA adds to the command's summary."""

from gpuclust._cluster.diana.estimator import DIANA
from gpuclust._io.summary import FitInput, SummaryField


def describe_fit(model: DIANA, fit_input: FitInput) -> list[SummaryField]:
    if (coefficient := getattr(model, "divisive_coefficient_", None)) is None:
        return []
    text = f"divisive coefficient {coefficient:.3f}"
    return [SummaryField("Tree", text, {"divisive_coefficient": coefficient})]
