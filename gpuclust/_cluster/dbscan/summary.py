"""The lines that DBSCAN adds to the command's summary."""

from gpuclust._cluster.dbscan.estimator import DBSCAN
from gpuclust._io.summary import FitInput, SummaryField, describe_eps


def describe_fit(model: DBSCAN, fit_input: FitInput) -> list[SummaryField]:
    core_count = int((model.core_sample_indices_ >= 0).sum())  # a Dask array may not know its length
    suffix = ", chosen automatically" if model.eps == "auto" else ""
    return [
        describe_eps("Eps", model.eps_, model.metric, suffix),
        SummaryField("Core rows", f"{core_count:,}", {"core_rows": core_count}),
    ]
