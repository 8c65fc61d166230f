"""Tables of mixed types, and Gower's distance by its textbook definition."""

import numpy as np
import pandas as pd

SIZES = ["XS", "S", "M", "L", "XL", "XXL"]


def make_table(row_count, seed=0, missing_fraction=0.15, copies=1):
    """Return three loose groups, with `copies` columns of each kind."""
    rng, columns = np.random.default_rng(seed), {}
    groups = rng.integers(3, size=row_count)
    for copy in range(copies):
        columns |= {
            f"income{copy}": 1e4 * (groups + rng.normal(0, 0.4, row_count)),
            f"age{copy}": 40 + rng.normal(0, 9, row_count),
            f"region{copy}": np.array(list("abcd"))[groups + (rng.random(row_count) < 0.3)],
            f"size{copy}": pd.Categorical.from_codes(rng.integers(1, 5, row_count), SIZES, ordered=True),
            f"smoker{copy}": pd.array(rng.random(row_count) < 0.2 + 0.3 * groups, "boolean"),
        }
    table = pd.DataFrame(columns)
    return table.mask(rng.random(table.shape) < missing_fraction)


def compute_naive_gower(table, fitted=None):
    """Return the distances from the rows of `table` to those of `fitted`, whose ranges apply."""
    fitted = table if fitted is None else fitted
    total, count = np.zeros((2, len(table), len(fitted)))
    is_empty = [np.ones(len(table), bool), np.ones(len(fitted), bool)]
    for name in fitted:
        x, y = table[name], fitted[name]
        is_shared, is_boolean = np.outer(x.notna(), y.notna()), pd.api.types.is_bool_dtype(y)
        for mask, column in zip(is_empty, (x, y), strict=True):
            mask &= ~(column.fillna(False) if is_boolean else column.notna()).to_numpy(bool)
        if getattr(y.dtype, "ordered", False):
            x, y = (column.cat.codes.where(column.notna()) for column in (x, y))
        if is_boolean:
            x, y = (column.fillna(False).to_numpy(bool) for column in (x, y))
            terms, is_shared = x[:, None] != y, is_shared & (x[:, None] | y)
        elif pd.api.types.is_numeric_dtype(y):
            low, span = y.min(), y.max() - y.min() or 1
            x, y = ((column.to_numpy(float) - low) / span for column in (x, y))
            terms = np.minimum(abs(x[:, None] - y), 1)
        else:
            terms = x.to_numpy(object, na_value=None)[:, None] != y.to_numpy(object, na_value=None)
        total, count = total + np.where(is_shared, terms, 0), count + is_shared
    return np.where(count > 0, total / np.maximum(count, 1), ~np.outer(*is_empty))
