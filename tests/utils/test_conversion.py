import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from gpuclust._utils import arrays
from gpuclust._utils.validation import check_columns


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, ">f8"])
def test_large_input_is_converted_exactly_from_any_layout(monkeypatch, dtype):
    monkeypatch.setattr(arrays, "CONVERSION_BLOCK_SIZE", 0)
    monkeypatch.setattr(arrays, "MIN_VALUES_FOR_IMPORT", 0)
    rng = np.random.default_rng(0)
    for n_features in (2, 7, 8, 9, 16, 61, 300):
        shape = int(rng.integers(5, 1500)), n_features
        X = np.asfortranarray(rng.integers(-(2**62), 2**62, shape).astype(dtype))
        for view in (X, X[1:-2], X[:, ::2], X[:, ::-1], X[::2], np.ascontiguousarray(X)):
            actual = arrays.as_float_array(view, "X")
            assert actual.flags.c_contiguous
            assert_array_equal(actual, view.astype(np.float32 if dtype is np.float32 else np.float64))


def record_columns(check, fitted_input, other_input):
    """Return the attributes after a fit to each input, and the outcome of checking one against the other."""
    model, outcomes = BaseEstimator(), []
    for X, reset in [(fitted_input, True), (other_input, False), (other_input, True)]:
        try:
            with np.testing.assert_no_warnings():
                check(model, X, reset=reset)
            outcomes.append(repr(sorted(vars(model).items())))
        except Exception as error:
            outcomes.append(type(error))
    return outcomes


def test_column_names_are_checked_as_scikit_learn_checks_them():
    names = [["a", "b"], ["b", "a"], ["a", "b", "c"], [0, 1], [0, 1, 2], ["a", 1], ["a", "a"], [(1,), (2,)]]
    inputs = [np.ones((3, 2)), *(pd.DataFrame(np.ones((3, len(each))), columns=each) for each in names)]

    def check_with_scikit_learn(model, X, reset):
        validate_data(model, X, reset=reset, skip_check_array=True)

    for fitted_input in inputs:
        for other_input in inputs:
            expected = record_columns(check_with_scikit_learn, fitted_input, other_input)
            assert record_columns(check_columns, fitted_input, other_input) == expected
