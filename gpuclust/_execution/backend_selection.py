"""Selects a backend for an in-memory job, and raises MemoryError if the job does not fit."""

from typing import NamedTuple

import numpy as np

from gpuclust._backends.base import Backend
from gpuclust._backends.data import Array
from gpuclust._backends.dispatch import DispatchCost, choose_backend
from gpuclust._backends.first_use import ReferenceCost
from gpuclust._utils.arrays import is_on_device
from gpuclust._utils.validation import check_memory


class ResourceEstimate(NamedTuple):
    """The operation count and memory of a job, as functions of its input size."""

    name: str  # of the job, for error messages
    products: float  # multiply-adds per input value, for `DispatchCost.products`
    copies: float  # working copies of the input
    row_bytes: int  # additional state per row
    shared_bytes: int = 0  # state that does not depend on the row count
    row_seconds: float = 0  # per row, for `DispatchCost.cpu_seconds`
    reference: ReferenceCost | None = None  # of the whole job, for `DispatchCost.reference`

    def get_state_bytes(self, n_rows: int, input_bytes: int) -> int:
        """Return the working memory, excluding the input, for `n_rows` rows of `input_bytes` in total."""
        return int(self.copies * input_bytes) + n_rows * self.row_bytes + self.shared_bytes


def select_backend_for_job(
    backend_name: str | None, job: DispatchCost, state_bytes: int, job_name: str, hint: str
) -> Backend:
    """Select the backend called `backend_name`, and raise MemoryError if `job` does not fit in its memory.

    A GPU needs `job.device_bytes`. The host already holds the input, so it needs only `state_bytes`.
    """
    backend = choose_backend(backend_name, job)
    required_bytes = state_bytes if backend.xp is np else job.device_bytes
    check_memory(required_bytes, backend.get_free_bytes(), f"{job_name} on the {backend.name} backend", hint)
    return backend


def select_backend_checked(
    X: Array,
    backend_name: str | None,
    estimate: ResourceEstimate,
    hint: str = "Use less data, or a backend with more memory.",
) -> Backend:
    """Select the backend called `backend_name`, and raise MemoryError unless `X` and the job's state fit."""
    on_device, state_bytes = is_on_device(X), estimate.get_state_bytes(len(X), X.nbytes)
    device_bytes = state_bytes + (0 if on_device else X.nbytes)
    job = DispatchCost(
        on_device,
        X.size * estimate.products,
        X.nbytes,
        device_bytes,
        cpu_seconds=len(X) * estimate.row_seconds,
        reference=estimate.reference,
    )
    return select_backend_for_job(backend_name, job, state_bytes, estimate.name, hint)
