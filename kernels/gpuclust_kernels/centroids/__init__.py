"""Kernels for exact cluster sums and center updates."""
