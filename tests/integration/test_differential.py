import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.differential import JOBS, check_random_case

EACH_JOB = pytest.mark.parametrize("job", range(len(JOBS)), ids=[job.__name__ for job in JOBS])
# Their random cases reach the most kernel variants.
SLOW_TO_COMPILE = "check_neighbors", "check_agnes", "check_hdbscan"


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(index, id=job.__name__, marks=[pytest.mark.thorough] * (job.__name__ in SLOW_TO_COMPILE))
        for index, job in enumerate(JOBS)
    ],
)
def test_random_cases_match_reference(job):
    for seed in range(job, 25 * len(JOBS), len(JOBS)):
        check_random_case(seed, metrics=["euclidean"], dtypes=["float32"])


@pytest.mark.thorough
@pytest.mark.parametrize("half", [0, 1])
def test_random_cases_with_bounds_checking(half):
    command = [sys.executable, "-m", "tests.support.differential", str(6000 * half), str(6000 * (half + 1))]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.thorough
@pytest.mark.cuda
@EACH_JOB
def test_random_cases_on_cuda(device, job):
    for seed in range(job, 10 * len(JOBS), len(JOBS)):
        check_random_case(seed, "cuda", ["euclidean", "euclidean", "cosine"], ["float32"], max_shape=(45, 14))
