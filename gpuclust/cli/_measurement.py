"""Measure a fit's time and peak memory, after pilot runs that estimate whether it is too slow."""

import time
import tracemalloc
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone

from gpuclust._backends.dispatch import require_kernels
from gpuclust_kernels.runtime.compile_time import compile_timer

SAMPLE_GROWTH_FACTOR = 4  # of the row count, from one pilot run to the next
MIN_SAMPLE_SIZE = 1000
# A shorter time is mostly overhead: it cannot be extrapolated, and memory tracing distorts it.
MIN_RELIABLE_SECONDS = 0.5


class TimeLimitError(Exception):
    """The estimated time of a fit exceeds the limit. The message gives the estimate."""


class Measurement(NamedTuple):
    model: BaseEstimator
    seconds: float
    peak_bytes: int  # host memory, excluding the input


def measure_fit(
    model: BaseEstimator, X: np.ndarray, time_limit: float, weights: np.ndarray | None = None
) -> Measurement:
    """Kernels allocate all scratch memory through NumPy, so tracemalloc finds the peak."""
    # A time on the reference cannot be extrapolated to a larger sample, which would run kernels.
    with require_kernels() if len(X) > MIN_SAMPLE_SIZE else nullcontext():
        _run_pilot_fits(model, X, weights, time_limit)
        fitted, seconds, peak_bytes = _time_fit(model, X, weights, trace_memory=True)
        return Measurement(
            fitted,
            seconds if seconds > MIN_RELIABLE_SECONDS else _time_fit(model, X, weights).seconds,
            peak_bytes,
        )


def _run_pilot_fits(
    model: BaseEstimator, X: np.ndarray, weights: np.ndarray | None, time_limit: float
) -> None:
    """Fit samples of increasing size, and raise if the extrapolated time exceeds `time_limit` seconds."""
    min_sample_size, strides = max(MIN_SAMPLE_SIZE, 2 * (getattr(model, "n_clusters", 0) or 0)), [1]
    while len(X) // (strides[0] * SAMPLE_GROWTH_FACTOR) >= min_sample_size:
        strides.insert(0, strides[0] * SAMPLE_GROWTH_FACTOR)
    previous_seconds = np.inf
    for completed_count, stride in enumerate(strides[:-1] or strides, 1):
        indices = np.sort(np.random.default_rng(0).choice(len(X), len(X) // stride, replace=False))
        sample = _select_rows(model, X, indices)
        with warnings.catch_warnings(action="ignore"):
            seconds = _time_fit(model, sample, None if weights is None else weights[indices]).seconds
        estimated_seconds = seconds * np.clip(
            seconds / previous_seconds, SAMPLE_GROWTH_FACTOR, SAMPLE_GROWTH_FACTOR**2
        ) ** (len(strides) - completed_count)
        if estimated_seconds > time_limit and seconds > min(MIN_RELIABLE_SECONDS, time_limit):
            raise TimeLimitError(f"would take about {_format_duration(estimated_seconds)}; see --time-limit")
        previous_seconds = seconds


def _select_rows(model: BaseEstimator, X: Any, indices: np.ndarray) -> Any:
    if (metric := getattr(model, "metric", None)) == "precomputed":
        return X[np.ix_(indices, indices)]
    return X.take(indices) if metric == "gower" else X[indices]


def _time_fit(
    model: BaseEstimator, X: np.ndarray, weights: np.ndarray | None, trace_memory: bool = False
) -> Measurement:
    """Fit a clone of `model`. A fit that compiled kernels is repeated, to exclude the compiler's cost."""
    compile_seconds = compile_timer.seconds
    cloned_model = clone(model)
    if trace_memory:
        tracemalloc.start()
    try:
        start_time = time.perf_counter()
        cloned_model.fit(X, **({} if weights is None else {"sample_weight": weights}))
        measurement = Measurement(
            cloned_model, time.perf_counter() - start_time, tracemalloc.get_traced_memory()[1]
        )
    finally:
        if trace_memory:
            tracemalloc.stop()
    return (
        _time_fit(model, X, weights, trace_memory) if compile_timer.seconds > compile_seconds else measurement
    )


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
