"""The file container: an uncompressed ZIP of one JSON document and the .npy arrays that it references."""

import json
import os
import tokenize
import zipfile
from typing import IO, Any, cast

import numpy as np

from gpuclust._backends.data import Array
from gpuclust._io.atomic import atomic_write
from gpuclust._utils.arrays import is_on_device, to_host
from gpuclust._version import __version__

FORMAT, VERSION = "gpuclust model", 3
DOCUMENT_NAME = "model.json"
# The exceptions that the ZIP, JSON and .npy readers and the field validation raise on a corrupt file.
CORRUPTION_ERRORS = (
    *(zipfile.BadZipFile, tokenize.TokenError, SyntaxError, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError),
)


class UnsupportedVersionError(Exception):
    """The file's format version is newer than this release supports."""


def write_archive(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}

    def encode_array(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        name = f"{len(arrays)}.npy"
        arrays[name] = to_host(cast(Array, value)) if is_on_device(value) else np.asarray(value)
        if arrays[name].dtype.kind not in "fiub":
            raise TypeError(f"A saved model cannot hold {value!r}.")
        return {"$array": name}

    header = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    document = json.dumps(header | content, default=encode_array, indent=1)
    with atomic_write(path) as temp_path, temp_path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            # ZipInfo has a fixed timestamp, so equal models give identical files.
            archive.writestr(zipfile.ZipInfo(DOCUMENT_NAME), document)
            for name, array in arrays.items():
                with archive.open(name, "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())


def read_archive(file: IO[bytes]) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        file_size = os.fstat(file.fileno()).st_size
        document = _open_entry(archive, DOCUMENT_NAME, file_size).read()
        _check_header(json.loads(document))
        if sum(entry.file_size for entry in archive.infolist()) > file_size:
            raise ValueError("its entries overlap")
        arrays = {
            name: _read_array(archive, name, file_size)
            for name in archive.namelist()
            if name != DOCUMENT_NAME
        }
    content = json.loads(
        document, object_hook=lambda item: arrays[item["$array"]] if "$array" in item else item
    )
    for version in range(content["version"], VERSION):
        content = _MIGRATIONS[version](content)
    return content


def _migrate_from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not record how the command read its file."""
    return content | {"read_options": None}


def _migrate_from_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had no input summary, and its own layouts for the two transformers that it supported.

    A parameter that version 3 adds to an estimator is absent, and so takes the constructor's default.
    """
    for step in content["steps"][:-1]:
        fitted = step["fitted"]
        if "feature_names_in_" in fitted:
            fitted["feature_names_in_"] = {"$objects": fitted["feature_names_in_"]}
        if step["kind"] == "radians":
            step["kind"] = "FunctionTransformer"
            step["parameters"] = {"func": {"$function": "radians"}, "validate": True}
        else:
            fitted["n_samples_seen_"] = fitted.pop("rows").squeeze()[()]
    return content | {"input_summary": None}


# By version, the conversion of a document to the next version.
_MIGRATIONS = {1: _migrate_from_version_1, 2: _migrate_from_version_2}


def _check_header(header: dict[str, Any]) -> None:
    if header["format"] != FORMAT or type(header["version"]) is not int or header["version"] < 1:
        raise ValueError("its format or version is not valid")
    if header["version"] > VERSION:
        raise UnsupportedVersionError(
            f"has format version {header['version']}, from gpuclust {header.get('written_by')!r}. This is "
            f"gpuclust {__version__}, which reads up to version {VERSION}. Upgrade gpuclust."
        )


def _open_entry(archive: zipfile.ZipFile, name: str, file_size: int) -> IO[bytes]:
    """Reject a compressed entry, so that a small file cannot expand to exhaust memory."""
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED or entry.file_size > file_size:
        raise ValueError(f"{name!r} is compressed")
    return archive.open(entry)


def _read_array(archive: zipfile.ZipFile, name: str, file_size: int) -> np.ndarray:
    with _open_entry(archive, name, file_size) as entry:
        array = np.lib.format.read_array(entry, allow_pickle=False)
        if entry.read(1) or array.dtype.kind not in "fiub":  # reading to the end verifies the CRC
            raise ValueError(f"{name!r} is not an array of numbers")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
