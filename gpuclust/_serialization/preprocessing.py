"""What the command saves beside an estimator: how it read the fitted file, and a summary of its rows."""

import numpy as np
from sklearn.preprocessing import FunctionTransformer

from gpuclust._serialization.schema import FieldValues, check_field

INPUT_QUANTILES = 0, 0.01, 0.99, 1

# How the command read the fitted file. Each key is optional. The first eight are its options of those names.
_READ_OPTION_TYPES = {
    "sheet": str,
    "header": bool,
    "skip_lines": int,
    "separator": str,
    "encoding": str,
    "decimal_comma": bool,
    "thousands": str,
    "strip": str,
    "decimal_mark": str,  # "." or ",", if it was detected rather than given
    "column_count": int,  # of a file without a header
    "has_chosen_columns": bool,  # whether --columns was given for such a file
}


def check_read_options(options: FieldValues) -> FieldValues:
    for name, value in options.items():
        is_negative = isinstance(value, int) and value < 0
        check_field(
            type(value) is _READ_OPTION_TYPES.get(name) and not is_negative, f"the read option {name!r}"
        )
    return options


def check_input_summary(summary: FieldValues) -> FieldValues:
    """Both entries are optional float64 matrices.

    "quantiles" has the `INPUT_QUANTILES` of each input column, in the file's units, or NaN for a categorical
    one. "centers" has the mean of each cluster's preprocessed rows, if the estimator has no centers.
    """
    for name, value in summary.items():
        is_matrix = isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype == np.float64
        is_valid = name == "centers" or (name == "quantiles" and len(value) == len(INPUT_QUANTILES))
        check_field(is_matrix and is_valid, f"the input summary's {name!r}")
    return summary


def make_radians_transformer() -> FunctionTransformer:
    """The step that the command puts before a haversine model, so that the pipeline takes degrees."""
    return FunctionTransformer(np.radians, validate=True)
