"""Compare new rows with the fitted ones: values far outside their range, and unseen categories."""

__lazy_modules__ = ["gpuclust._serialization.preprocessing"]

import warnings

import numpy as np

from gpuclust._evaluation.description import format_row_count
from gpuclust._evaluation.features import Features
from gpuclust._io.summary import SummaryField, format_list
from gpuclust._serialization.preprocessing import INPUT_QUANTILES
from gpuclust._utils.sparse import is_sparse
from gpuclust.cli import _console
from gpuclust.cli._features import format_category

QUANTILE_SAMPLE_SIZE = 10_000
MIN_ROWS_FOR_SHIFT = 20  # fewer rows can lie in the fitted tails by chance
MAX_WARNINGS = 5


def compute_quantiles(features: Features) -> np.ndarray:
    """Return the `INPUT_QUANTILES` of each numeric column. The extremes are exact, and the rest sampled."""
    values = features.values
    if is_sparse(values):  # nearly all would be 0, so that every stored value looked far
        return np.full((len(INPUT_QUANTILES), values.shape[1]), np.nan)
    minimums, maximums = np.fmin.reduce(values), np.fmax.reduce(values)
    if len(values) > QUANTILE_SAMPLE_SIZE:
        values = values[np.random.default_rng(0).integers(len(values), size=QUANTILE_SAMPLE_SIZE)]
    # Rounding toward the median keeps one outlier from setting a percentile of a small table.
    with warnings.catch_warnings(action="ignore"):  # a column may be all NaN in the sample
        lows = np.nanquantile(values, INPUT_QUANTILES[1], axis=0, method="higher")
        highs = np.nanquantile(values, INPUT_QUANTILES[2], axis=0, method="lower")
    quantiles = np.array([minimums, np.minimum(lows, highs), np.maximum(lows, highs), maximums], np.float64)
    quantiles[:, list(features.categories)] = np.nan
    return quantiles


def report_far_values(features: Features, quantiles: np.ndarray | None) -> SummaryField:
    """Warn about each column whose values lie far outside the fitted `quantiles`.

    A value is far if it exceeds the fitted range by more than that range. One fitted outlier can widen the
    range enough to hide a change of unit, so a column also counts if most rows lie in one 1% tail.
    """
    counts, messages = {}, []
    if quantiles is not None and quantiles.shape[1] == len(features.names) and not is_sparse(features.values):
        values, (minimums, lows, highs, maximums) = features.values, quantiles
        spans = maximums - minimums
        far_counts = ((values < minimums - spans) | (values > maximums + spans)).sum(axis=0)
        tail_counts = np.maximum((values < lows).sum(axis=0), (values > highs).sum(axis=0))
        present_counts = (~np.isnan(values)).sum(axis=0)
        is_shifted = (present_counts >= MIN_ROWS_FOR_SHIFT) & (2 * tail_counts > present_counts)
        for index in np.flatnonzero(is_shifted | (far_counts > 0)):
            name = features.names[index]
            counts[name] = int(max(far_counts[index], tail_counts[index] * is_shifted[index]))
            messages.append(
                f"column {name!r} lies far outside the fitted values in {counts[name]:,} of {len(values):,} "
                f"rows. Its median is {np.nanmedian(values[:, index]):,.6g}, and the 1st to 99th fitted "
                f"percentiles are {lows[index]:,.6g} to {highs[index]:,.6g}. Check its unit."
            )
    _print_warnings(messages)
    text = format_list([f"{name} ({format_row_count(count)})" for name, count in counts.items()])
    return SummaryField("Out of range" * bool(counts), text, {"out_of_range": counts})


def report_unseen_categories(features: Features, fitted_categories: dict[int, list]) -> SummaryField:
    """The categories of `features` start with the fitted ones."""
    unseen, messages = {}, []
    for index, categories in features.categories.items():
        start, codes, name = len(fitted_categories[index]), features.values[:, index], features.names[index]
        counts = np.bincount(codes[codes >= start].astype(np.intp))
        if counts.any():
            unseen[name] = {
                format_category(categories[code]): int(counts[code]) for code in counts.nonzero()[0]
            }
            messages.append(
                f"column {name!r} has categories that the model has not seen, in {counts.sum():,} of "
                f"{len(codes):,} rows: {format_list(list(map(repr, unseen[name])))}. They match no fitted "
                "category."
            )
    _print_warnings(messages)
    text = format_list(
        [f"{name} ({format_row_count(sum(counts.values()))})" for name, counts in unseen.items()]
    )
    return SummaryField("New categories" * bool(unseen), text, {"unseen_categories": unseen})


def _print_warnings(messages: list[str]) -> None:
    for message in messages[:MAX_WARNINGS]:
        _console.print_notice(f"Warning: {message}")
    if len(messages) > MAX_WARNINGS:
        _console.print_notice(f"Warning: so do {len(messages) - MAX_WARNINGS:,} more columns.")
