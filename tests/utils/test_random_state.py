from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuclust._utils.random_state import borrow_random_state


@pytest.mark.parametrize("seed", [0, np.int64(7), 2**32 - 1])
def test_borrowed_generator_matches_a_new_one(seed):
    borrow_random_state(1).normal()  # leaves a cached Gaussian value
    assert_array_equal(borrow_random_state(seed).normal(size=3), np.random.RandomState(seed).normal(size=3))


def test_threads_and_given_generators_are_not_shared():
    given = np.random.RandomState(0)
    assert borrow_random_state(given) is given
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(borrow_random_state, 0).result() is not borrow_random_state(0)
