"""Samples benchmark cases at random, times them, and sorts them by speedup relative to target."""

import argparse
import math
import os
import sys
import time
from dataclasses import replace
from itertools import starmap
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas

from bench.sweep.cases import COMMAND_SPACES, SEARCH_SPACES, sample_case
from bench.tables import is_near_lower_bound, render_rows
from gpuclust._benchmark.hardware import describe_hardware, set_thread_count
from gpuclust._benchmark.harness import BenchmarkRun, run_case
from gpuclust._benchmark.results import GPUCLUST, Comparison

MIN_SECONDS_FOR_2X_TARGET = 0.05  # of the fastest baseline
MAX_EXCESS_SECONDS = 0.005  # over the fastest baseline, in any other case
DATAFRAME_MODULES = "gpuclust", "pandas", "sklearn", "sklearnex"


class SweepRun(BenchmarkRun):
    idle_seconds, target_seconds = 0.15, 0.1

    def time_call(self, call, X):
        """For a library that accepts no DataFrame, the time includes the conversion to an array."""
        if not self.case.is_dataframe:
            return super().time_call(call, X)
        if self.implementation.module in DATAFRAME_MODULES:
            return super().time_call(call, pandas.DataFrame(X))
        return super().time_call(lambda X: call(np.ascontiguousarray(X)), pandas.DataFrame(X))


class WarmUpFinished(Exception):
    """Ends a `WarmUpRun`."""


class WarmUpRun(SweepRun):
    """Calls the implementation once, which fills the kernel cache, and skips the check of its output."""

    def time_call(self, call, X):
        call(X)
        raise WarmUpFinished


def get_target_speedup(comparison):
    seconds = comparison.baselines[0].seconds
    if seconds > MIN_SECONDS_FOR_2X_TARGET and not is_near_lower_bound(comparison):
        return 2
    return seconds / (seconds + MAX_EXCESS_SECONDS)


class Measurement(NamedTuple):
    target_ratio: float  # the speedup divided by its target
    speedup: float
    row: dict


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=5 * len(SEARCH_SPACES))
    parser.add_argument(
        "--only", nargs="+", default=[], help="case numbers, or substrings of benchmark names"
    )
    parser.add_argument("--command", action="store_true", help="sample runs of the command line instead")
    parser.add_argument("--large", action="store_true", help="sample row counts only near their maximum")
    parser.add_argument(
        "--time-limit", type=float, default=math.inf, metavar="SECONDS", help="start no case after this time"
    )
    parser.add_argument("--warm-up", action="store_true", help="only compile the kernels that the cases need")
    return parser.parse_args()


def iter_cases(options, start_time):
    """Yield (number, space, case). The benchmarks take turns, so a time limit shortens all of them alike."""
    spaces = COMMAND_SPACES if options.command else SEARCH_SPACES
    for index in range(options.cases):
        if time.perf_counter() - start_time > options.time_limit:
            print(f"The time limit ended the run before case {index}.", flush=True)
            return
        space = spaces[index % len(spaces)]
        matches = (term == str(index) if term.isdecimal() else term in space.name for term in options.only)
        if not options.only or any(matches):
            yield index, space, sample_case(space, options.seed, index, options.large)


def compile_kernels(space, case):
    implementations = [each for each in space.benchmark.implementations if each.name == GPUCLUST]
    (result,) = run_case(replace(space.benchmark, implementations=implementations), case, WarmUpRun)
    if not result.remark.startswith(WarmUpFinished.__name__):
        print(f"FAILED {space.name}, {case}: {result.remark}", flush=True)


def measure_case(index, space, case):
    """Return None if gpuclust fails, or if no baseline has a time."""
    comparison = Comparison(run_case(space.benchmark, case, SweepRun))
    if (result := comparison.results[GPUCLUST]).seconds is None:
        print(f"FAILED {space.name}, {case}: {result.remark}", flush=True)
    if not (speedup := comparison.speedup):
        return None
    baseline, target = comparison.baselines[0], get_target_speedup(comparison)
    row = {
        "Number": str(index),
        "Benchmark": space.name,
        "Case": str(case),
        GPUCLUST: result.format_time(),
        "Fastest baseline": f"{baseline.implementation} {baseline.format_time()}",
        "Speedup": f"{speedup:.2f}x{' (below target)' if speedup < target else ''}",
    }
    print(*row.values(), sep=" | ", file=sys.stderr)
    return Measurement(speedup / target, speedup, row)


def summarize_measurements(name, measurements):
    speedups = [each.speedup for each in measurements]
    return {
        "Benchmark": name,
        "Cases with a baseline": str(len(speedups)),
        "Geometric mean": f"{geometric_mean(speedups):.1f}x",
        "Lowest": f"{min(speedups):.2f}x",
        "Below target": str(sum(each.target_ratio < 1 for each in measurements)),
    }


def print_report(measurements):
    print(render_rows([each.row for each in sorted(measurements, key=lambda each: each[:2])]), end="\n\n")
    groups = {space.name: [] for space in SEARCH_SPACES + COMMAND_SPACES}
    for measurement in measurements:
        groups[measurement.row["Benchmark"]].append(measurement)
    groups["**All**"] = measurements
    print(render_rows([summarize_measurements(name, group) for name, group in groups.items() if group]))


def main():
    options, start_time = parse_options(), time.perf_counter()
    if not options.command:  # "auto" would depend on which kernels earlier cases have loaded
        os.environ["GPUCLUST_BACKEND"] = "cpu"
    set_thread_count()
    if options.warm_up:
        for _, space, case in iter_cases(options, start_time):
            compile_kernels(space, case)
        return
    measurements = list(filter(None, starmap(measure_case, iter_cases(options, start_time))))
    print(f"\n{describe_hardware()} Seed {options.seed}, {time.perf_counter() - start_time:.0f} s.\n")
    if not measurements:
        sys.exit("No selected case has a time for both gpuclust and a baseline.")
    print_report(measurements)


if __name__ == "__main__":
    main()
