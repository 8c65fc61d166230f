"""Chooses between in-memory, out-of-core and Dask execution."""

import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array, Metric
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.sparse import CsrMatrix
from gpuclust._execution.backend_selection import ResourceEstimate, select_backend_checked
from gpuclust._execution.out_of_core import OutOfCoreData
from gpuclust._execution.partition import Partition, PartitionedData
from gpuclust._utils.arrays import (
    as_numeric_or_dask,
    get_float_dtype,
    is_contiguous_float,
    is_dask,
    is_on_device,
    to_output_array,
)
from gpuclust._utils.limbs import POTENTIAL_CHUNK_SIZE
from gpuclust._utils.sparse import convert_sparse
from gpuclust._utils.table_columns import read_columns
from gpuclust._utils.validation import check_columns, check_memory, check_weights, get_n_features

MAX_HOST_STATE_FRACTION = 1 / 2  # of host memory, for an in-memory job's state; the rest is for its input
PARTITIONS_PER_MEMORY = 4  # a partition and its state take at most the free memory divided by this
MAX_PARTITION_BYTES = 2**26  # of input rows; larger partitions are no faster

RowFunction = Callable[
    [Array, str], Array
]  # (rows from `as_numeric_array`, backend name) -> one result per row


def plan_execution(
    source: Any, backend_name: str | None, estimate: ResourceEstimate, sample_weight: Any = None
) -> Backend | PartitionedData:
    """Return the backend that runs the job on all of `source` in memory, or else `source` in partitions."""
    if is_dask(source):
        from gpuclust._execution.dask_data import DaskData

        estimate = estimate._replace(reference=None)  # it is the cost of one process
        return DaskData(source, get_n_features(source), sample_weight, backend_name, estimate)
    if isinstance(source, CsrMatrix):
        return select_backend_checked(cast(Array, source), backend_name, estimate)
    if is_on_device(source):
        hint = "Pass it as a host array, which can be streamed."
        return select_backend_checked(source, backend_name, estimate, hint)

    n_rows, input_bytes = len(source), source.size * get_float_dtype(source).itemsize
    state_bytes = estimate.get_state_bytes(n_rows, input_bytes)
    # A partition is a whole number of chunks, so that sums over chunks do not depend on the partitioning.
    chunk_bytes = POTENTIAL_CHUNK_SIZE * input_bytes // n_rows
    min_partition_bytes = estimate.get_state_bytes(POTENTIAL_CHUNK_SIZE, chunk_bytes) + chunk_bytes
    min_streaming_bytes = PARTITIONS_PER_MEMORY * min_partition_bytes
    cost = DispatchCost(
        False,
        source.size * estimate.products,
        input_bytes + n_rows * estimate.row_bytes,
        min(min_streaming_bytes, state_bytes + input_bytes),
        cpu_seconds=n_rows * estimate.row_seconds,
        reference=estimate.reference,
    )
    backend = choose_backend(backend_name, cost)

    is_host, free_bytes = backend.xp is np, backend.get_free_bytes()
    in_memory_bytes = state_bytes + (0 if is_host and is_contiguous_float(source) else input_bytes)
    budget_bytes = free_bytes * MAX_HOST_STATE_FRACTION if is_host else free_bytes
    if in_memory_bytes <= max(budget_bytes, min(min_streaming_bytes, free_bytes)):
        return backend

    job_name = f"{estimate.name} on the {backend.name} backend"
    hint = "Raise GPUCLUST_MEMORY if it is set, or use a backend with more memory."
    check_memory(min(min_streaming_bytes, in_memory_bytes), free_bytes, job_name, hint)
    bytes_for_chunks = free_bytes // PARTITIONS_PER_MEMORY - estimate.shared_bytes
    n_chunks = bytes_for_chunks // (min_partition_bytes - estimate.shared_bytes)
    n_chunks = max(1, min(n_chunks, MAX_PARTITION_BYTES // chunk_bytes))
    return OutOfCoreData(source, sample_weight, backend, estimate, POTENTIAL_CHUNK_SIZE * n_chunks)


def _convert_query_rows(model: Any, X: Any) -> Any:
    """Sparse rows stay sparse if `model` has a suitable metric, which it holds as a name or as a tuple."""
    if (metric := getattr(model, "_metric", None)) is not None:
        X = convert_sparse(X, "X", Metric(metric) if isinstance(metric, str) else Metric(*metric))
    return as_numeric_or_dask(X)


def _plan_inference(
    model: Any, X: Any, estimate: ResourceEstimate, sample_weight: Any = None
) -> tuple[Any, Backend | PartitionedData]:
    """`estimate.reference` is the cost of one row."""
    if (encoder := getattr(model, "_encoder", None)) is None:
        source = _convert_query_rows(model, X)
        check_columns(model, X, reset=False)
    else:
        columns = read_columns(X, "X")
        check_columns(model, X, reset=False)
        source = to_output_array(encoder.scale_codes(encoder.compute_codes(columns, "X")), is_on_device(X))
    if estimate.reference:
        estimate = estimate._replace(reference=estimate.reference.scale_by(source.shape[0]))
    return source, plan_execution(source, model.backend, estimate, sample_weight)


def apply_to_partition(partition: Partition, function: RowFunction) -> Array:
    return function(partition.values, partition.backend.name)


def map_rows(
    model: Any,
    X: Any,
    estimate: ResourceEstimate,
    function: RowFunction,
    dtype: Any,
    columns: int | None = None,
) -> Array:
    """Validate `X` against a fitted `model`, and apply `function` to its rows.

    A floating-point `dtype` is promoted with that of `X`. `estimate.reference` is the cost of one row.
    """
    source, plan = _plan_inference(model, X, estimate)
    if not isinstance(plan, PartitionedData):
        return function(source, plan.name)
    dtype = np.result_type(dtype, plan.dtype) if np.dtype(dtype).kind == "f" else dtype
    return plan.map_to_array(apply_to_partition, function, dtype=dtype, columns=columns)


def compute_weighted_sum(costs: Array, weights: np.ndarray) -> float:
    return float((costs * to_output_array(weights, is_on_device(costs))).sum())


def _sum_partition(partition: Partition, function: RowFunction) -> float:
    return compute_weighted_sum(apply_to_partition(partition, function), partition.get_weights())


def sum_over_rows(
    model: Any, X: Any, sample_weight: Any, estimate: ResourceEstimate, function: RowFunction
) -> float:
    """Return the sum of the results of `map_rows`, weighted by `sample_weight`."""
    source, plan = _plan_inference(model, X, estimate, sample_weight)
    if isinstance(plan, PartitionedData):
        return float(plan.reduce(operator.add, _sum_partition, function))
    weights = check_weights(sample_weight, len(source))
    return compute_weighted_sum(function(source, plan.name), weights)
