"""CLIQUE."""
