"""--scheduler: Dask workers read and write the Parquet files, with one task per file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._io import parquet_reader
from gpuclust._io.columns import Selector
from gpuclust._io.options import InputOptions, find_common_directory
from gpuclust._io.parquet_dataset import ParquetFile, open_dataset
from gpuclust._io.paths import PARQUET_SUFFIXES, list_input_files
from gpuclust._io.table import Table, WorkerFiles
from gpuclust._io.write import write_labels

try:
    import dask
    from dask.array import Array as DaskArray
    from distributed import Client, get_client

    from gpuclust._execution.dask_data import concatenate_blocks
except ImportError as error:
    raise ValueError(
        f'--scheduler needs Dask ({error}). Run pip install "dask[array,dataframe,distributed]".'
    ) from None

CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[None]:
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            raise ValueError(f"the scheduler at {address} has no workers. Start some with dask worker.")
        yield


def _map_on_workers(function: Callable, *arguments: list) -> list:
    return get_client().gather(get_client().map(function, *arguments, pure=False))


def read_table(options: InputOptions, selector: Selector) -> Table:
    """Return a table whose X is a Dask array held by the workers."""
    partitions = {
        Path(os.path.abspath(path)): partition for path, partition in list_input_files(options).items()
    }
    if next(iter(partitions)).suffix.lower() not in PARQUET_SUFFIXES:
        raise ValueError(f"--scheduler requires Parquet files, and {options.path} is not one.")
    dataset = open_dataset(partitions, _map_on_workers)
    read = partial(
        parquet_reader.read_file,
        options,
        parquet_reader.select_dataset_columns(options, dataset, selector, _map_on_workers),
    )
    tables = get_client().map(read, dataset.files, pure=False)
    sizes, empty_tables = zip(
        *_map_on_workers(lambda table: (len(table.X), _drop_rows(table)), tables), strict=True
    )
    meta = np.concatenate([head.X for head in empty_tables])
    blocks = [dask.delayed(lambda table: table.X.astype(meta.dtype, copy=False))(table) for table in tables]
    merged = parquet_reader.merge_tables(list(empty_tables), list(sizes), dataset)
    return merged._replace(X=concatenate_blocks(blocks, sizes, meta), cells=WorkerFiles(dataset.files, read))


def _drop_rows(table: Table) -> Table:
    return table._replace(X=table.X[:0].copy())


def _split_labels(labels: Array, X: Array) -> np.ndarray:
    """Return one delayed block of the Dask array `labels` for each row block of `X`."""
    return cast(DaskArray, labels).rechunk(cast(DaskArray, X).chunks[:1]).to_delayed(optimize_graph=False)


def write_directory(output_directory: Path, table: Table, labels: Array) -> str:
    """Write a labeled copy of each input file, with that file's schema. Return the labels' column."""
    assert isinstance(table.cells, WorkerFiles)
    files, read = table.cells
    root, tasks = find_common_directory([file.path for file in files]), []
    for file, block in zip(files, _split_labels(labels, table.X), strict=True):
        output_path = output_directory / file.path.relative_to(root)
        # A worker must not make directories: after an interrupt, it would recreate those that were removed.
        output_path.parent.mkdir(parents=True, exist_ok=True)
        tasks.append(dask.delayed(partial(_write_file, read, file, output_path))(block))
    return dask.compute(*tasks)[0]


def _write_file(
    read: Callable[[ParquetFile], Table], file: ParquetFile, path: Path, labels: np.ndarray
) -> str:
    table = parquet_reader.merge_tables([read(file)], [len(labels)], open_dataset({file.path: {}}))
    return write_labels(path, table, labels)


def compute_calinski_harabasz(X: Array, labels: Array) -> float:
    """Compute the index of all rows of `X` except noise, from the moments of each block."""
    row_blocks = cast(DaskArray, X).to_delayed(optimize_graph=False).ravel()
    tasks = map(dask.delayed(_compute_moments), row_blocks, _split_labels(labels, X))
    clusters, sizes, means, within = (
        np.concatenate(part) for part in zip(*dask.compute(*tasks), strict=True)
    )
    _, sizes, means, between_blocks = _compute_moments(means, clusters, sizes)
    *_, between = _compute_moments(means, np.zeros(len(means), np.int64), sizes)
    within_sum = within.sum() + between_blocks.sum()
    degrees_ratio = (sizes.sum() - len(sizes)) / (len(sizes) - 1)
    return float(between.sum() / within_sum * degrees_ratio) if within_sum else 1.0


def _compute_moments(
    X: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """The labels from 0 that occur, and for each its total weight, mean and sum of squared deviations."""
    clustered_mask = labels >= 0
    clusters, indices = np.unique(labels[clustered_mask], return_inverse=True)
    weights = np.ones(len(indices)) if weights is None else weights[clustered_mask]
    sizes = np.bincount(indices, weights)
    means, squares = np.empty((len(clusters), X.shape[1])), np.zeros(len(clusters))
    for index, column in enumerate(X.T):
        values = column[clustered_mask]
        means[:, index] = np.bincount(indices, weights * values) / sizes
        squares += np.bincount(indices, weights * (values - means[indices, index]) ** 2)
    return clusters, sizes, means, squares
