"""Detect a last row that holds the totals of the others."""

import re

import numpy as np

from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table

_TOLERANCE = 1e-3  # relative: the terms may be written with fewer digits than were summed
_MIN_ROWS_FOR_UNLABELED_TOTAL = 10  # with fewer, a row can be the sum of the others by chance
_SAMPLE_ROW_COUNT = 1000


def check_totals_row(cells: SqlInput, table: Table, skip_bad_rows: bool) -> Table:
    """Raise if the last row is the sum of the others, or drop it from X with `skip_bad_rows`.

    Missing values count as 0. A row that is labeled as the total may have averages in some columns.
    """
    if len(table.X) < 3:
        return table
    rows, totals = table.X[:-1], table.X[-1]
    is_largest = abs(totals) > abs(np.nan_to_num(rows[:_SAMPLE_ROW_COUNT])).max(axis=0)
    if not is_largest.any():  # avoids a full pass for most files
        return table
    with np.errstate(all="ignore"):
        rows = np.nan_to_num(rows)
        tolerances = _TOLERANCE * (abs(totals) + abs(rows).max(axis=0))
        is_sum = abs(rows.sum(axis=0) - totals) <= tolerances
    last_index = int(table.to_row_numbers(len(rows))) - 1  # empty rows may follow it
    last_row = cells.fetch_row(last_index)
    if any(re.fullmatch(r"(?i)\s*(grand )?(totals?|sum)\W*", cell) for cell in last_row):
        is_total = (is_sum & is_largest).any()
    else:
        is_total = (is_sum | np.isnan(totals)).all() and (
            len(table.X) >= _MIN_ROWS_FOR_UNLABELED_TOTAL or re.search(r"(?i)total|sum", " ".join(last_row))
        )
    if not is_total:
        return table
    if not skip_bad_rows:
        raise ValueError(
            f"data row {last_index + 1} (counting from 1) contains the totals of the rows above it. Delete "
            "it, or pass --skip-bad-rows to leave it unlabeled. If it is a real row, move it up."
        )
    return table.skip_rows(np.arange(len(table.X)) == len(rows))
