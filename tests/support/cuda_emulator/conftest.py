import numpy as np
import pytest


@pytest.fixture
def cp(emulated_device):
    """The fake CuPy."""
    import cupy

    return cupy


@pytest.fixture
def rng():
    return np.random.default_rng(0)
