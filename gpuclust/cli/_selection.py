"""`gpuclust kdist` and `gpuclust choose-k`: suggest eps or the number of clusters."""

import shlex
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

import gpuclust
from gpuclust._io.options import InputOptions, format_arguments
from gpuclust._io.summary import SummaryField, describe_eps, format_list, get_display_unit
from gpuclust._model_selection import MAX_ROWS_FOR_PAM, Choice
from gpuclust.cli import _console, _dataset, _summary
from gpuclust.cli._algorithms import DEFAULT_MAX_SUBCLUSTERS, make_estimators
from gpuclust.cli._criteria import CRITERION_TITLES, format_score
from gpuclust.cli._options import MetricOptions, OutputOptions, Settings
from gpuclust.cli._outputs import check_outputs

_CORE_PERCENTS = 50, 75, 90, 95, 99
# Kaufman and Rousseeuw's readings of the mean silhouette: no substantial structure, and a weak one.
_MAX_UNSTRUCTURED_SILHOUETTE, _MAX_WEAK_SILHOUETTE = 0.25, 0.5
_MIN_SILHOUETTE_MARGIN = 0.01  # about the error of a sampled silhouette
_TITLES = CRITERION_TITLES | {"sse": "squared errors"}


def suggest_eps(
    k: int, inputs: InputOptions, settings: Settings, metric_options: MetricOptions, plot_path: Path | None
) -> None:
    check_outputs(OutputOptions(plot=plot_path), inputs)
    dataset, (metric, p) = _dataset.load_dataset(inputs, settings, *metric_options), metric_options
    if k > len(dataset.X):
        raise ValueError(f"--min-samples {k} is more than the file has rows ({len(dataset.X)}).")
    with _console.translate_errors(dataset.table), _console.show_spinner("Finding neighbors"):
        distances = np.sort(gpuclust.k_distances(dataset.X, k, metric, p=p, backend=settings.backend))
        eps = gpuclust.suggest_eps(dataset.X, k, metric, p=p, backend=settings.backend)
    factor, unit = get_display_unit(metric)
    radii = factor * np.percentile(distances, _CORE_PERCENTS, method="inverted_cdf")
    eps_by_percent = dict(zip(_CORE_PERCENTS, radii, strict=True))
    text = ", ".join(f"{percent}% at {radius:.3g}{unit}" for percent, radius in eps_by_percent.items())
    fields = [
        *_summary.describe_input(dataset, settings),
        SummaryField("Core rows", text, {"min_samples": k, "eps_by_core_percent": eps_by_percent}),
        describe_eps(
            "Suggested", eps, metric, f", as --eps, makes {(distances <= eps).mean():.1%} of rows core"
        ),
    ]
    if plot_path:
        from gpuclust.cli._plots import draw_k_distances

        draw_k_distances(plot_path, dataset, distances * factor, eps * factor, k, unit)
        fields.append(_summary.describe_plot(plot_path))
    _console.print_summary(fields, settings.json)


