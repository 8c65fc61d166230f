"""Sequential passes over a tree. Each parent has a higher index than its children, and a root is its own."""

from collections.abc import Callable

import numpy as np

from gpuclust_kernels.runtime.cpu import threads
from gpuclust_kernels.runtime.cpu.compiler import kernel
from gpuclust_kernels.runtime.cpu.memory import get_item, set_item
from gpuclust_kernels.runtime.primitives import Array

NODE_NS = 3


def run_pass(task: Callable[..., None], n_nodes: int, *args: Array | float) -> None:
    threads.run_parallel(task, n_nodes, NODE_NS, *args, max_threads=1)


@kernel
def propagate_maximum(start: int, stop: int, parents: Array, values: Array) -> None:
    """Item i is the i-th node from the end. `values` may be `parents` itself."""
    for node in range(len(parents) - 1 - start, len(parents) - 1 - stop, -1):
        set_item(values, node, max(get_item(values, node), get_item(values, get_item(parents, node))))


@kernel
def reduce_subtrees(start: int, stop: int, parents: Array, values: Array, is_sum: bool) -> None:
    """One item adds a node's value to its parent's or, unless `is_sum`, keeps the smaller."""
    for node in range(start, stop):
        parent, value = get_item(parents, node), get_item(values, node)
        total = get_item(values, parent)
        set_item(values, parent, total + value if is_sum else min(total, value))


@kernel
def compare_stabilities(
    start: int, stop: int, parents: Array, stabilities: Array, factor: float, totals: Array, is_stable: Array
) -> None:
    """One item is a cluster. `totals` starts as zeros, and receives the best stability below each."""
    for node in range(start, stop):
        stability, total = stabilities[np.uint64(node)], totals[np.uint64(node)]
        is_stable[np.uint64(node)] = total <= stability * factor
        totals[np.uint64(get_item(parents, node))] += max(stability, total)
