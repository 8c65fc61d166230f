"""Kernels for BIRCH."""
