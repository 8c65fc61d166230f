"""--metric precomputed: the input is a square or triangular matrix of distances."""

from functools import partial

import numpy as np

from gpuclust._evaluation.features import Features
from gpuclust._io.columns import EARLIER_LABELS, PANDAS_INDEX, Columns, ColumnSelection
from gpuclust._io.options import InputOptions
from gpuclust._io.table import Table
from gpuclust.cli._features import TEXT, ColumnRoles, check_names, check_roles, read_input
from gpuclust.cli._options import Settings


def _select_columns(requested: list[str], roles: ColumnRoles, columns: Columns) -> ColumnSelection:
    """Select every column but text, whatever its name: here `id` names a row, not an identifier."""
    exclusions = check_roles(roles, columns)
    if not (names := check_names(requested, columns)):
        reasons = columns.find_exclusions()
        exclusions = {
            name: reason for name, reason in reasons.items() if reason in (TEXT, PANDAS_INDEX, EARLIER_LABELS)
        } | exclusions
        names = [name for name in columns.names if name not in exclusions]
    exclusions = {name: exclusions.get(name, "not chosen") for name in columns.names if name not in names}
    weight_names = [] if roles.weight is None else [roles.weight]
    return ColumnSelection(names + weight_names, exclusions, frozenset(names))


def read_distance_matrix(
    inputs: InputOptions, settings: Settings, roles: ColumnRoles
) -> tuple[Table, Features]:
    table = read_input(inputs, settings, partial(_select_columns, inputs.columns or [], roles))
    stop = len(table.feature_names) - (roles.weight is not None)
    start = int(stop == len(table.X) + 1 and not table.exclusions and table.header is not None)
    matrix, names = table.X[:, start:stop], table.feature_names[start:stop]
    if len(names) != len(matrix) or len(table.skipped_indices):
        raise ValueError(
            f"--metric precomputed needs a square matrix of distances; {inputs.path} has {len(matrix):,} "
            f"rows of {len(names):,} numbers. If it is a triangle, fill its short lines with NA. "
            "If its rows are observations, choose another --metric."
        )
    if start:  # the first column numbers the rows
        table = table._replace(exclusions={table.feature_names[0]: "row names"})
    return table, Features(_complete_triangle(matrix, names), names, {})


def _complete_triangle(matrix: np.ndarray, names: list[str]) -> np.ndarray:
    """Fill an empty cell from the other side of the diagonal, and the diagonal with zeros."""
    if not (missing_mask := np.isnan(matrix)).any():
        return matrix
    matrix = np.where(missing_mask, matrix.T, matrix)
    np.fill_diagonal(matrix, np.nan_to_num(matrix.diagonal()))
    if (missing_mask := np.isnan(matrix)).any():
        row, column = divmod(int(missing_mask.argmax()), len(names))
        raise ValueError(f"the distance between {names[row]!r} and {names[column]!r} is missing. Fill it in.")
    return matrix
