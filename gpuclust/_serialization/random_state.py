"""The saved format of a `random_state` parameter that is a generator rather than a seed."""

from typing import Any

import numpy as np

from gpuclust._serialization.schema import FieldValues, check_field

_MT19937_STATE_SIZE = 624


def encode_random_state(random_state: np.random.RandomState) -> FieldValues:
    return {"$random_state": tuple(random_state.get_state())[1:]}


def decode_random_state(content: list[Any]) -> np.random.RandomState:
    state, position, has_gaussian, gaussian = content
    is_valid = state.shape == (_MT19937_STATE_SIZE,) and 0 <= position <= _MT19937_STATE_SIZE
    check_field(is_valid, "random_state")
    random_state = np.random.RandomState()
    random_state.set_state(("MT19937", state, position, has_gaussian, gaussian))
    return random_state
