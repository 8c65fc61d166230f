"""The lines that CLIQUE adds to the command's summary."""

from functools import cache

import numpy as np

from gpuclust._cluster.clique.estimator import CLIQUE
from gpuclust._cluster.clique.rules import exclude_rules
from gpuclust._io.summary import MAX_LISTED_ITEMS, FitInput, SummaryField


def describe_fit(model: CLIQUE, fit_input: FitInput) -> list[SummaryField]:
    n_intervals, density_threshold = model.n_intervals_, model.density_threshold_
    clusters = [cluster for cluster in model.clusters_ if cluster.label >= 0]
    sizes = np.asarray(np.bincount(model.labels_ + 1, minlength=len(clusters) + 1))[1:]
    get_rule = cache(lambda label: clusters[label].rule)

    @cache
    def make_label_rule(label: int) -> str:
        """A row that lies in several clusters has the first one's label, so a later rule must exclude it."""
        if clusters[label].size == sizes[label]:
            return get_rule(label)
        earlier_labels = np.unique(np.asarray(model.labels_[clusters[label].indices]))[:-1]
        return exclude_rules(get_rule(label), map(get_rule, earlier_labels.tolist()))

    rules = map(make_label_rule, range(len(clusters)))  # lazy, since only --json needs them all
    grid_options = f"--intervals {n_intervals} --density-threshold {density_threshold!r}"
    fields = [
        SummaryField(
            "Grid",
            grid_options,
            {"intervals": n_intervals, "density_threshold": density_threshold, "rules": rules},
        )
    ]
    fields += [
        SummaryField(f"Rule {label}", make_label_rule(label))
        for label in range(len(clusters))[:MAX_LISTED_ITEMS]
    ]
    if len(clusters) > MAX_LISTED_ITEMS:
        fields.append(SummaryField("More rules", f"{len(clusters) - MAX_LISTED_ITEMS:,}, which --json gives"))
    return fields
