"""Parametrization of benchmarks as pytest tests, and memory measurement."""

import re
import tracemalloc
from dataclasses import replace

import pytest


def parametrize_cases(cases, implementations):
    """Order the runs by case, so that the implementations of one case are timed consecutively."""
    parameters = [
        pytest.param(case, implementation, id=_format_id(f"{case.device} {case} {implementation.name}"))
        for case in cases
        for implementation in implementations
        if implementation.can_run(case)
    ]
    return pytest.mark.parametrize(("case", "implementation"), parameters)


def _format_id(text):
    return re.sub("[,=]", "", text).replace(" x ", "x").replace(" ", "-")


def make_benchmark_test(benchmark, **changes):
    """Return a test with one item per case and implementation. `changes` replace fields of `benchmark`."""
    benchmark = replace(benchmark, **changes)

    @parametrize_cases(benchmark.cases, benchmark.implementations)
    def test_benchmark(run_benchmark, case, implementation):
        run_benchmark(benchmark, case, implementation)

    return test_benchmark


def measure_peak_bytes(call):
    """Return the output of `call` and the peak memory that it allocated."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def print_row(*cells):
    """Print a Markdown table row for the docs. pytest shows it with ``-s``."""
    print(f"\n| {' | '.join(map(str, cells))} |", flush=True)


def format_megabytes(n_bytes):
    return f"{n_bytes / 1e6:,.0f} MB"