def suggest_k(
    algorithm: str | None,
    ks: range,
    inputs: InputOptions,
    settings: Settings,
    metric_options: MetricOptions,
    plot_path: Path | None,
) -> None:
    check_outputs(OutputOptions(plot=plot_path), inputs)
    dataset = _dataset.load_dataset(inputs, settings, *metric_options)
    models = make_estimators(algorithm, ks[-1], "auto", 1, *metric_options)
    if algorithm is None:
        medoid_algorithm = "pam" if len(dataset.X) <= MAX_ROWS_FOR_PAM else "clarans"
        algorithm = medoid_algorithm if isinstance(models["kmeans"], str) else "kmeans"
    if isinstance(model := models[algorithm], str):
        raise ValueError(f"{algorithm} {model}. Choose another --algorithm.")
    _dataset.check_takes_weights(algorithm, model, settings)
    if ks[0] >= len(dataset.X):
        raise ValueError(f"--min-k {ks[0]} must be less than the number of rows, {len(dataset.X)}.")
    with _console.translate_errors(dataset.table):
        choice = gpuclust.choose_k(
            dataset.X,
            ks[: len(dataset.X) - ks[0]],
            _dataset.apply_settings(model, settings),
            sample_weight=dataset.weights,
            random_state=settings.seed,
            verbose=_console.is_stderr_terminal(),
            backend=settings.backend,
        )
    command = _format_fit_command(algorithm, choice.k, model, inputs, settings, metric_options)
    json_values = {"k": choice.k, "ks": choice.ks, "scores": choice.scores, "best": choice.best}
    fields = [
        *_summary.describe_input(dataset, settings),
        SummaryField("Best k", f"{choice.k}, which has the highest silhouette", json_values),
        _describe_cautions(choice, len(dataset.X)),
        SummaryField("Suggested", command, {"command": command}),
    ]
    if plot_path:
        from gpuclust.cli._plots import draw_choice

        draw_choice(plot_path, dataset, choice)
        fields.append(_summary.describe_plot(plot_path))
    titles = {name: _TITLES[name] for name in choice.scores}
    table_rows = [["k", *titles.values(), "best by"]]
    for index, k in enumerate(choice.ks):
        best_criteria = [
            "elbow" if name == "sse" else titles[name] for name in titles if choice.best.get(name) == k
        ]
        table_rows.append(
            [str(k), *(format_score(choice.scores[name][index]) for name in titles), ", ".join(best_criteria)]
        )
    _console.print_summary(fields, settings.json, table_rows)


def _describe_cautions(choice: Choice, row_count: int) -> SummaryField:
    """Say why the best k may not be the data's, if there is a reason."""
    scores, cautions = dict(zip(choice.ks.tolist(), choice.scores["silhouette"], strict=True)), {}
    best_score = scores.pop(choice.k)
    if best_score <= _MAX_WEAK_SILHOUETTE:
        meaning = "may be artificial" if best_score > _MAX_UNSTRUCTURED_SILHOUETTE else "are not separated"
        cautions["weak"] = (
            f"The choice is weak: with a silhouette of {best_score:.2f}, the clusters {meaning}."
        )
    if close_ks := [str(k) for k, score in scores.items() if best_score - score < _MIN_SILHOUETTE_MARGIN]:
        cautions["close"] = f"The silhouette is almost as high for k = {format_list(close_ks)}."
    if choice.k == choice.ks[-1] < row_count - 1:
        cautions["at_max_k"] = f"It is at the end of the range: try --max-k {2 * choice.k}."
    if choice.k == choice.ks[0]:
        advice = "try --min-k 2" if choice.k > 2 else "the silhouette cannot score a single cluster"
        cautions["at_min_k"] = f"It is at the lower end of the range: {advice}."
    return SummaryField("Caution" * bool(cautions), " ".join(cautions.values()), {"cautions": list(cautions)})


def _format_fit_command(
    algorithm: str,
    k: int,
    model: BaseEstimator,
    inputs: InputOptions,
    settings: Settings,
    metric_options: MetricOptions,
) -> str:
    """The shell command that repeats the fit of `model` with `k` clusters."""
    metric, p = metric_options
    options = {
        "columns": inputs.columns,
        "skip_bad_rows": inputs.skip_bad_rows,
        **inputs.get_parsing_options(),
        "standardize": settings.standardize,
        "impute": settings.impute,
        "categorical": settings.categorical,
        "weight": settings.weight,
        "metric": None if metric == "euclidean" else metric,
        "p": p,
        "max_subclusters": model.max_subclusters
        if algorithm == "birch" and model.max_subclusters != DEFAULT_MAX_SUBCLUSTERS
        else None,
        "seed": settings.seed or None,
        "backend": settings.backend,
    }
    paths = [f"./{path}" if str(path).startswith("-") else str(path) for path in inputs.files]
    return shlex.join(["gpuclust", algorithm, *paths, "-k", str(k), *format_arguments(options)])
