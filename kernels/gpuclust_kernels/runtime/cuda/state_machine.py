"""Runs a portable state machine, queueing many steps for each read-back of its halt condition."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gpuclust_kernels.runtime.cuda.compiler import cuda, kernel_options
from gpuclust_kernels.runtime.cuda.launcher import (
    MIN_RESIDENT_BLOCKS,
    THREADS_PER_BLOCK,
    LaunchGraph,
    get_multiprocessor_count,
    launch_kernel,
    record_launches,
)
from gpuclust_kernels.runtime.lanes import LANES
from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.state_machine import N_ITEMS

WARPS_PER_BLOCK = THREADS_PER_BLOCK // LANES
MIN_QUEUED_STEPS, MAX_QUEUED_STEPS = 2, 64  # queued for one read-back; those after the end do nothing
MAX_QUEUED_NS = 5e9  # of estimated CPU time, which takes a GPU well under a second


@cache
def _make_step_kernels(
    run_item: Callable[..., None], plan_step: Callable[..., None]
) -> tuple[Callable[..., None], ...]:
    @kernel_options(max_threads=THREADS_PER_BLOCK, min_blocks=MIN_RESIDENT_BLOCKS)
    def run_step_items(control: Array, args: tuple[Any, ...]) -> None:
        for item in range(cuda.grid(1) // LANES, control[N_ITEMS], cuda.gridsize(1) // LANES):
            run_item(item, control, *args)

    def plan_next_step(is_first: bool, control: Array, args: tuple[Any, ...]) -> None:
        if is_first or control[N_ITEMS] != 0:
            plan_step(control, *args)

    return run_step_items, plan_next_step


def run_state_machine(
    run_item: Callable[..., None], plan_step: Callable[..., None], control: Array, *args: Any
) -> None:
    (run_step_items, plan_next_step), n_steps, max_items = (
        _make_step_kernels(run_item, plan_step),
        MIN_QUEUED_STEPS,
        1,
    )
    launch_kernel(plan_next_step, 1, 1, True, control, args)
    max_blocks = MIN_RESIDENT_BLOCKS * get_multiprocessor_count()
    graphs: dict[int, LaunchGraph] = {}  # of one step, by its number of blocks
    while True:
        _, n_items, item_ns = control[:3].get().tolist()
        if not n_items:
            return
        max_items = max(max_items, n_items)
        blocks = min(2 << (max_items // WARPS_PER_BLOCK).bit_length(), max_blocks)
        if blocks not in graphs:
            with record_launches() as launches:
                launch_kernel(run_step_items, blocks, THREADS_PER_BLOCK, control, args)
                launch_kernel(plan_next_step, 1, 1, False, control, args)
            graphs[blocks] = LaunchGraph(launches)
        for _ in range(max(1, min(n_steps, int(MAX_QUEUED_NS / (max_items * item_ns))))):
            graphs[blocks].replay()
        n_steps = min(2 * n_steps, MAX_QUEUED_STEPS)
