"""Plots of clusterings. Each function draws on the matplotlib axes `ax`, or on new axes, and returns them."""

try:
    import matplotlib  # noqa: F401
except ImportError:
    raise ImportError("Plots need matplotlib: pip install matplotlib, or gpuclust's plot extra.") from None

from gpuclust.plot._condensed_tree import condensed_tree
from gpuclust.plot._curves import elbow, k_distances, scores, silhouette
from gpuclust.plot._dendrogram import dendrogram
from gpuclust.plot._grid import grid
from gpuclust.plot._profile import profile
from gpuclust.plot._scatter import clusters

__all__ = [
    "clusters",
    "condensed_tree",
    "dendrogram",
    "elbow",
    "grid",
    "k_distances",
    "profile",
    "scores",
    "silhouette",
]
