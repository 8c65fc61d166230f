"""Kernels of HDBSCAN."""
