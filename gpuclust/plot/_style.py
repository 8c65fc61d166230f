"""Axes, colors and input validation shared by the plots."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from gpuclust._backends.data import Array
from gpuclust._utils.arrays import as_float_array, is_on_device, to_host

# The saturated half of tab20 and then the pale half, without the grays, which are reserved for noise.
_PALETTE = np.delete(colormaps["tab20"](np.r_[0:20:2, 1:20:2])[:, :3], [7, 17], axis=0)
NOISE_COLOR = (0.62, 0.62, 0.62)
FOREGROUND_COLOR, ACCENT_COLOR = "0.2", "tab:red"
# For user-supplied text, which matplotlib would parse as a formula if it had two dollar signs.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_TICK_LABEL_LENGTH = 36  # a longer label would leave the axes no space


def shorten_text(value: object) -> str:
    """Return `value` as one line of printable characters, for a tick label."""
    text = "".join(character if character.isprintable() else " " for character in str(value))
    half = MAX_TICK_LABEL_LENGTH // 2
    return text if len(text) <= MAX_TICK_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def get_label_colors(labels: np.ndarray | int) -> np.ndarray:
    """Return the RGB color of each label. Negative labels are noise."""
    return np.vstack([_PALETTE, NOISE_COLOR])[
        np.where(np.asarray(labels) < 0, -1, labels % np.int64(len(_PALETTE)))
    ]


def prepare_axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel(x_label, **LITERAL_TEXT)
    ax.set_ylabel(y_label, **LITERAL_TEXT)
    return ax


def check_rows_and_names(X: ArrayLike, names: Sequence[str] | None) -> tuple[np.ndarray, list[str]]:
    values = to_host(as_float_array(X, "X"))
    if not np.isfinite([values.min(), values.max()]).all():
        raise ValueError(f"X contains NaN or infinity in row {np.isfinite(values).all(axis=1).argmin()}.")
    if names is None:
        names = getattr(X, "columns", [f"x{index}" for index in range(values.shape[1])])
    if len(names) != values.shape[1]:
        raise ValueError(f"names has {len(names)} entries for {values.shape[1]} columns.")
    return values, list(map(str, names))


def check_labels(labels: ArrayLike, n_rows: int) -> np.ndarray:
    values = np.asarray(to_host(cast(Array, labels)) if is_on_device(labels) else labels)
    if values.shape != (n_rows,) or values.dtype.kind not in "iu":
        raise ValueError(f"labels must be {n_rows:,} integers; got {values.dtype} of shape {values.shape}.")
    return values
