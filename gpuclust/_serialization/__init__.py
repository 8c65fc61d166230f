"""Save and load fitted models, in files that contain only numbers and text."""

import os
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from gpuclust._registry import ALGORITHMS_BY_CLASS_NAME, import_public_class
from gpuclust._serialization import archive
from gpuclust._serialization.preprocessing import check_input_summary, check_read_options
from gpuclust._serialization.random_state import decode_random_state, encode_random_state
from gpuclust._serialization.schema import FieldValues, Schema, check_field
from gpuclust._serialization.transformers import decode_transformer, encode_transformer

_PASSTHROUGH = "passthrough"  # a disabled step of a pipeline


def save(model: BaseEstimator, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to a file that every later release can `load`, with or without a GPU.

    An existing file is replaced atomically, once the new one is complete.

    Parameters
    ----------
    model : estimator or Pipeline
        A gpuclust estimator, alone or after scikit-learn's scalers, imputers, encoders, `Normalizer`, `PCA`
        and `ColumnTransformer`. Every parameter is saved except `backend`, `memory` and `n_jobs`, which are
        machine-specific. A callable parameter raises TypeError.
    path : str or Path

    Examples
    --------
    >>> import gpuclust, tempfile
    >>> model = gpuclust.KMeans(2, random_state=0).fit([[0], [1], [10], [11]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save(model, f"{directory}/model.gpuclust")
    ...     gpuclust.load(f"{directory}/model.gpuclust").predict([[2], [9]])
    array([1, 0], dtype=int32)
    """
    is_pipeline = type(model) is Pipeline
    named_steps = model.steps if is_pipeline else [("", model)]
    steps = [{"name": name} | _encode_step(step) for name, step in named_steps]
    if not _has_valid_step_order(steps):
        raise TypeError("save takes one gpuclust estimator, alone or at the end of a Pipeline.")
    estimator = named_steps[-1][1]
    content = {
        "pipeline": is_pipeline,
        "read_options": getattr(estimator, "read_options_", None),
        "input_summary": getattr(estimator, "input_summary_", None),
        "steps": steps,
    }
    archive.write_archive(path, content)


def load(path: str | os.PathLike[str], *, backend: str | None = None) -> BaseEstimator:
    """Read a model that `save` or the command's ``--save-model`` wrote. No code in a file is ever run.

    A damaged file, or one in a newer format version, raises a ValueError.

    Parameters
    ----------
    path : str or Path
    backend : {"auto", "cuda", "cpu", "reference"}, optional
        The backend of the loaded model. Its arrays are NumPy arrays, whichever backend fitted it.

    Returns
    -------
    estimator or Pipeline
        The command saves a pipeline if it imputed, encoded, standardized or converted columns. Its
        estimator has `read_options_`, a dict that says how the command read the file.

    Examples
    --------
    >>> import gpuclust, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     gpuclust.save(gpuclust.AGNES().fit([[0], [1], [5], [20]]), f"{directory}/tree.gpuclust")
    ...     load(f"{directory}/tree.gpuclust").cut(3)
    array([0, 0, 1, 2])
    """
    with open(os.fspath(path), "rb") as file:
        try:
            content = archive.read_archive(file)
            check_field(_has_valid_step_order(content["steps"]), "the list of steps")
            steps: list[tuple[str, Any]] = [
                (str(step["name"]), _decode_step(step)) for step in content["steps"]
            ]
            check_field(content["pipeline"] or len(steps) == 1, "the list of steps")
            if content["read_options"] is not None:
                steps[-1][1].read_options_ = check_read_options(content["read_options"])
            if content["input_summary"] is not None:
                steps[-1][1].input_summary_ = check_input_summary(content["input_summary"])
        except archive.UnsupportedVersionError as error:
            raise ValueError(f"{path} {error}") from None
        except archive.CORRUPTION_ERRORS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged, or is not a gpuclust model: {cause}") from None
    model = steps[-1][1].set_params(backend=backend)
    return Pipeline(steps) if content["pipeline"] else model


def _get_schema(kind: str) -> Schema:
    return ALGORITHMS_BY_CLASS_NAME[kind].import_module("serialization").SCHEMA


def _has_valid_step_order(steps: list[FieldValues]) -> bool:
    return [step["kind"] in ALGORITHMS_BY_CLASS_NAME for step in steps] == [False] * (len(steps) - 1) + [True]


def _is_gpuclust_estimator(model: object) -> bool:
    kind = type(model).__name__
    return kind in ALGORITHMS_BY_CLASS_NAME and type(model) is import_public_class(kind)


def _encode_step(step: BaseEstimator | str | None) -> FieldValues:
    if step is None or step == _PASSTHROUGH:
        return {"kind": _PASSTHROUGH}
    if not _is_gpuclust_estimator(step):
        encoded = encode_transformer(step)
        check_is_fitted(step)
        return encoded
    encoded = _encode_estimator(step)
    check_is_fitted(step)
    return encoded | {"fitted": _get_schema(encoded["kind"]).extract_fields(step)}


def _decode_step(encoded: FieldValues) -> BaseEstimator | str:
    if encoded["kind"] == _PASSTHROUGH:
        return _PASSTHROUGH
    if encoded["kind"] not in ALGORITHMS_BY_CLASS_NAME:
        return decode_transformer(encoded)
    model = _decode_estimator(encoded)
    vars(model).update(_get_schema(encoded["kind"]).restore_attributes(encoded["fitted"]))
    return model


def _encode_estimator(model: BaseEstimator) -> FieldValues:
    parameters = model.get_params(deep=False)
    parameters.pop("backend", None)
    return {
        "kind": type(model).__name__,
        "parameters": {name: _encode_parameter(name, value) for name, value in parameters.items()},
    }


def _decode_estimator(encoded: FieldValues) -> BaseEstimator:
    check_field((kind := encoded["kind"]) in ALGORITHMS_BY_CLASS_NAME, f"the kind {kind!r}")
    parameters = {name: _decode_parameter(value) for name, value in encoded["parameters"].items()}
    return import_public_class(kind)(**parameters)


def _encode_parameter(name: str, value: object) -> object:
    if isinstance(value, np.random.RandomState):
        return encode_random_state(value)
    if _is_gpuclust_estimator(value):
        return {"$estimator": _encode_estimator(value)}
    if hasattr(value, "tocoo"):  # a SciPy or CuPy sparse matrix
        matrix = value.tocoo()
        return {"$sparse": (matrix.data, matrix.row, matrix.col, matrix.shape)}
    if callable(value) or hasattr(value, "fit_predict"):
        raise TypeError(
            f"{name}={value!r} is code, which cannot be saved. The fitted model no longer needs it: "
            f"replace it with set_params({name}=...) and save again."
        )
    return value


def _decode_parameter(value: object) -> object:
    if isinstance(value, dict) and "$random_state" in value:
        return decode_random_state(value["$random_state"])
    if isinstance(value, dict) and "$sparse" in value:
        entries, rows, columns, shape = value["$sparse"]
        return scipy.sparse.coo_array((entries, (rows, columns)), tuple(shape))
    return (
        _decode_estimator(value["$estimator"]) if isinstance(value, dict) and "$estimator" in value else value
    )
