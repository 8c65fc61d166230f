"""A Dask array or DataFrame, with one partition per block.

Every task is a pure function of its block, so Dask can recompute the results of a failed worker.
"""

import functools
import os
import uuid
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any

import dask
import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof

from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.partition import Partition, PartitionedData, Task
from gpuclust._utils.arrays import as_float_array, is_dask, to_host
from gpuclust._utils.column_types import check_column_types

FAN_IN = 16  # results per reduction task, so that no worker or client receives one from every block


@sizeof.register(Partition)
def _estimate_partition_bytes(partition: Partition) -> int:
    """Include the partition's cache, so that a worker spills partitions before they fill its memory."""
    return partition.estimate.get_state_bytes(len(partition), size := int(sizeof(partition.X))) + size


def _has_client() -> bool:
    return hasattr(getattr(dask.base.get_scheduler(), "__self__", None), "scheduler_info")


def persist_tasks(tasks: list[Delayed], force: bool = False) -> list[Any]:
    """Persist `tasks` on the workers.

    Without a client the results would fill this process, so the tasks stay lazy unless `force` is set.
    """
    return list(dask.persist(*tasks, optimize_graph=False)) if force or _has_client() else tasks


def _split_into_blocks(X: Any) -> list[Delayed]:
    if not isinstance(X, dask.array.Array):
        return list(X.to_delayed())
    row_blocks = X.rechunk({1: -1}) if X.ndim == 2 and X.numblocks[1] > 1 else X
    return list(row_blocks.to_delayed().ravel())


def _join_results(join: Callable[[Any, Any], Any], *results: Any) -> Any:
    return functools.reduce(join, results)


def _run_bound_task(partition: Partition, bound_task: Callable[[Partition], Any]) -> Any:
    return partition.run_task(bound_task)


def _compute_output_block(
    partition: Partition, bound_task: Callable[[Partition], Any], meta: np.ndarray, block_index: int | None
) -> np.ndarray:
    """`block_index` is None if the global index of the partition's first row is known."""
    try:
        return (
            to_host(partition.run_task(bound_task)).astype(meta.dtype, copy=False) if len(partition) else meta
        )
    except ValueError as error:
        if not block_index:
            raise
        raise ValueError(f"{error} Rows are counted from the start of block {block_index}.") from None


def _bind_task(task: Task, args: tuple[Any, ...]) -> Callable[[Partition], Any]:
    """Close over `args`: Dask would rebuild tuples among plain arguments, and read their strings as keys."""
    return lambda partition: task(partition, *args)


def concatenate_blocks(blocks: list[Delayed], sizes: Any, meta: np.ndarray) -> Any:
    """Return one lazy array from `blocks` with `sizes` rows each, and the dtype and trailing shape of `meta`.

    `dask.array.concatenate` would drop empty blocks.
    """
    name, trailing_shape = f"gpuclust-{uuid.uuid4().hex}", meta.shape[1:]
    layer: dict[Any, Any] = {
        (name, index, *[0] * len(trailing_shape)): block.key for index, block in enumerate(blocks)
    }
    graph = HighLevelGraph.from_collections(name, layer, blocks)
    return dask.array.Array(graph, name, (tuple(sizes), *[(size,) for size in trailing_shape]), meta=meta)


