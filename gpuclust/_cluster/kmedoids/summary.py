"""The lines that k-medoids adds to the command's summary."""

from gpuclust._cluster.kmedoids.estimator import CLARANS, PAM
from gpuclust._io.summary import FitInput, SummaryField, format_list, get_display_unit


def describe_fit(model: CLARANS | PAM, fit_input: FitInput) -> list[SummaryField]:
    (factor, unit), row_numbers = (
        get_display_unit(model.metric),
        fit_input.table.to_row_numbers(model.medoid_indices_),
    )
    json_values = {
        "medoid_rows": row_numbers,
        "centers": fit_input.get_input_rows(model.medoid_indices_),
    }
    cost = model.inertia_ * factor
    return [
        SummaryField(
            "Medoids", f"data rows {format_list(list(map(str, row_numbers)))} (counting from 1)", json_values
        ),
        SummaryField("Cost", f"{cost:,.7g}{unit}, the sum of the distances to them", {"cost": cost}),
    ]
