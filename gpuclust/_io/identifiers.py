"""Recognize numeric columns that identify rows rather than measure them."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

# In a shorter table, consecutive integers are as likely a measurement, such as a dose or a year.
MIN_ROWS_FOR_ROW_NUMBERS = 101
MIN_DISTINCT_FRACTION = 0.9  # a few duplicated rows do not make an identifier a measurement
MIN_PADDED_FRACTION = 0.1  # of cells with leading zeros, if others are shorter and so were not padded

_ENTITY = (
    "(account|acct|article|booking|card|case|claim|client|contract|cust|customer|device|doc|document|emp|"
    "employee|entry|event|invoice|item|line|loan|member|movie|object|obs|observation|order|part|participant|"
    "passenger|patient|person|phone|policy|product|receipt|record|ref|reference|respondent|roll|row|sample|"
    "sequence|serial|session|station|store|student|subject|ticket|tracking|transaction|trip|user)"
)
# Matches the lower-case words of a name, joined by spaces. "number" and "index" need an entity before them,
# since atomic_number and price_index are measurements.
_IDENTIFIER_NAME = re.compile(
    rf"""
    (id|pk)\ .* | (.*\ )?(id|identifier|uid|uuid|guid|pk|key|code|idx|no|nr|\#)
    | (.*\ )?{_ENTITY}\ ?(id|no|nr|num|number|index|key|code)
    | (.*\ )?(zip|zipcode|postcode|postalcode|ssn|sku|isbn|ean|upc|barcode|phone|telephone)
    | index | row | serial
    """,
    re.VERBOSE,
)
_DATE_NAME = re.compile(
    r"(?!.*\bto date)(.* )?(date|datum|fecha|dob|birthdate|birthday)( .*)?"
    r"|when|date ?time|time ?stamp|.*ed (at|on)"
    r"|day|born|(created|updated|modified|joined|registered|signed up|signup)( at| on)?"
)
# A spreadsheet's serial numbers for 1927 to 2064, and dates written as 20240131.
_DATE_RANGES = (10_000, 60_000), (19_000_101, 21_001_231)
# The names that pandas and Dask give an unnamed index in Parquet, and that pandas gives one read from CSV.
_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?|level_\d+")


def is_identifier_name(name: str) -> bool:
    """True for customer_id, CustomerID, userid, "Order No." and id2; false for paid, grid and num_orders."""
    return _IDENTIFIER_NAME.fullmatch(_normalize_name(name)) is not None


def are_dates(name: str, values: np.ndarray) -> bool:
    """Whether a column such as order_date has dates that lost their format, as 45322 is 2024-01-31."""
    if not _DATE_NAME.fullmatch(_normalize_name(name)) or not len(values := values[np.isfinite(values)]):
        return False
    return any(low <= np.median(values) <= high for low, high in _DATE_RANGES)


def _normalize_name(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|#", name)).lower()


def find_index_columns(header: Sequence[str]) -> set[int]:
    """The indices of the columns that hold a pandas index. In CSV, its levels come first, unnamed."""
    unnamed_count = len(list(takewhile(lambda name: not name.strip(), header)))
    return {
        index for index, name in enumerate(header) if index < unnamed_count or _INDEX_NAME.fullmatch(name)
    }


def are_integers(values: np.ndarray) -> bool:
    """Ignores values that are not finite, but requires one that is."""
    finite = values[np.isfinite(values)]
    return len(finite) > 0 and bool((finite == np.floor(finite)).all())


def are_row_numbers(values: np.ndarray) -> bool:
    """Whether `values` are consecutive integers. The sequence may count or skip rows without a value."""
    indices = np.flatnonzero(np.isfinite(values))
    if 2 * len(indices) < len(values) or not are_integers(values[indices[:1]]):
        return False
    for tested_indices in (indices[:8], indices):  # the first few values reject most columns
        steps = np.diff(values[tested_indices].astype(np.float64))
        if not ((steps == 1) | (steps == np.diff(tested_indices))).all():
            return False
    return True
