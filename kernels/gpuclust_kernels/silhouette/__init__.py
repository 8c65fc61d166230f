"""Kernels for the silhouette coefficient."""
