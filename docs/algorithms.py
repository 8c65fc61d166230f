"""Draws docs/algorithms.png: ``python docs/algorithms.py``."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import make_blobs, make_moons

import gpuclust
from gpuclust import plot

OUTPUT_PATH = Path(__file__).with_suffix(".png")
MODELS = {
    "KMeans": gpuclust.KMeans(4, random_state=0),
    "PAM": gpuclust.PAM(4, metric="manhattan", random_state=0),
    "CLARANS": gpuclust.CLARANS(4, random_state=0),
    "BIRCH": gpuclust.BIRCH(threshold=0.1, n_clusters=4),
    "AGNES": gpuclust.AGNES(4, linkage="average"),
    "DIANA": gpuclust.DIANA(4),
    "DBSCAN": gpuclust.DBSCAN(0.1, min_samples=10),
    "CLIQUE": gpuclust.CLIQUE(24, 0.002),
}

moons, _ = make_moons(3000, noise=0.055, random_state=0)
blobs, _ = make_blobs(1400, centers=[[2.3, 1.3], [-1, -0.8]], cluster_std=0.15, random_state=0)
X = np.vstack([moons, blobs, np.random.default_rng(0).uniform([-1.6, -1.3], [2.9, 1.8], (200, 2))])

figure = Figure((9, 3.9), dpi=110, layout="constrained")
for ax, (name, model) in zip(figure.subplots(2, 4).flat, MODELS.items(), strict=True):
    plot.clusters(X, model.fit_predict(X), ax=ax).set(title=name, xlabel="", ylabel="", xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    ax.get_legend().remove()
figure.savefig(OUTPUT_PATH)
Image.open(OUTPUT_PATH).convert("RGB").quantize(96).save(OUTPUT_PATH, optimize=True)  # a third of the size
