"""Kernels for AGNES."""
