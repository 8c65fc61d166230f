"""Kernels that find each row's nearest center."""
