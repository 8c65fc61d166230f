"""Describes a cluster by boxes, and the boxes by short numbers that select the same rows."""

import keyword
import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from gpuclust._cluster.clique.edges import EDGE_DISTANCE_STEPS, compute_edge_windows

MAX_DIGITS = 17  # enough for any float64


def _grow_box(units: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Grow unit `seed` into a maximal box, one dimension at a time. Return the box and its units' indices."""
    box = np.column_stack([units[seed], units[seed]])
    differs = units != units[seed]
    n_outside, cross_section = differs.sum(axis=1), 1  # in how many dimensions each unit is outside the box
    for j, intervals in enumerate(units.T):
        n_outside -= differs[:, j]
        is_filled = np.bincount(intervals[n_outside == 0]) == cross_section
        stops = np.concatenate([[-1], np.flatnonzero(~is_filled), [len(is_filled)]])
        after = stops.searchsorted(box[j, 0])
        box[j] = stops[after - 1] + 1, stops[after] - 1
        n_outside += (intervals < box[j, 0]) | (intervals > box[j, 1])
        cross_section *= box[j, 1] - box[j, 0] + 1
    return box, np.flatnonzero(n_outside == 0)


def find_box_cover(units: np.ndarray) -> np.ndarray:
    """Maximal boxes that make up the units, none redundant, as (boxes, k, 2) first and last intervals."""
    units, cover_counts, boxes = np.asfortranarray(units), np.zeros(len(units), np.int64), []
    while not cover_counts[seed := int(cover_counts.argmin())]:
        boxes.append(_grow_box(units, seed))
        cover_counts[boxes[-1][1]] += 1
    is_needed = np.ones(len(boxes), bool)
    for index in np.argsort([len(inside) for _, inside in boxes], kind="stable"):
        if cover_counts[inside := boxes[index][1]].min() > 1:
            cover_counts[inside] -= 1
            is_needed[index] = False
    return np.array([box for box, _ in boxes])[is_needed]


def compute_edge_tolerances(
    edges: np.ndarray, edge_distances: np.ndarray, is_float32: np.ndarray
) -> np.ndarray:
    """For each edge, a `low` and `high` such that any number in (low, high] splits the values as it does.

    In the `is_float32` columns, that also holds for the number rounded to float32. For the last edge, it
    holds with ``<=`` instead of ``<``.
    """
    # One step covers the rounding of the distance, and rounding the sum cannot move it past a value.
    margins = (
        np.maximum(edge_distances - 1, 0) * (compute_edge_windows(edges) / EDGE_DISTANCE_STEPS)[:, None, None]
    )
    low, high = np.minimum(edges - margins[..., 0], np.nextafter(edges, -np.inf)), edges + margins[..., 1]
    low[:, -1] = np.nextafter(edges[:, -1], -np.inf)
    with np.errstate(over="ignore"):
        below, above = low[is_float32, :-1].astype(np.float32), high[is_float32, :-1].astype(np.float32)
        below = np.where(below > low[is_float32, :-1], np.nextafter(below, np.float32(-np.inf)), below)
        halfway = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        low[is_float32, :-1] = np.where(np.isfinite(halfway), halfway, low[is_float32, :-1])
        high[is_float32, :-1] = np.where(
            above < high[is_float32, :-1], np.nextafter(above, np.float32(np.inf)), above
        )
    return np.stack([low, high], axis=2)


def format_shortest_number(edge: float, low: float, high: float) -> str:
    """The number in (low, high] with the fewest digits. Among several, the nearest to `edge`."""
    target, size = Fraction(min(max(edge, low), high)), max(abs(low), abs(high))
    power = math.floor(math.log10(size)) + 1
    for step in (Fraction(10) ** (power - digits) for digits in range(MAX_DIGITS + 1)):
        down = target // step * step
        for number in map(float, sorted([down, down + step], key=lambda near: abs(near - target))):
            if low < number <= high:
                return repr(number).removesuffix(".0")
    return repr(high)


def format_rule(boxes: np.ndarray, names: list[str], edges: np.ndarray, tolerances: np.ndarray) -> str:
    """The boxes of `find_box_cover` as a condition. The other arguments have an entry for each of their
    dimensions."""
    names = [name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`" for name in names]
    numbers: dict[tuple[int, int], str] = {}

    def format_edge(j: int, edge: int) -> str:
        if (j, edge) not in numbers:
            numbers[j, edge] = format_shortest_number(float(edges[j, edge]), *tolerances[j, edge].tolist())
        return numbers[j, edge]

    def format_condition(j: int, first: int, last: int) -> str:
        sign = "<=" if last + 2 == edges.shape[1] else "<"
        return f"{format_edge(j, first)} <= {names[j]} {sign} {format_edge(j, last + 1)}"

    terms = (" and ".join(format_condition(j, *span) for j, span in enumerate(box)) for box in boxes.tolist())
    return " or ".join(f"({term})" for term in terms)


def exclude_rules(rule: str, excluded_rules: Iterable[str]) -> str:
    """The condition that `rule` holds and none of `excluded_rules` does. All are results of `format_rule`."""

    def parenthesize(disjunction: str) -> str:
        return f"({disjunction})" if ") or (" in disjunction else disjunction

    return " and not ".join(map(parenthesize, [rule, *excluded_rules]))
