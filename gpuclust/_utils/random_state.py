"""A fast `check_random_state` for a generator that does not outlive its fit."""

import threading
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import check_random_state


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.random_state = np.random.RandomState(0)


_thread_state = _ThreadState()


def borrow_random_state(seed: Any) -> np.random.RandomState:
    """Like `check_random_state`, but the generator of an integer is valid only until the thread's next call.

    Constructing a `RandomState` takes 50 times as long as seeding one, and as long as a small fit.
    """
    if not isinstance(seed, Integral):
        return check_random_state(seed)
    _thread_state.random_state.seed(int(seed))
    return _thread_state.random_state
