"""Decode a text file, and rewrite it in the form that DuckDB parses."""

import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from gpuclust._io.compression import open_decompressed
from gpuclust._io.options import InputOptions
from gpuclust_kernels.runtime.cpu.thread_count import get_thread_count

_BLOCK_CHARACTERS = 1 << 17  # fits in the L2 cache with its masks
_BLOCKS_PER_THREAD = 16  # in memory at once
_SIGNATURE_BYTES = 4096
# By the first bytes of a file that is not text, the suffix under which it can be read.
_SUFFIX_BY_SIGNATURE = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|docProps/)": ".xlsx",
    rb"PK\x03\x04.{26}[^\0]*\.npy": ".npz",
    rb"PK\x03\x04": ".zip",
    rb"\xd0\xcf\x11\xe0": ".xls",
    rb"PAR1": ".parquet",
    rb"\x93NUMPY": ".npy",
    rb"\x1f\x8b": ".gz",
    rb"BZh[1-9]1AY": ".bz2",
    rb"\xfd7zXZ": ".xz",
    rb"\x28\xb5\x2f\xfd": ".zst",
}


@contextmanager
def open_text(options: InputOptions, newline: str | None = None) -> Iterator[TextIO]:
    """Open the input. A `UnicodeError` in the block becomes a `ValueError` with advice."""
    with open_decompressed(options.path) as binary_file:
        encoding = "utf-8-sig" if options.encoding in (None, "utf-8") else options.encoding
        try:
            file = io.TextIOWrapper(binary_file, encoding, newline=newline)
        except LookupError:
            raise ValueError(
                f"--encoding {options.encoding} is unknown. Try cp1252, latin-1 or utf-16."
            ) from None
        try:
            yield file
        except UnicodeError:
            raise make_decoding_error(options) from None


def make_decoding_error(options: InputOptions) -> ValueError:
    path = options.path
    with open_decompressed(path) as file:
        head = file.read(_SIGNATURE_BYTES)
    for signature, suffix in _SUFFIX_BY_SIGNATURE.items():
        if re.match(signature, head, re.DOTALL):
            with path.open("rb") as file:
                action = "Rename it" if file.read(len(head)) == head else "Decompress it, and rename it"
            return ValueError(f"{path} holds a {suffix} file, not text. {action} to end in {suffix}.")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        encoding = "utf-16"
    elif not has_binary_data(head.decode("latin-1")):
        encoding = "cp1252"
    elif b"\0\0" not in head and b"\n\0" in head:
        encoding = "utf-16-be" if head.startswith(b"\0") else "utf-16-le"
    else:
        return ValueError(f"{path} is not text. Save the table as CSV, .xlsx, Parquet or .npy.")
    return ValueError(
        f"{path} is not {options.encoding or 'utf-8'} text. Specify its encoding, as in --encoding "
        f'{"utf-8" if encoding == options.encoding else encoding}, or save it as "CSV UTF-8".'
    )


def has_binary_data(text: str) -> bool:
    """Whether the start of `text` has more control characters than a table's cells plausibly do."""
    text = text[:_SIGNATURE_BYTES]
    return 32 * len(re.findall(r"[\0-\x08]", text)) > len(text)


def copy_text(
    options: InputOptions, output_path: Path, skipped_line_count: int, min_gap: int, newline: str | None
) -> None:
    """Copy the input to `output_path` in UTF-8. Skipped lines become blank, which preserves line numbers.

    `newline` is None to convert line endings to LF, or "" to keep them. A positive `min_gap` is passed to
    `collapse_gaps`.
    """
    with open_text(options, newline) as input_file, output_path.open("wb") as output_file:
        output_file.writelines(
            line[len(line.rstrip("\r\n")) :].encode() for line in islice(input_file, skipped_line_count)
        )
        blocks = iter(lambda: input_file.read(_BLOCK_CHARACTERS) + input_file.readline(), "")
        if not min_gap:
            output_file.writelines(map(str.encode, blocks))
            return
        with ThreadPoolExecutor(thread_count := get_thread_count()) as pool:
            for batch in batched(blocks, _BLOCKS_PER_THREAD * thread_count):
                output_file.writelines(pool.map(partial(collapse_gaps, min_gap=min_gap), batch))


def collapse_gaps(lines: str, min_gap: int) -> bytes:
    """Replace each gap between two fields by one tab, and remove those at the ends of a line.

    A gap is a run of spaces and tabs outside double quotes that has a tab, or at least `min_gap` (1 or 2)
    characters.
    """
    text = np.frombuffer(f"\n{lines}\n".encode(), np.uint8).copy()
    is_tab = text == ord("\t")
    is_gap = is_tab | (text == ord(" "))
    if min_gap > 1:
        is_gap[1:-1] &= is_tab[1:-1] | is_gap[:-2] | is_gap[2:]
    if '"' in lines:
        is_gap &= ~np.logical_xor.accumulate(text == ord('"'))
    # Only a gap's last character is kept, and only if a field follows it.
    is_kept = ~(is_gap[:-1] & (is_gap[1:] | (text[1:] == ord("\n"))))
    text -= is_gap * (text - np.uint8(ord("\t")))
    collapsed_lines = _filter_bytes(text[:-1], is_kept).split(b"\n")[1:]
    return b"\n".join([line.removeprefix(b"\t") for line in collapsed_lines])


def _filter_bytes(values: np.ndarray, mask: np.ndarray) -> bytes:
    """Faster than `values[mask]`, and than `compress`, which builds an array of indices."""
    import pyarrow as pa

    array, bits = (
        pa.Array.from_buffers(arrow_type, len(values), [None, pa.py_buffer(data)])
        for arrow_type, data in ((pa.uint8(), values), (pa.bool_(), np.packbits(mask, bitorder="little")))
    )
    kept = array.filter(bits)
    return kept.buffers()[1][: len(kept)].to_pybytes()
