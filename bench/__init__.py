"""The full benchmarks: ``python -m pytest bench``. docs/benchmarks.md describes the options and layout."""
