"""Read the input's numeric and categorical columns, and those with another role."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuclust._backends.dispatch import get_cuda_backend, resolve_backend_name
from gpuclust._evaluation.description import MAX_CATEGORIES
from gpuclust._evaluation.features import Features
from gpuclust._io.columns import Columns, ColumnSelection, Exclusions, Selector, select_columns
from gpuclust._io.identifiers import MIN_DISTINCT_FRACTION
from gpuclust._io.matrix import InvalidCellsError
from gpuclust._io.options import InputOptions
from gpuclust._io.sql import convert_duckdb_errors
from gpuclust._io.table import Table
from gpuclust._io.write import escape_formula
from gpuclust.cli import _console
from gpuclust.cli._options import Settings, uses_dask

if TYPE_CHECKING:
    import pyarrow as pa

TEXT, BOOLEAN = "text", "boolean"  # as reasons of `Columns.find_exclusions`
_UNSEEN_NUMBER = 1e300
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}($|[ T][0-9]{2}:)")
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


class ColumnRoles(NamedTuple):
    """The columns that are not clustered on unless --columns lists them."""

    weight: str | None = None
    truth: str | None = None
    name: str | None = None

    def get_exclusions(self) -> Exclusions:
        reasons = "weights", "known classes", "row names"
        return {name: reason for name, reason in zip(self, reasons, strict=True) if name is not None}


class FeatureSelection(NamedTuple):
    names: list[str]
    exclusions: Exclusions  # all other columns
    categorical: Mapping[str, list[Any]] = {}  # those of `names`, each with the categories known so far
    optional_names: frozenset[str] = frozenset()  # categorical columns to exclude if identifiers or dates


def read_input(inputs: InputOptions, settings: Settings, selector: Selector) -> Table:
    if uses_dask(settings):
        from gpuclust.cli._dask import read_table
    else:
        from gpuclust._io.read import read_table

        if resolve_backend_name(settings.backend) == "cuda":
            get_cuda_backend()  # fails on a missing GPU before a long read
    with _console.show_spinner(f"Reading {inputs.path}"), convert_duckdb_errors():
        return _check_has_rows(read_table(inputs, selector))


def _check_has_rows(table: Table) -> Table:
    if not len(table.X):
        raise ValueError(
            f"every row has a missing or invalid value, most often in {table.most_invalid_column!r}. "
            "See --columns."
        )
    return table


def check_names(names: list[str], columns: Columns) -> list[str]:
    """Return the columns that the values of an option list. Raise for one that the file lacks."""
    return select_columns(names, columns).feature_names if names else []


def check_roles(roles: ColumnRoles, columns: Columns) -> Exclusions:
    for name in (exclusions := roles.get_exclusions()):
        if check_names([name], columns) != [name]:
            raise ValueError(f"{name!r} must be the exact name of one column, for the {exclusions[name]}.")
    return exclusions


def select_features(
    inputs: InputOptions, settings: Settings, roles: ColumnRoles, detect_categories: bool, columns: Columns
) -> FeatureSelection:
    """Select --columns, or else the numbers and booleans, and then --categorical.

    With `detect_categories`, text and boolean columns are categorical without that option.
    """
    role_exclusions = check_roles(roles, columns)
    categorical, requested = (
        check_names(names or [], columns) for names in (settings.categorical, inputs.columns)
    )
    reasons = columns.find_exclusions() if detect_categories or not requested else {}
    if requested:
        exclusions = dict.fromkeys((name for name in columns.names if name not in requested), "not chosen")
        exclusions |= {name: reason for name, reason in role_exclusions.items() if name not in requested}
    else:
        usable = (BOOLEAN, TEXT) if detect_categories else (BOOLEAN,)
        exclusions = {
            name: reason for name, reason in reasons.items() if reason not in usable
        } | role_exclusions
    exclusions = {name: reason for name, reason in exclusions.items() if name not in categorical}
    if len(exclusions) == len(columns.names):
        _raise_for_no_features(columns, exclusions, settings)
    names = requested or [name for name in columns.names if name not in exclusions]
    detected = [
        name
        for name in names
        if detect_categories and reasons.get(name) in (BOOLEAN, TEXT) and name not in categorical
    ]
    categorical += detected
    return FeatureSelection(
        [name for name in names if name not in categorical] + categorical,
        exclusions,
        {name: [] for name in categorical},
        frozenset(name for name in detected if not requested and reasons[name] == TEXT),
    )


def _raise_for_no_features(columns: Columns, exclusions: Exclusions, settings: Settings) -> None:
    try:
        select_columns(None, columns._replace(find_exclusions=lambda: exclusions))
    except ValueError as error:
        has_advice = TEXT in exclusions.values() and not uses_dask(settings)
        raise ValueError(f"{error}{' --categorical names text columns to encode.' * has_advice}") from None


def format_categorical_advice(name: str) -> str:
    return f"To cluster on its categories, pass {shlex.join(['--categorical', name])}."


def read_features(
    inputs: InputOptions,
    settings: Settings,
    select: Callable[[Columns], FeatureSelection],
    allow_missing: bool,
    weight_name: str | None = None,
) -> tuple[Table, Features]:
    """The table's X has the numeric features and the weights."""
    selection = FeatureSelection([], {})

    def select_numbers(columns: Columns) -> ColumnSelection:
        nonlocal selection
        selection = select(columns)
        if selection.categorical and uses_dask(settings):
            raise ValueError("--scheduler cannot read categorical columns. Omit it.")
        names = [name for name in selection.names if name not in selection.categorical]
        # With categorical columns, `_check_missing_values` counts the rows over both kinds.
        nullable_names = frozenset(names if allow_missing or selection.categorical else ()) - {weight_name}
        if weight_name in selection.categorical:
            raise ValueError(f"column {weight_name!r} cannot hold both weights and categories.")
        names += [weight_name] if weight_name is not None and weight_name not in names else []
        return ColumnSelection(names, selection.exclusions, nullable_names)

    table = read_input(inputs, settings, select_numbers)
    if not selection.categorical:
        values = table.X if table.feature_names == selection.names else table.X[:, :-1]
        return table, Features(values, selection.names, {})
    table, features = _add_categorical_columns(table, selection)
    return (
        (table, features) if allow_missing else _check_missing_values(table, features, inputs.skip_bad_rows)
    )


