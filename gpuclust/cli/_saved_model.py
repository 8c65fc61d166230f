"""What a saved model needs of a file: its columns, which of them are categorical, and the steps to apply."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from gpuclust.cli._preprocessing import Steps


class SavedModel(NamedTuple):
    estimator: BaseEstimator
    steps: Steps  # which take an array of the columns
    names: list[str]  # empty if the model was fitted to an array
    column_count: int
    categories: dict[int, list[Any]]  # by column index
    allows_missing: bool

    @property
    def metric(self) -> str:
        return self.estimator.get_params().get("metric", "euclidean")


def inspect_model(loaded: BaseEstimator) -> SavedModel:
    """Modifies `loaded`."""
    *named_steps, (_, estimator) = _iter_steps("cluster", loaded)
    steps = [step for _, step in named_steps]
    first_step = steps[0] if steps else estimator
    names = list(getattr(first_step, "feature_names_in_", []))
    if _get_kind(first_step) == "ColumnTransformer":
        names = _select_columns_by_index(first_step, names)
    column_count = first_step.n_features_in_
    return SavedModel(
        estimator,
        dict(named_steps),
        names,
        column_count,
        _find_categories([*steps, estimator], list(range(column_count))),
        hasattr(estimator, "categories_") or any(map(_accepts_missing_values, steps)),
    )


def _get_kind(step: object) -> str:
    """Classes are compared by name, so that a model without these steps does not import their modules."""
    return type(step).__name__


def _iter_steps(name: str, step: Any) -> Iterator[tuple[str, BaseEstimator]]:
    """Flatten nested pipelines, and omit disabled steps."""
    if isinstance(step, Pipeline):
        prefix = "" if name == "cluster" else f"{name}__"
        for inner_name, inner_step in step.steps:
            yield from _iter_steps(prefix + inner_name, inner_step)
    elif isinstance(step, BaseEstimator):
        yield name, step


def _select_columns_by_index(transformer: Any, names: list[str]) -> list[str]:
    """Make `transformer` take an array. If it has `names`, return those that it uses, and drop the others."""
    branches = [
        (name, branch, indices)
        for name, branch, _ in transformer.transformers_
        if branch != "drop" and (indices := transformer._transformer_to_input_indices[name])
    ]
    used_indices = sorted({index for *_, indices in branches for index in indices})
    used_indices = used_indices if names else list(range(transformer.n_features_in_))
    positions = {index: position for position, index in enumerate(used_indices)}
    transformer.transformers_ = [
        (name, branch, [positions[index] for index in indices]) for name, branch, indices in branches
    ]
    transformer.n_features_in_ = len(used_indices)
    return [names[index] for index in used_indices] if names else []


def _list_branches(step: Any) -> list[tuple[list[BaseEstimator], list[int]]]:
    return [
        ([inner_step for _, inner_step in _iter_steps(name, branch)], indices)
        for name, branch, indices in getattr(step, "transformers_", ())
    ]


def _find_categories(steps: list[Any], indices: list[int]) -> dict[int, list[Any]]:
    """The categories of the columns `indices` that reach an encoder, or Gower's metric, only imputed."""
    step = next((step for step in steps if _get_kind(step) != "SimpleImputer"), None)
    if hasattr(step, "categories_"):
        return {
            index: [
                item for item in np.array(categories, object).tolist() if item is not None and item == item
            ]
            for index, categories in zip(indices, step.categories_, strict=False)  # type: ignore[union-attr]
            if categories is not None
        }
    result: dict[int, list[Any]] = {}
    if steps and step is steps[0] and len(indices) == getattr(step, "n_features_in_", None):
        for branch_steps, positions in _list_branches(step):
            if all(isinstance(position, int) for position in positions):
                result |= _find_categories(branch_steps, [indices[position] for position in positions])
    return result


def _accepts_missing_values(step: BaseEstimator) -> bool:
    """Whether `step` imputes, or encodes NaN as a category."""
    if any(item != item for categories in getattr(step, "categories_", ()) for item in categories):
        return True
    inner_steps = (inner_step for steps, _ in _list_branches(step) for inner_step in steps)
    return _get_kind(step).endswith("Imputer") or any(map(_accepts_missing_values, inner_steps))
