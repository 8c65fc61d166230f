"""Benchmark results. Only the standard library is imported, so reports can be rendered without a backend."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import packages_distributions, version

GPUCLUST = "gpuclust"
LOWER_BOUND = "lower bound"  # a pseudo-implementation that times only the unavoidable work
JSON_FIELDS = {
    "job": "title",
    "case": "case",
    "contender": "implementation",
    "device": "device",
    "seconds": "seconds",
    "remark": "remark",
}


@dataclass
class Result:
    """The outcome of one implementation on one case."""

    title: str
    case: str
    implementation: str
    device: str
    module: str = ""
    note: str = ""
    is_installed: bool = True
    seconds: float | None = None  # the median; None unless the run passed its check
    inertia_ratio: float | None = None  # relative to scikit-learn's inertia
    remark: str = ""

    @property
    def is_baseline(self) -> bool:
        return self.implementation not in (GPUCLUST, LOWER_BOUND)

    def to_json(self) -> dict[str, object]:
        return {key: getattr(self, field) for key, field in JSON_FIELDS.items()}

    def format_time(self) -> str:
        if self.seconds is None:
            return "failed"
        return f"{self.seconds:.3g} s" if self.seconds >= 0.9995 else f"{1000 * self.seconds:.3g} ms"


class Comparison:
    """The results of all installed implementations on one case."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.results = {result.implementation: result for result in results if result.is_installed}
        baselines = (result for result in self.results.values() if result.is_baseline)
        self.baselines = sorted(baselines, key=lambda result: result.seconds or math.inf)  # fastest first

    def get_seconds(self, implementation: str) -> float | None:
        return self.results[implementation].seconds if implementation in self.results else None

    @property
    def speedup(self) -> float | None:
        """The fastest baseline's time divided by gpuclust's, or None if either is missing."""
        seconds = self.get_seconds(GPUCLUST)
        baseline_seconds = self.baselines[0].seconds if self.baselines else None
        return baseline_seconds / seconds if seconds and baseline_seconds else None


def format_versions(results: Iterable[Result]) -> str:
    distributions = packages_distributions()
    names = {name for result in results for name in distributions.get(result.module, [])}
    return ", ".join(f"{name} {version(name)}" for name in sorted(names))
