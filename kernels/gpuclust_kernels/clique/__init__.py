"""Kernels for CLIQUE."""
