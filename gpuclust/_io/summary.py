"""The fields of the command's summary. Each algorithm's `summary.py` makes its own from these."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # --help imports this module, and must not import NumPy
    import numpy as np

    from gpuclust._io.table import Table

EARTH_RADIUS_KM = 6371.0088  # the mean radius
MAX_LISTED_ITEMS = 32  # embeddings have hundreds of columns, and codebooks thousands of clusters


class SummaryField(NamedTuple):
    """One line of a summary, and its entries for --json. A field with an empty `title` prints no line."""

    title: str
    text: str
    json_values: Mapping[str, object] = {}


class FitInput(NamedTuple):
    """What a model was fitted to. `to_input_units` inverts the scaling of some preprocessed rows, and
    `get_input_rows` returns the features of the fitted rows at some indices, as the file has them."""

    table: "Table"
    to_input_units: "Callable[[np.ndarray], np.ndarray]"
    get_input_rows: "Callable[[np.ndarray], np.ndarray]"


def format_list(items: list[str]) -> str:
    omitted_count = len(items) - MAX_LISTED_ITEMS
    return ", ".join(items[:MAX_LISTED_ITEMS]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def get_display_unit(metric: str) -> tuple[float, str]:
    """Return the factor that converts a distance for display, and the resulting unit."""
    return (EARTH_RADIUS_KM, "km") if metric == "haversine" else (1.0, "")


def describe_eps(title: str, eps: float, metric: str, suffix: str) -> SummaryField:
    """Print `eps` at full precision, so it can be passed to --eps. Conversion to km rounds it anyway."""
    factor, unit = get_display_unit(metric)
    text = f"{eps * factor:.12g}{unit}" if unit else repr(eps)
    return SummaryField(title, text + suffix, {f"eps_{unit}" if unit else "eps": eps * factor})
