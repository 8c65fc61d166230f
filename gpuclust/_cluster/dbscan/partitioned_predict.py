"""`DBSCAN.predict` for core rows on a Dask cluster: one task for each pair of query block and core block."""

from collections.abc import Callable
from typing import Any

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from gpuclust._execution.backend_selection import ResourceEstimate
from gpuclust._execution.dask_data import DaskData, concatenate_blocks
from gpuclust._execution.partition import Partition
from gpuclust._utils.arrays import as_float_array, is_dask, is_on_device, to_host, to_output_array

LabelFunction = Callable[
    [np.ndarray, np.ndarray, Any, str], Any
]  # (core rows, their labels, queries, backend name)


def _label_partition(
    partition: Partition, label_rows: LabelFunction, core_values: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    if not len(partition):
        return np.empty(0, np.int64)
    return to_host(
        partition.run_task(
            lambda partition: label_rows(core_values, labels, partition.values, partition.backend.name)
        )
    )


def _merge_labels(*block_labels: np.ndarray) -> np.ndarray:
    """Return the elementwise minimum. As unsigned integers, -1 exceeds every label."""
    return np.min([labels.view(np.uint64) for labels in block_labels], axis=0).view(np.int64)


def _get_core_blocks(model: Any) -> list[tuple[Delayed, Delayed]]:
    arrays = model.components_, model.labels_, model.core_sample_indices_
    blocks = zip(*(array.to_delayed(optimize_graph=False).ravel() for array in arrays), strict=True)
    first_rows = np.cumsum([0, *model.labels_.chunks[0][:-1]]).tolist()
    return [
        (core_values, labels[rows - first_row])
        for (core_values, labels, rows), first_row in zip(blocks, first_rows, strict=True)
    ]


def predict_by_block(model: Any, X: Any, label_rows: LabelFunction, resources: ResourceEstimate) -> Any:
    blocks, label_task = _get_core_blocks(model), delayed(label_rows)

    def predict_partition(partition: Delayed) -> Delayed:
        return delayed(_merge_labels)(
            *(delayed(_label_partition)(partition, label_task, *block) for block in blocks)
        )

    if is_dask(X):
        queries = DaskData(X, X.shape[1], None, model.backend, resources)
        return concatenate_blocks(
            list(map(predict_partition, queries.make_unpersisted_partitions())),
            queries.get_known_sizes(),
            np.empty(0, np.int64),
        )
    partition = Partition(
        to_host(as_float_array(X, "X")), None, 0, model.backend, resources, is_persistent=False
    )
    return to_output_array(predict_partition(delayed(partition, traverse=False)).compute(), is_on_device(X))
