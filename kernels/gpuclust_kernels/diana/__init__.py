"""Kernels for DIANA."""
