"""Runs a portable state machine: short steps in one compiled loop, and long ones on every thread."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.state_machine import ITEM_NS, N_ITEMS

# Leaving the loop, waking threads and moving data between their caches take about half of this.
MIN_PARALLEL_STEP_NS = 250e3


@cache
def _make_step_kernel(run_item: Callable[..., None], plan_step: Callable[..., None]) -> Callable[..., None]:
    def run_steps(start: int, stop: int, plans_steps: bool, control: Array, args: tuple[Any, ...]) -> None:
        """Run items `start` to `stop`. With `plans_steps`, continue until a step is long or time is up."""
        elapsed_ns = 0
        while True:
            for item in range(start, stop):
                run_item(item, control, *args)
            if not plans_steps:
                return
            plan_step(control, *args)
            start, stop, step_ns = 0, control[N_ITEMS], control[N_ITEMS] * control[ITEM_NS]
            elapsed_ns += step_ns
            if (
                stop == 0
                or (stop > 1 and step_ns > MIN_PARALLEL_STEP_NS)
                or elapsed_ns > threads.MAX_RANGE_NS
            ):
                return

    return kernel(run_steps)


def run_state_machine(
    run_item: Callable[..., None], plan_step: Callable[..., None], control: np.ndarray, *args: Any
) -> None:
    run_steps = _make_step_kernel(run_item, plan_step)
    run_steps(0, 0, True, control, args)
    while control[N_ITEMS]:
        threads.run_parallel(run_steps, int(control[N_ITEMS]), int(control[ITEM_NS]), False, control, args)
        run_steps(0, 0, True, control, args)
