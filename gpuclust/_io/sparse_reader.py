"""Read a sparse matrix that `scipy.sparse.save_npz` wrote."""

import shlex
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
import scipy.sparse

from gpuclust._io.columns import Columns, Selector
from gpuclust._io.compression import SizeLimit, convert_archive_errors
from gpuclust._io.table import Table, make_unique_names
from gpuclust._utils.sparse import as_csr_matrix


class SparseColumns(scipy.sparse.csr_array):
    """A sparse `Table.X`. Like the other kinds it has a length, which SciPy leaves undefined."""

    def __len__(self) -> int:
        return int(self.shape[0])


def _load_matrix(path: Path) -> SparseColumns:
    with convert_archive_errors(path), ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
    SizeLimit(path, "If that is expected, save it with compressed=False.").add_bytes(sum(sizes.values()))
    try:
        matrix = scipy.sparse.load_npz(path) if "format.npy" in sizes else None
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # type: ignore[union-attr]
    except (BadZipFile, EOFError, KeyError, NotImplementedError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is not a complete .npz file of a sparse matrix: {error}") from None
    if matrix is None:
        raise ValueError(
            f"{path} is an archive of arrays, not a SciPy sparse matrix. Extract the .npy file to cluster, "
            f"as with {shlex.join(['python', '-m', 'zipfile', '-e', str(path), 'arrays'])}"
        )
    return SparseColumns(as_csr_matrix(matrix, str(path)).to_library_matrix())


def read_sparse_table(path: Path, selector: Selector, skip_bad_rows: bool) -> Table:
    matrix = _load_matrix(path)
    names = make_unique_names([""] * matrix.shape[1])
    feature_names, exclusions, _ = selector(Columns(names, False, dict))
    if feature_names != names:
        indices = {name: index for index, name in enumerate(names)}
        matrix = SparseColumns(matrix[:, [indices[name] for name in feature_names]])
    table = Table(matrix, feature_names, exclusions, names, None, None, notes=("sparse",))
    invalid_entries = np.flatnonzero(~np.isfinite(matrix.data))
    invalid_rows = matrix.indptr.searchsorted(invalid_entries, side="right") - 1
    if len(invalid_rows) and not skip_bad_rows:
        entry = invalid_entries[0]
        raise ValueError(
            f"column {feature_names[matrix.indices[entry]]!r}, row {invalid_rows[0]} (counting from 0): "
            f"{matrix.data[entry]} is not a finite number. Correct it, or pass --skip-bad-rows."
        )
    return table.skip_rows(np.isin(np.arange(len(matrix)), invalid_rows))
