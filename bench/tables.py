"""Renders results as Markdown, with one table for each benchmark and device."""

from collections import defaultdict
from statistics import geometric_mean

from gpuclust._benchmark.results import GPUCLUST, LOWER_BOUND, Comparison

LOWER_BOUND_FACTOR = 1.25


def is_near_lower_bound(comparison):
    return comparison.get_seconds(GPUCLUST) <= LOWER_BOUND_FACTOR * (comparison.get_seconds(LOWER_BOUND) or 0)


def render_tables(results):
    lines = ["Times are medians. Speedup is the fastest baseline's time divided by gpuclust's."]
    for (title, device), group in _group_results(results, lambda each: (each.title, each.device)).items():
        heading = f"### {title}, {'GPU' if device == 'cuda' else 'CPU'}"
        table = ["", render_rows(rows)] if (rows := _build_rows(group)) else []
        lines += ["", heading, *table, *_render_notes(group)]
    return "\n".join(lines)


def render_rows(rows):
    """Render dictionaries from column title to cell text as one table."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    alignments = ["---"] + ["---:"] * (len(titles) - 1)
    lines = [titles, alignments, *([row.get(title, "") for title in titles] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _group_results(results, get_key):
    groups = defaultdict(list)
    for result in results:
        groups[get_key(result)].append(result)
    return groups


def _build_rows(results):
    results = [result for result in results if result.is_installed]
    names = dict.fromkeys(result.implementation for result in results)
    names = sorted(names, key=lambda name: (name != GPUCLUST, name == LOWER_BOUND))
    rows, speedups = [], []
    for case, group in _group_results(results, lambda result: result.case).items():
        row = {"Case": case, **dict.fromkeys(names, ""), "Speedup": ""}
        row |= {result.implementation: result.format_time() for result in group}
        if speedup := (comparison := Comparison(group)).speedup:
            fastest = comparison.baselines[0].implementation
            row[fastest], row["Speedup"] = f"**{row[fastest]}**", f"{speedup:.2f}x"
            if is_near_lower_bound(comparison):
                row["Speedup"] += " (near the bound)"
            else:
                speedups.append(speedup)
            if (ratio := comparison.results[GPUCLUST].inertia_ratio) is not None:
                row["Inertia over scikit-learn's"] = f"{ratio:.4f}"
        rows.append(row)
    if speedups:
        mean = f"**{geometric_mean(speedups):.2f}x**"
        rows.append({"Case": f"**Geometric mean of {len(speedups)}**", "Speedup": mean})
    return rows


def _render_notes(results):
    notes = [
        f"{result.implementation} on {result.case}: {result.remark}" for result in results if result.remark
    ]
    notes += dict.fromkeys(f"{result.implementation} {result.note}" for result in results if result.note)
    if any(result.implementation == LOWER_BOUND for result in results):
        notes.append(
            "The lower bound is a matrix product plus one write of the output. "
            f"Cases within {LOWER_BOUND_FACTOR}x of it are excluded from the mean"
        )
    if missing := sorted({result.implementation for result in results if not result.is_installed}):
        notes.append(f"Not installed: {', '.join(missing)}")
    return ["", *(f"- {note}." for note in notes)] if notes else []
