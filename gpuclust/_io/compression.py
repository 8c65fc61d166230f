"""Open a file that may be compressed, with a limit on its decompressed size."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO

from gpuclust._io.paths import COMPRESSION_MODULES

# Tables of measurements compress by a factor of 2 to 20, and workbooks by 5 to 30.
MAX_COMPRESSION_RATIO = 100
MIN_SIZE_LIMIT = 1 << 28
_BUFFER_BYTES = 1 << 20


class SizeLimit:
    """Counts the bytes that are decompressed from `path`, and raises once they exceed its limit."""

    def __init__(self, path: Path, advice: str) -> None:
        self.max_bytes = max(MIN_SIZE_LIMIT, MAX_COMPRESSION_RATIO * path.stat().st_size)
        self._path, self._advice, self._byte_count = path, advice, 0

    def add_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > self.max_bytes:
            raise ValueError(
                f"{self._path} decompresses to more than {MIN_SIZE_LIMIT >> 20} MiB and more than "
                f"{MAX_COMPRESSION_RATIO} times its size, which is the limit. {self._advice}"
            )


class _LimitedReader(io.RawIOBase):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self._limit = SizeLimit(path, "If that is expected, decompress it first.")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "memoryview") -> int:  # type: ignore[override]
        with convert_archive_errors(self._path):
            data = self._file.read(len(buffer))
        self._limit.add_bytes(len(data))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def convert_archive_errors(path: Path) -> Iterator[None]:
    """The error types of the decompressors have no base class in common."""
    try:
        yield
    except (ValueError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a complete {path.suffix} file: {error}") from None


def get_uncompressed_name(path: Path) -> str:
    """Return a.csv for a.csv.gz, and for a ZIP archive the name of its only file."""
    if path.suffix.lower() == ".zip":
        with convert_archive_errors(path), zipfile.ZipFile(path) as archive:
            return _find_only_member(archive, path)
    return path.stem if path.suffix.lower() in COMPRESSION_MODULES else path.name


def _find_only_member(archive: zipfile.ZipFile, path: Path) -> str:
    # macOS adds a hidden file of metadata for each member.
    names = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]
    if len(names) != 1:
        raise ValueError(f"{path} contains {len(names)} files, not one. Extract the table first.")
    return names[0]


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        if (module_name := COMPRESSION_MODULES.get(path.suffix.lower())) is None:
            yield stack.enter_context(path.open("rb", _BUFFER_BYTES))
            return
        with convert_archive_errors(path):
            if module_name == "zipfile":
                archive = stack.enter_context(zipfile.ZipFile(path))
                file = stack.enter_context(archive.open(_find_only_member(archive, path)))
            else:
                file = stack.enter_context(import_module(module_name).open(path))
        yield io.BufferedReader(_LimitedReader(file, path), _BUFFER_BYTES)
