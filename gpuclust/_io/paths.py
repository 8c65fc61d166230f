"""Expand the command's FILE arguments, which may be directories or patterns."""

import glob
import os
import re
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from gpuclust._io.options import NOTATION_OPTIONS, InputOptions, find_common_directory

PARQUET_SUFFIXES = ".parquet", ".pq"
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"
OUTPUT_SUFFIXES = ".csv", ".tsv", ".xlsx", ".parquet", ".npy"
COMPRESSION_MODULES = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd",
    ".zip": "zipfile",
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

PartitionValues = dict[str, str | None]  # {"year": "2020"} for a file in the directory year=2020


def list_input_files(options: InputOptions) -> dict[Path, PartitionValues]:
    """Each file once, in order, with the partition that the directories below its argument name."""
    named_files = [path for path in options.files if path.is_file()]
    named_root = find_common_directory(named_files) if named_files else Path()
    files: dict[Path, tuple[Path, PartitionValues]] = {}
    for path in options.files:
        root, paths = (named_root, [path]) if path.is_file() else _expand_argument(path)
        for file in paths:
            files.setdefault(file.resolve(), (file, _parse_partition(file, root)))
    non_parquet_files = [file for file, _ in files.values() if file.suffix.lower() not in PARQUET_SUFFIXES]
    if len(files) > 1 and non_parquet_files:
        raise ValueError(f"only Parquet files can be read together, and {non_parquet_files[0]} is not one.")
    return dict(files.values())


def get_applicable_options(path: Path) -> tuple[str, ...]:
    """The parsing options that affect how `path` is read."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if path.suffix.lower() in (".npy", ".npz"):
        return ()
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return NOTATION_OPTIONS
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return "sheet", "header", "skip_lines", *NOTATION_OPTIONS
    if ".arff" in suffixes[-2:]:
        return ("encoding",)
    return "header", "skip_lines", "separator", "encoding", *NOTATION_OPTIONS


def _expand_argument(path: Path) -> tuple[Path, list[Path]]:
    """Return the root directory of a directory or pattern, and its files in natural sort order."""
    if path.is_dir():
        # Unlike Path.rglob, this follows symbolic links. Spark and Dask keep metadata and unfinished files
        # under names that start with "_", or with ".", which glob omits.
        relative_paths = map(Path, glob.glob("**/*", root_dir=path, recursive=True))
        root, problem = path, "contains no Parquet files"
        matches = [
            path / file
            for file in relative_paths
            if file.suffix.lower() in PARQUET_SUFFIXES
            and not any(part.startswith("_") for part in file.parts)
        ]
    else:
        root = Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
        problem = "is not a file" if path.exists() else "does not exist"
        matches = list(map(Path, glob.glob(str(path), recursive=True)))
    if not (files := sorted(filter(Path.is_file, matches), key=_make_natural_key)):
        raise ValueError(f"{path} {problem}.")
    return root, files


def _make_natural_key(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def _parse_partition(file: Path, root: Path) -> PartitionValues:
    pairs = (part.split("=", 1) for part in Path(os.path.relpath(file, root)).parent.parts if "=" in part[1:])
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs}
