"""Randomly sampled cases, ranked by speedup over the fastest baseline: ``python -m bench.sweep --seed 1``."""
