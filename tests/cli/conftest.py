import pytest

from gpuclust.cli import _plots
from tests.cli.helpers import temp_working_directory

__all__ = ["temp_working_directory"]


@pytest.fixture
def figures(monkeypatch):
    """The figures that the command saves, at a low resolution for speed."""
    saved_figures, savefig = [], _plots.Figure.savefig
    monkeypatch.setattr(_plots, "DOTS_PER_INCH", 20)
    monkeypatch.setattr(
        _plots.Figure, "savefig", lambda self, path: saved_figures.append(self) or savefig(self, path)
    )
    return saved_figures