class DaskData(PartitionedData):
    def __init__(
        self, X: Any, n_features: int, sample_weight: Any, backend: str | None, estimate: ResourceEstimate
    ) -> None:
        check_column_types(X._meta, "X")
        dtypes = [X.dtype] if isinstance(X, dask.array.Array) else X.dtypes
        self.dtype = np.dtype(
            np.float32 if all(dtype in (np.float16, np.float32) for dtype in dtypes) else np.float64
        )
        self._n_features, self._blocks, self._sample_weight = n_features, _split_into_blocks(X), sample_weight
        self._declared_sizes = (
            X.chunks[0] if isinstance(X, dask.array.Array) else (np.nan,) * len(self._blocks)
        )
        self.backend, self._estimate = backend or os.getenv("GPUCLUST_BACKEND") or None, estimate

    @cached_property
    def _persisted_blocks(self) -> list[Delayed]:
        return persist_tasks(self._blocks)

    @cached_property
    def sizes(self) -> np.ndarray:
        are_known = not np.isnan(self._declared_sizes).any()
        sizes = np.array(
            self._declared_sizes
            if are_known
            else dask.compute(*map(dask.delayed(len), self._persisted_blocks)),
            np.int64,
        )
        if not sizes.any():
            raise ValueError("X has no rows.")
        return sizes

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return int(self.sizes.sum()), self._n_features

    def _get_weight_blocks(self) -> list[Any]:
        weights = self._sample_weight
        if weights is None or isinstance(weights, Real):
            return [weights] * len(self._blocks)
        if not is_dask(weights):
            weights = dask.array.from_array(to_host(as_float_array(weights, "sample_weight", ndim=1)))
        elif not isinstance(weights, dask.array.Array):
            weights = weights.to_dask_array(lengths=True)
        elif np.isnan(weights.shape).any():
            weights = weights.copy().compute_chunk_sizes()
        if weights.shape != (len(self),):
            raise ValueError(f"sample_weight has shape {weights.shape} for {len(self)} rows.")
        return _split_into_blocks(weights.rechunk((tuple(self.sizes.tolist()),)))

    def _make_partitions(
        self, blocks: list[Delayed], weights: list[Any], first_rows: list[int], is_persistent: bool
    ) -> list[Delayed]:
        make_partition = functools.partial(
            Partition, backend_name=self.backend, estimate=self._estimate, is_persistent=is_persistent
        )
        return [
            dask.delayed(make_partition)(*arguments)
            for arguments in zip(blocks, weights, first_rows, strict=True)
        ]

    @cached_property
    def partitions(self) -> list[Delayed]:
        """The non-empty partitions."""
        first_rows = (self.sizes.cumsum() - self.sizes).tolist()
        partitions = self._make_partitions(
            self._persisted_blocks, self._get_weight_blocks(), first_rows, _has_client()
        )
        partitions = [partition for partition, size in zip(partitions, self.sizes, strict=True) if size]
        partitions, self._persisted_blocks = persist_tasks(partitions), []
        return partitions

    def map_delayed(self, task: Task, *args: Any) -> list[Any]:
        """Return the delayed results of `map`."""
        bound_task = dask.delayed(_bind_task(task, args))
        return [dask.delayed(_run_bound_task)(partition, bound_task) for partition in self.partitions]

    def map(self, task: Task, *args: Any) -> list[Any]:
        return list(dask.compute(*self.map_delayed(task, *args), optimize_graph=False))

    def reduce(self, join: Callable[[Any, Any], Any], task: Task, *args: Any) -> Any:
        results = self.map_delayed(task, *args)
        while len(results) > FAN_IN:
            groups = (results[start : start + FAN_IN] for start in range(0, len(results), FAN_IN))
            results = [dask.delayed(_join_results)(join, *group) for group in groups]
        return _join_results(join, *dask.compute(*results, optimize_graph=False))

    def get_known_sizes(self) -> Any:
        """Return each block's row count, or NaN where finding it would take a pass over the data."""
        return self.sizes.tolist() if "sizes" in self.__dict__ else self._declared_sizes

    def _get_known_first_rows(self) -> np.ndarray:
        return np.cumsum([0, *self.get_known_sizes()[:-1]])

    def make_unpersisted_partitions(self) -> list[Delayed]:
        """Return a partition per block of the original input, so that workers can release persisted ones."""
        first_rows = np.nan_to_num(self._get_known_first_rows()).astype(np.int64).tolist()
        return self._make_partitions(self._blocks, [None] * len(first_rows), first_rows, is_persistent=False)

    def map_to_array(self, task: Task, *args: Any, dtype: Any, columns: int | None = None) -> Any:
        """Return a lazy array with the row chunks of the input."""
        bound_task = dask.delayed(_bind_task(task, args))
        meta = np.empty((0,) if columns is None else (0, columns), dtype)
        blocks = [
            dask.delayed(_compute_output_block)(
                partition, bound_task, meta, index if np.isnan(first_row) else None
            )
            for index, (partition, first_row) in enumerate(
                zip(self.make_unpersisted_partitions(), self._get_known_first_rows(), strict=True)
            )
        ]
        return concatenate_blocks(blocks, self.get_known_sizes(), meta)
