"""Kernels for k-means."""
