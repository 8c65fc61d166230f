"""`gpuclust bench`: time one small case of each benchmark on every backend and installed baseline."""

from dataclasses import replace
from importlib import import_module

from gpuclust._benchmark.hardware import describe_hardware, set_thread_count
from gpuclust._benchmark.harness import ALL_DEVICES, run_case
from gpuclust._benchmark.results import GPUCLUST, Comparison, Result, format_versions
from gpuclust._io.summary import SummaryField
from gpuclust.cli import _console
from gpuclust.cli._options import parse_only_option

# The values of --only. Each is a module of gpuclust._benchmark, unless MODULE_NAMES maps it to another.
BENCHMARK_NAMES = (
    "backends",
    "kmeans",
    "pam",
    "agnes",
    "diana",
    "birch",
    "dbscan",
    "hdbscan",
    "clique",
    "silhouette",
    "distances",
)
MODULE_NAMES = {"pam": "kmedoids", "silhouette": "evaluation"}
COLUMN_TITLES = ["Benchmark", "Case", "Backend", GPUCLUST, "Speedup", "Baselines, fastest first"]


def run_bench(only: str | None, scale: float, as_json: bool) -> None:
    set_thread_count()
    names, table, all_results = parse_only_option(only, BENCHMARK_NAMES), [COLUMN_TITLES], []
    for position, name in enumerate(names, 1):
        with _console.show_spinner(f"Timing {name}, {position} of {len(names)}"):
            benchmark = import_module(f"gpuclust._benchmark.{MODULE_NAMES.get(name, name)}").BENCHMARK
            for device in ALL_DEVICES:
                case = replace(benchmark.cases[0].scale_rows(scale), device=device)
                if case_results := run_case(benchmark, case):
                    table.append(_format_row(Comparison(case_results)))
                    all_results += case_results
    _console.print_summary(_summarize_results(all_results), as_json, table)
    if failed := [result.title for result in all_results if not (result.is_baseline or result.seconds)]:
        raise RuntimeError(f"gpuclust failed on: {'; '.join(failed)}.")


def _format_row(comparison: Comparison) -> list[str]:
    result, speedup = (
        comparison.results[GPUCLUST],
        f"{comparison.speedup:.1f}x" if comparison.speedup else "-",
    )
    baselines = ", ".join(f"{each.implementation} {each.format_time()}" for each in comparison.baselines)
    return [
        result.title,
        result.case,
        result.device,
        result.format_time(),
        speedup,
        baselines or "none installed",
    ]


def _summarize_results(all_results: list[Result]) -> list[SummaryField]:
    results = [result for result in all_results if result.is_installed]
    missing = sorted({result.implementation for result in all_results if not result.is_installed})
    machine, versions = describe_hardware(), format_versions(results)
    notes = [f"{result.implementation} {result.note}" for result in results if result.note]
    notes += [
        f"{result.implementation} on {result.title}: {result.remark}" for result in results if result.remark
    ]
    return [
        SummaryField("Machine", machine, {"machine": machine}),
        SummaryField(
            "Versions", versions, {"versions": versions, "results": list(map(Result.to_json, results))}
        ),
        SummaryField("Not installed" * bool(missing), ", ".join(missing), {"not_installed": missing}),
        SummaryField(
            "Method", "medians after a warm-up, each result checked; speedup is over the fastest baseline"
        ),
        *(SummaryField("Note", note) for note in dict.fromkeys(notes)),
    ]
