"""Radius search and k-nearest-neighbor search."""
