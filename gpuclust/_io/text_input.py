"""The cells of a text file, in an Arrow table. Building one takes half the time of a DuckDB table."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuclust._io.notation import Notation
from gpuclust._io.sql import Connection
from gpuclust._io.sql_input import SqlInput, TextHints
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count

_BLOCK_ROW_COUNT = 8192  # the rows being filled stay in cache


class TextInput(SqlInput):
    def __init__(
        self, db: Connection, rows: pa.Table, header: list[str] | None, notation: Notation, hints: TextHints
    ) -> None:
        db.register("input", rows)
        super().__init__(db, header, notation, hints)
        self._rows = rows

    def count_rows(self) -> int:
        return len(self._rows)

    def fill_plain_numbers(self, names: list[str], out: np.ndarray) -> set[int]:
        """Arrow's cast is stricter than DuckDB's, and twice as fast since it needs no copy of the result."""
        if self.notation.thousands or self.notation.strip or not names:
            return set()
        filled_indices = set(range(len(names)))
        rows = self._rows.select([self.sql_names[name] for name in names])

        def fill_block(start: int) -> None:
            block = slice(start, start + _BLOCK_ROW_COUNT)
            for index, column in enumerate(rows[block].columns):
                if index in filled_indices:
                    try:
                        out[block, index] = self._cast_to_float(column)
                    except ValueError:
                        filled_indices.discard(index)

        with ThreadPoolExecutor(get_thread_count()) as pool:
            list(pool.map(fill_block, range(0, len(out), _BLOCK_ROW_COUNT)))
        return filled_indices

    def _cast_to_float(self, column: pa.ChunkedArray) -> np.ndarray:
        if self.notation.decimal_comma:
            if self.hints.may_have_point and pc.any(pc.match_substring(column, ".")).as_py():
                raise ValueError("a cell has a point")
            column = pc.replace_substring(column, ",", ".")
        # Unlike `to_numpy`, this does not import pandas, which takes longer than reading a small file.
        batch = pa.RecordBatch.from_arrays([column.cast(pa.float64()).combine_chunks()], ["number"])
        return np.asarray(batch.to_tensor(null_to_nan=True))[:, 0]
