"""The benchmark harness, and one module for each benchmark that `gpuclust bench` runs.

Each of those modules defines ``BENCHMARK``. Baseline libraries are optional, so they are imported on use.
"""
