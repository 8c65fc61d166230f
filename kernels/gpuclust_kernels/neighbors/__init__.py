"""Kernels for radius search and k-nearest-neighbor search."""
