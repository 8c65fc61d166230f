"""Exact metrics, the dense distance tiles and their error bounds."""
