"""A state machine that runs a long sequence of small steps without returning to Python or reading back.

It is a pair of portable functions with the same arguments, of which the first is an int64 array, `control`.
``run_item(item, control, ...)`` runs one work item of the current step with LANES lanes, and must not write
`control`. ``plan_step(control, ...)`` runs on one thread between steps and calls `set_next_step`. Each
target's `run_state_machine` starts with `plan_step` and stops at a step that has no items.
"""

from gpuclust_kernels.runtime.primitives import Array
from gpuclust_kernels.runtime.registry import portable

STEP, N_ITEMS, ITEM_NS = range(3)  # the entries of `control` that every state machine has
FIRST_USER_SLOT = 3


@portable
def set_next_step(control: Array, step: int, n_items: int, item_ns: int) -> None:
    """`item_ns` is the estimated time of one work item on a CPU, in nanoseconds."""
    control[STEP], control[N_ITEMS], control[ITEM_NS] = step, n_items, item_ns
