"""The steps from the cells of a text file or a worksheet to a `Table`."""

from gpuclust._io import identifiers
from gpuclust._io.columns import Columns, Exclusions, Selector, find_sql_exclusions
from gpuclust._io.decimal_mark import check_decimal_point
from gpuclust._io.matrix import extract_sql_features
from gpuclust._io.options import InputOptions
from gpuclust._io.sql_input import SqlInput
from gpuclust._io.table import Table
from gpuclust._io.totals import check_totals_row


def extract_table(
    cells: SqlInput,
    options: InputOptions,
    selector: Selector,
    separator: str | None,
    declared_exclusions: Exclusions,
) -> Table:
    """`declared_exclusions` has the columns that the file declares to be non-numeric."""
    if not (row_count := cells.count_rows()):
        raise ValueError("the file has a header but no rows.")

    def find_exclusions() -> Exclusions:
        index_columns = identifiers.find_index_columns(cells.header or [])
        detect_row_numbers = row_count >= identifiers.MIN_ROWS_FOR_ROW_NUMBERS
        reasons = find_sql_exclusions(cells, index_columns, detect_row_numbers) | declared_exclusions
        return {name: reasons[name] for name in cells.names if name in reasons}

    selection = selector(Columns(cells.names, cells.header is not None, find_exclusions))
    empty_row_sql = " AND ".join(
        f"coalesce(trim({column}::VARCHAR), '') = ''" for column in cells.sql_names.values()
    )
    table = extract_sql_features(cells, selection, options.skip_bad_rows, empty_row_sql)
    if check_decimal_point(cells, table, options, separator) and separator not in (",", None):
        table = table._replace(decimal_mark=".")
    return check_totals_row(cells, table, options.skip_bad_rows)