def _add_categorical_columns(table: Table, selection: FeatureSelection) -> tuple[Table, Features]:
    cells = fetch_cells(table, list(selection.categorical))
    columns, categories, exclusions = {}, {}, dict(table.exclusions)
    for name in selection.names:
        if name not in selection.categorical:
            columns[name] = table.X[:, table.feature_names.index(name)]
            continue
        codes, items = encode_categories(cells[name], selection.categorical[name])
        is_identifier = len(items) > MAX_CATEGORIES or len(items) >= MIN_DISTINCT_FRACTION * len(codes)
        if name in selection.optional_names and items and all(_ISO_DATE.match(str(item)) for item in items):
            exclusions[name] = "date"
        elif name in selection.optional_names and is_identifier:
            exclusions[name] = f"text with {len(items):,} values"
        elif len(items) > MAX_CATEGORIES and not selection.categorical[name]:
            raise ValueError(
                f"column {name!r} has {len(items):,} different values, and a categorical column can have at "
                f"most {MAX_CATEGORIES:,}. Group the rare values, or select other columns."
            )
        else:
            categories[len(columns)], columns[name] = items, codes
    if not columns:
        raise ValueError("every column is an identifier or free text. --columns overrides the selection.")
    features = Features(np.column_stack(list(columns.values())), list(columns), categories)
    return table._replace(exclusions=exclusions), features


def fetch_cells(table: Table, names: list[str]) -> "pa.Table":
    from gpuclust._io.frame import fetch_columns

    with convert_duckdb_errors():
        return fetch_columns(table, names)


def format_category(category: object) -> str:
    """The text of a cell that holds `category`."""
    if isinstance(category, bool | np.bool_):
        return str(category).lower()
    return str(category).removesuffix(".0") if isinstance(category, float | np.floating) else str(category)


