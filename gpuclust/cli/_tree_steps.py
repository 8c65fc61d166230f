"""--steps: the table of a hierarchy's merges or splits."""

from collections.abc import Sequence
from heapq import merge
from itertools import islice

import numpy as np

from gpuclust._io.summary import SummaryField, get_display_unit

MAX_LISTED_MEMBERS = 8


def describe_steps(
    linkage_matrix: np.ndarray, row_names: Sequence[object], metric: str, is_divisive: bool
) -> tuple[SummaryField, list[list[str]]]:
    """Return the steps for --json, and as table rows. Each step has two groups, the lowest row's first."""
    factor, unit = get_display_unit(metric)
    members, sizes, steps = [[row] for row in range(len(row_names))], [1] * len(row_names), []
    for *children, height, size in linkage_matrix.tolist():
        nodes = sorted(map(int, children), key=members.__getitem__)
        members.append(list(islice(merge(*(members[node] for node in nodes)), MAX_LISTED_MEMBERS)))
        sizes.append(int(size))
        groups = [{"size": sizes[node], "rows": [row_names[row] for row in members[node]]} for node in nodes]
        steps.append({"height": height * factor, "groups": groups})
    if is_divisive:
        steps.reverse()
    titles = ("Diameter", "Splits into") if is_divisive else ("Height", "Merges")
    table_rows = [
        ["Step", titles[0] + (unit and f" ({unit})"), titles[1], "and" if is_divisive else "with", "Clusters"]
    ]
    for number, step in enumerate(steps, 1):
        cluster_count = number + 1 if is_divisive else len(row_names) - number
        cells = [_format_group(**group) for group in step["groups"]]
        table_rows.append([str(number), f"{step['height']:.6g}", *cells, str(cluster_count)])
    return SummaryField("", "", {"steps": steps}), table_rows


def _format_group(size: int, rows: list[object]) -> str:
    return "{" + ", ".join(map(str, rows)) + f" and {size - len(rows):,} more" * (size > len(rows)) + "}"
