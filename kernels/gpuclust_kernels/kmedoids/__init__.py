"""Kernels for PAM and CLARANS."""