def encode_categories(cells: "pa.ChunkedArray", known: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's category index, NaN if null, and the categories, which start with `known`.

    Without `known` categories, a column of integers or booleans keeps that type. A saved model then matches
    the data frame that pandas reads from the same file.
    """
    encoded = cells.combine_chunks().dictionary_encode()
    labels = encoded.dictionary.to_pylist()
    if not known and all(isinstance(label, str) and _CANONICAL_INTEGER.fullmatch(label) for label in labels):
        labels = list(map(int, labels))
    elif known and isinstance(known[0], str):
        # A column of text may have only its true and false values here, or be escaped in a CSV output.
        spellings = {category.lower(): category for category in known if isinstance(category, str)}
        originals = {escape_formula(str(category)): category for category in known}
        labels = [
            spellings.get(text := format_category(label), text)
            if isinstance(label, bool)
            else originals.get(label, label)
            for label in labels
        ]
    code_by_text = {format_category(category): code for code, category in enumerate(known)}
    if not any(isinstance(category, str) for category in known):  # true equals 1, as it does to an encoder
        for code, category in enumerate(known):
            if category in (0, 1):
                code_by_text |= dict.fromkeys(map(format_category, (bool(category), int(category))), code)
    new_labels = sorted(label for label in labels if format_category(label) not in code_by_text)
    code_by_text |= {format_category(label): code for code, label in enumerate(new_labels, len(known))}
    codes = np.array([*(code_by_text[format_category(label)] for label in labels), np.nan])
    return codes[encoded.indices.fill_null(-1).to_numpy()], [*known, *new_labels]


def to_arrow_table(features: Features, nominal_names: Collection[str]) -> "pa.Table":
    """Return `features` with their types, from which Gower's metric takes the kind of each column.

    A column of true and false is boolean, and so asymmetric, unless it is in `nominal_names`.
    """
    import pyarrow as pa

    columns = []
    for index, values in enumerate(features.values.T):
        if (categories := features.categories.get(index)) is None:
            columns.append(pa.array(values))
            continue
        if len(set(map(type, categories))) > 1:  # unseen values of another type
            categories = [_UNSEEN_NUMBER if isinstance(item, str) else float(item) for item in categories]
        codes = pa.array(np.nan_to_num(values).astype(np.int32), mask=np.isnan(values))
        column = pa.DictionaryArray.from_arrays(codes, pa.array(categories))
        is_boolean = (
            pa.types.is_boolean(column.type.value_type) and features.names[index] not in nominal_names
        )
        columns.append(column.dictionary_decode() if is_boolean else column)
    return pa.table(columns, names=features.names)


def _check_missing_values(table: Table, features: Features, skip_bad_rows: bool) -> tuple[Table, Features]:
    missing_mask = np.isnan(features.values)
    if not (row_mask := missing_mask.any(axis=1)).any():
        return table, features
    if not skip_bad_rows:
        row, column = divmod(int(missing_mask.argmax()), len(features.names))
        raise InvalidCellsError(
            f"column {features.names[column]!r}, data row {table.to_row_numbers(row)} (counting from 1): the "
            "value is missing. Fill it in, or pass --skip-bad-rows to leave such rows unlabeled. "
            f"Rows affected: {row_mask.sum():,} of {len(row_mask):,}.",
            has_missing_values=True,
        )
    table = table._replace(most_invalid_column=features.names[missing_mask.sum(axis=0).argmax()])
    return _check_has_rows(table.skip_rows(row_mask)), features._replace(values=features.values[~row_mask])


def fetch_row_names(table: Table, name: str) -> list[str]:
    """The text of the column `name` for each row of X, or the row's number if its cell is empty."""
    cells = fetch_cells(table, [name])[name].to_pylist()
    numbers = table.to_row_numbers(np.arange(len(cells))).tolist()
    return [
        format_category(number if cell is None else cell) for cell, number in zip(cells, numbers, strict=True)
    ]
